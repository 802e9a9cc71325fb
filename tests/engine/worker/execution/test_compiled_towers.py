"""The published towers' kernels compile for real GPUs, and all of them do so before the first image."""

import pytest
import torch
from msgspec.structs import replace

from hotseat_engine.checkpoint.inspect import inspect
from hotseat_kernels.checks.trials import Trials
from hotseat_kernels.triton.kernels import TRITON
from tests.engine.hub_checkpoints.releases import RELEASES
from tests.engine.worker.execution.test_compiled import SHARED_MEMORY, resources
from tests.engine.worker.shapes import meta_model
from tests.standins.launches import compiled_for, specializations

pytestmark = pytest.mark.long
# Each release is compiled for one target.
TARGETS = {"Qwen3-VL-30B-A3B-Instruct": 90, "gemma-3-4b": 86, "gemma-4-31B": 120, "gemma-4-12B": 80}


@pytest.fixture(scope="module", params=TARGETS)
def published(request, tmp_path_factory):
    """A release's tower, and its target."""
    folder = tmp_path_factory.mktemp("release")
    RELEASES[request.param].save(folder)
    try:
        spec = inspect(str(folder), "main", "auto").spec
    finally:
        # The file is sparse, and a copy of the temporary folder would take its full size.
        (folder / "model.safetensors").unlink()
    return meta_model(replace(spec, layers=spec.layers[:1])).decoder.tower, TARGETS[request.param]


def warm_up(tower):
    for _, make in tower.checks(Trials(torch.bfloat16, torch.device("cpu"))):
        make()(TRITON)


def test_a_towers_kernels_compile_within_shared_memory_and_without_spills(published, tmp_path):
    tower, capability = published
    with compiled_for(capability) as kernels:
        warm_up(tower)
    assert kernels
    for kernel in kernels.values():
        used = resources(kernel, tmp_path)
        assert kernel.metadata.shared <= SHARED_MEMORY[capability] * 1024, kernel.name
        assert used["STACK"] == used["LOCAL"] == 0, (kernel.name, used)


def test_a_warmed_tower_compiles_nothing_for_a_tile_of_any_size(published):
    tower, _ = published
    unit = tower.spec.smallest[0]
    with specializations() as kernels:
        warm_up(tower)
        warmed = set(kernels)
        for size in (tower.spec.smallest, (3 * unit, 5 * unit), tower.spec.largest):
            pixels = torch.empty(*size, 3, dtype=torch.uint8, device="meta")
            state = tower.begin(pixels, [0.5] * 3, [0.5] * 3, TRITON)
            for index in range(tower.depth):
                state = tower.layer(index, state, size, TRITON)
            tower.finish(state, size, TRITON)
    assert warmed and kernels == warmed
