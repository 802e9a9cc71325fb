"""A pooling model's CUDA path: on the stand-in driver and runtime, and on a real GPU if there is one."""

import contextlib
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose

from hotseat_engine.errors import Unservable
from hotseat_engine.worker.pooling_runner import PoolingRunner
from hotseat_kernels.reference.kernels import REFERENCE
from tests.engine.worker.devices.test_gpu import with_kernels
from tests.engine.worker.pooling import each_alone, rows_of, setup_of, texts_of
from tests.pooling_models import write_embedder
from tests.standins.cuda_process import in_cuda_process
from tests.standins.cuda_runtime import PEAK, RESIDENT, cuda_runtime

TEXTS = texts_of(5, 1, 9)
LIMITS = {"max_model_len": 24, "max_num_seqs": 3, "max_batch_tokens": 16}


def check_answers_through_a_pause(setup, expected):
    with contextlib.closing(PoolingRunner(setup)) as runner:
        assert (runner.problem, runner.model.kernels is REFERENCE) == (None, False)
        assert_allclose(rows_of(runner, TEXTS), expected, atol=1e-4)
        batch, layers = runner.model.sample([24]), runner.model.layers
        whole = np.frombuffer(runner.run(batch, layers), np.float32)
        runner.run(batch, layers[:1])
        runner.resize(runner.footprint.overhead)
        runner.resize(runner.footprint.serving)
        assert_allclose(np.frombuffer(runner.run(batch, layers[1:]), np.float32), whole, atol=1e-6)


@pytest.mark.long
@in_cuda_process
def test_the_interpreted_kernels_give_the_cpus_rows_also_across_a_pause_in_a_text(tmp_path):
    setup = setup_of(write_embedder(tmp_path, num_hidden_layers=2), "cuda:0", **LIMITS)
    expected = each_alone(tmp_path, TEXTS)
    with cuda_runtime():
        check_answers_through_a_pause(setup, expected)


@pytest.mark.gpu
def test_a_gpu_gives_the_cpus_rows_also_across_a_pause_in_a_text(tmp_path):
    setup = setup_of(write_embedder(tmp_path, num_hidden_layers=2), "cuda:0", **LIMITS)
    check_answers_through_a_pause(setup, each_alone(tmp_path, TEXTS))


@in_cuda_process
def test_it_rehearses_its_largest_steps_sleeps_in_its_overhead_and_notices_other_weights(tmp_path):
    setup = setup_of(write_embedder(tmp_path, num_hidden_layers=2), "cuda:0", **LIMITS)
    shapes = set()

    def packed_attention(packing):
        shapes.add(tuple(packing.starts.diff().tolist()))
        return REFERENCE.packed_attention(packing)

    with cuda_runtime() as runtime, with_kernels(packed_attention=packed_attention):
        runner = PoolingRunner(setup)
        sizes = runner.footprint
        assert {(24,), (6, 5, 5)} <= shapes
        assert (sizes.resident, sizes.host_kv, runtime.limit) == (RESIDENT, 0, RESIDENT + sizes.activations)
        assert sizes.activations >= PEAK
        runner.resize(sizes.overhead)
        assert (runtime.driver.used, runtime.cached) == (0, 0)
        runner.resize(sizes.serving)
        assert runtime.driver.used == sizes.dozing - sizes.overhead

        runner.resize(sizes.overhead)
        with mock.patch.object(runner.model.image, "copy"), pytest.raises(Unservable, match="other numbers"):
            runner.resize(sizes.serving)
