"""An engine alone leaves a vision tower out when the device has no room for it."""

import msgspec
import pytest

from hotseat_engine.config.command_line import options_of, parse
from hotseat_engine.config.sizing import checkpoint_of
from hotseat_engine.config.text_only import tower_if_room, whole_size
from hotseat_engine.contract import PROTOCOL, TEXT_ONLY_VARIABLE, Sizing
from tests.engine.vision_models import save_vision

# The tower takes more than a chunk of the arena.
LARGE_TOWER = {"vision": {"intermediate_size": 4096}}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision")
    save_vision("qwen3-vl", folder, max_position_embeddings=8192, **LARGE_TOWER)

    def read(*flags):
        options = options_of(parse(["serve", str(folder), *flags]))
        return checkpoint_of(options), options

    return read


def test_a_size_holds_the_size_without_the_tower_unless_a_flag_has_decided(read):
    size, off = whole_size(*read()), whole_size(*read('--limit-mm-per-prompt={"image": 0}'))
    assert (size.text_only, off.text_only, off.image_memory) == (off, None, 0)
    assert size.cuda.weights > off.cuda.weights and size.image_memory == 1312 * 2**20
    assert whole_size(*read('--limit-mm-per-prompt={"image": 2}')).text_only is None
    assert len(msgspec.json.encode(Sizing(PROTOCOL, size))) < 3000, (
        "a Pod's termination log holds 4,096 bytes"
    )


def test_the_tower_goes_only_where_it_does_not_fit_or_lowers_the_length(read):
    def cause(room, *flags):
        checkpoint, problem = tower_if_room(*read(*flags), room, "cpu")
        assert (checkpoint.spec.tower is None) == (problem is not None)
        assert problem is None or checkpoint.no_images in problem.message
        return checkpoint.no_images

    size = whole_size(*read())
    whole, text = size.cpu, size.text_only.cpu
    assert cause(whole.minimum) == ""
    lowered = whole.shortened(whole.minimum - 1).max_model_len
    assert cause(whole.minimum - 1).endswith(f"For images, pass --max-model-len {lowered}")
    assert cause(whole.minimum - 1, f"--max-model-len={lowered}") == ""
    assert "no room for its vision tower" in cause(text.minimum, "--max-model-len=8192")
    assert "no room for its vision tower" in cause(text.for_request(16))


def test_the_operators_text_only_variable_leaves_the_tower_out(read, monkeypatch):
    monkeypatch.setenv(TEXT_ONLY_VARIABLE, "it says so")
    checkpoint, problem = tower_if_room(*read(), 2**40, "cpu")
    assert (checkpoint.spec.tower, checkpoint.no_images, problem.reason) == (None, "it says so", "TextOnly")
