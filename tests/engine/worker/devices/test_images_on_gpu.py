"""Images on the GPU's path: the warm-up, the Triton kernels, the graphs, and a wake within a tile."""

from unittest import mock

import pytest
from msgspec.structs import replace

from hotseat_engine.errors import Unservable
from hotseat_engine.ipc.messages import WRONG_NUMBERS, LimitSteps, LogitsParams, Resize, Tile
from hotseat_engine.worker.execution import warmup
from hotseat_engine.worker.execution.features import stripes
from tests.engine.tiny import setup_of
from tests.engine.worker.inprocess import worker_with
from tests.standins.cuda_process import exit_code

# The interpreter is slow, so these are the least models that have M-RoPE with deepstack, and whole tiles.
HEADS = {"num_attention_heads": 1, "num_key_value_heads": 1}
MODELS = {
    "qwen3-vl": {
        "num_hidden_layers": 1,
        "vision": {"depth": 2, "num_heads": 1, "deepstack_visual_indexes": [0]},
        "images": {"size": {"shortest_edge": 256, "longest_edge": 1280}},
    },
    "gemma 3": {"vision": {"num_attention_heads": 1}},
}
LIMITS = {"max_model_len": 40, "max_num_seqs": 1, "max_batch_tokens": 16}


def saved(name, folder):
    # This import is slow, and the stand-in's process, which imports this module too, does not need it.
    from tests.engine.vision_models import save_vision

    save_vision(name, folder, **HEADS | MODELS[name])
    return setup_of(folder, device="cuda:0", limits=LIMITS)


def served(setup, device):
    """The tokens that follow a tile, and their logprobs. The worker sleeps after the tower's first layer."""
    tower = setup.spec.tower
    tile = Tile(b"tile", 3, *tower.grid(*tower.largest), stripes(tower.largest))
    prompt = [5, 6, 7, *[tower.token] * (tile.stop - tile.start), 8, 9]
    with worker_with(replace(setup, device=device)) as worker:

        def sleep_once():
            if not slept and runner.model.features._begun:
                slept.append(True)
                worker.send(Resize(runner.footprint.overhead))
                worker.send(Resize(setup.largest_grant))

        runner, slept = worker.loop.runner, []
        worker.send(LimitSteps(1e-9))
        order = worker.order(prompt, 3, logits_params=LogitsParams(len(prompt), logprobs=0))
        (answer,) = worker.answers([replace(order, tiles=(tile,))], sleep_once)
        assert slept and runner.problem is None and (device == "cpu" or runner.model.graphs)
        if device != "cpu":
            assert_a_wake_verifies_the_tower(runner)
    return [number for token in answer for number in (token.token, token.score.logprob)]


def assert_a_wake_verifies_the_tower(runner):
    tower = runner.model.decoder.tower
    finish = tower.finish
    runner.resize(runner.footprint.overhead)
    with (
        mock.patch.object(tower, "finish", lambda *arguments: -finish(*arguments)),
        pytest.raises(Unservable) as raised,
    ):
        runner.resize(runner.footprint.serving)
    assert raised.value.problem.reason == WRONG_NUMBERS


def assert_serves_on_the_stand_in(setup):
    from tests.standins.cuda_runtime import cuda_runtime

    expected = served(setup, "cpu")
    # The kernels' own tests run their trials, which would take the interpreter minutes here.
    with cuda_runtime() as runtime, mock.patch.object(warmup, "trials_of", lambda *_: ()):
        assert served(setup, "cuda:0") == pytest.approx(expected, abs=1e-3)
        assert runtime.replays


@pytest.mark.long
@pytest.mark.parametrize("name", MODELS)
def test_an_image_gives_through_the_interpreter_and_replayed_graphs_what_it_does_on_the_cpu(name, tmp_path):
    assert exit_code(assert_serves_on_the_stand_in, setup=saved(name, tmp_path)) == 0


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_an_image_gives_on_a_gpu_what_it_does_on_the_cpu(name, tmp_path):
    setup = saved(name, tmp_path)
    assert served(setup, "cuda:0") == pytest.approx(served(setup, "cpu"), abs=1e-2)
