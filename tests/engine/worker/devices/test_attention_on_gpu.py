"""KV in fp8, sinks, LongRoPE and growing queries on the GPU's path, all in one model."""

import pytest
from msgspec.structs import replace

from hotseat_engine.models.mixers.attention.spec import QueryGrowth
from hotseat_engine.selftest.random_model import llama_shaped, setup_for, write_weights
from tests.engine.tiny import TINY
from tests.engine.worker.inprocess import worker_with
from tests.standins.cuda_process import in_cuda_process

SWITCH = 5


def served(folder, device):
    spec = llama_shaped("float32", **TINY | {"layers": 1, "heads": 2})
    (layer,) = spec.layers
    plain = layer.mixer.rope
    rope = replace(plain, magnitude=1.2, switch=SWITCH, long_frequencies=plain.frequencies[::-1])
    mixer = replace(layer.mixer, rope=rope, sinks=True, query_growth=QueryGrowth(0.5, 2))
    spec = replace(spec, layers=(replace(layer, mixer=mixer),), rope_switch=SWITCH, fp8_kv=True)
    limits = {"max_model_len": 16, "max_num_seqs": 2, "max_batch_tokens": 6}
    with worker_with(setup_for(spec, write_weights(spec, folder), device, **limits)) as worker:
        answers = worker.answers([worker.order([5, 6], 6), worker.order([7, 8, 9, 10], 4)])
        runner = worker.loop.runner
        assert runner.problem is None and (device == "cpu" or runner.model.graphs)
    return [[token.token for token in answer] for answer in answers]


@pytest.mark.long
@in_cuda_process
def test_the_interpreter_and_replayed_graphs_give_the_tokens_of_the_cpu(tmp_path):
    from tests.standins.cuda_runtime import cuda_runtime

    expected = served(tmp_path, "cpu")
    with cuda_runtime() as runtime:
        assert served(tmp_path, "cuda:0") == expected
        assert runtime.replays


@pytest.mark.gpu
def test_a_gpu_gives_the_tokens_of_the_cpu(tmp_path):
    assert served(tmp_path, "cuda:0") == served(tmp_path, "cpu")
