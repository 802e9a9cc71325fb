import functools

import pytest

from tests.engine.models.formats.compare import EXPERTS, SIZES
from tests.engine.references import save_tiny

_CHANGES = {
    "qwen3 moe": EXPERTS,
    "qwen3-vl moe": EXPERTS,
    "qwen3-next": EXPERTS | {"linear_value_head_dim": 8, "shared_expert_intermediate_size": 32},
    "granite": {"hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 1},
    "gpt-oss": SIZES | {"num_local_experts": 4},
    "granite moe": {"hidden_size": 64, "intermediate_size": 96},
    "gemma 4 with experts and eyes": SIZES | {"moe_intermediate_size": 32},
}


@pytest.fixture(scope="session")
def plain(tmp_path_factory):
    """The folder of one of `TINY_MODELS`, in sizes that groups divide, and over several files."""

    @functools.cache
    def save(name):
        folder = tmp_path_factory.mktemp("plain")
        save_tiny(name, folder, max_shard_size="200KB", **_CHANGES.get(name, SIZES))
        return folder

    return save
