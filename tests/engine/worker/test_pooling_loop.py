"""A pooling model's real loop in the test's own process, with the test in the front's place."""

import itertools
from unittest import mock

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from hotseat_engine.front.outputs.row_stream import pack_texts
from hotseat_engine.ipc.heartbeat import read_heartbeat
from hotseat_engine.ipc.messages import Abort, LimitSteps, Pool, Resize
from hotseat_kernels.cpu.kernels import FLOATS
from tests.engine.worker.inprocess import worker_with
from tests.engine.worker.pooling import each_alone, setup_of, texts_of
from tests.pooling_models import write_embedder

LAYERS = 4
NO_MEMORY = torch.OutOfMemoryError("CUDA out of memory")
MIXED = texts_of(3, 17, 1, 100, 9, 32, 2, 2, 2, 33, 128, 5)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_embedder(tmp_path_factory.mktemp("embedder"), num_hidden_layers=LAYERS)


@pytest.fixture(scope="module")
def expected(model):
    return each_alone(model, MIXED)


@pytest.fixture
def worker(model):
    with worker_with(setup_of(model)) as worker:
        yield worker


def finish(worker, between_steps=lambda: None):
    """Steps until nothing is left, and returns each request's rows."""
    while worker.loop.step():
        between_steps()
    worker.tokens()
    rows = {}
    for result in worker.pooled:
        rows.setdefault(result.request_id, []).extend(
            np.frombuffer(result.rows, np.float32).reshape(result.count, -1)
        )
    return rows


def watching_layers(worker, effect=None):
    network = worker.loop.runner.model.network
    return mock.patch.object(network, "layer", wraps=network.layer, side_effect=effect)


def test_a_float32_embedder_gets_the_cpus_compiled_kernels(worker):
    assert worker.loop.runner.model.kernels is FLOATS


def test_packed_and_cut_texts_give_what_each_does_alone_and_no_token_is_padding(worker, expected):
    worker.send(Pool(0, pack_texts(MIXED)))
    worker.send(Pool(1, pack_texts(MIXED[::-1]), first=2))
    with watching_layers(worker) as layer:
        rows = finish(worker)
    assert_allclose(rows[0], expected, atol=1e-5)
    assert_allclose(rows[1], expected[::-1][2:], atol=1e-5)
    computed = sum(len(call.args[2].tokens) for call in layer.call_args_list)
    assert computed == LAYERS * sum(map(len, MIXED + MIXED[:-2]))


def test_a_sleep_between_any_two_steps_changes_nothing_and_repeats_no_layer(worker, expected):
    def sleep():
        worker.send(Resize(worker.footprint.overhead))
        assert not worker.loop.step()
        assert worker.loop.runner.model.arena.size == 0
        worker.send(Resize(worker.footprint.dozing))
        assert not worker.loop.step()
        worker.send(Resize(worker.footprint.serving))

    worker.send(Pool(0, pack_texts(MIXED)))
    with watching_layers(worker) as layer:
        assert_allclose(finish(worker, sleep)[0], expected, atol=1e-5)
    assert [call.args[0] for call in layer.call_args_list] == [*range(LAYERS)] * (layer.call_count // LAYERS)


def test_a_part_of_a_long_text_counts_as_progress_and_the_heartbeat_names_that_text(worker):
    worker.send(Pool(7, pack_texts(MIXED), first=10))
    worker.loop.step()
    worker.tokens()
    heartbeat = read_heartbeat(worker.heartbeat_fd)
    assert (worker.stats.kept_chunk, worker.pooled) == (True, [])
    assert (heartbeat.requests, heartbeat.text_ends, heartbeat.prefill_tokens) == ([7], [11], 128 // LAYERS)


def test_an_abort_in_the_middle_of_a_text_leaves_the_next_request_whole(worker, expected):
    worker.send(Pool(0, pack_texts(MIXED[3:])))
    worker.loop.step()
    worker.send(Abort(0))
    worker.send(Pool(1, pack_texts(MIXED[10:])))
    rows = finish(worker)
    assert list(rows) == [1]
    assert_allclose(rows[1], expected[10:], atol=1e-5)


@pytest.mark.parametrize("length", [4, 25, 30], ids=["short texts", "a text a step", "cut texts"])
def test_steps_fill_their_time_and_keep_to_it(worker, length):
    """A token takes a millisecond in each layer, so a step has time for 25 tokens."""
    clock, times = [0.0], []

    def take_time(index, state, inputs, kernels):
        clock[0] += len(inputs.tokens) / 1000
        return mock.DEFAULT

    worker.send(LimitSteps(0.101))
    worker.send(Pool(0, pack_texts(texts_of(*[length] * 40))))
    with watching_layers(worker, take_time), mock.patch("time.monotonic", lambda: clock[0]):
        assert len(finish(worker, lambda: times.append(clock[0]))[0]) == 40
    # The first step has no rate to go by.
    steps = np.diff(times)
    assert 0.08 < steps.max() <= 0.101


def test_a_step_that_runs_out_of_memory_is_tried_again_smaller_even_in_the_middle_of_a_text(worker, expected):
    calls = itertools.count()

    def run_out(index, state, inputs, kernels):
        if len(inputs.tokens) > 20 and len(inputs.unpooled) > 1:
            raise NO_MEMORY
        if len(inputs.tokens) == 100 and next(calls) == 2:
            state[0].fill_(torch.nan)
            raise NO_MEMORY
        return mock.DEFAULT

    worker.send(Pool(0, pack_texts(MIXED)))
    with watching_layers(worker, run_out), mock.patch("hotseat_engine.worker.budget.BEAT_SECONDS", 0):
        assert_allclose(finish(worker)[0], expected, atol=1e-5)
    assert next(calls) == 3 + LAYERS


@pytest.mark.parametrize("first", [1, 10], ids=["a short text", "a cut text"])
def test_a_text_whose_result_never_fits_ends_the_worker(worker, first):
    worker.send(Pool(0, pack_texts(MIXED), first))
    with (
        mock.patch.object(worker.loop.runner.model.network, "head", side_effect=NO_MEMORY),
        mock.patch("hotseat_engine.worker.budget.BEAT_SECONDS", 0),
        pytest.raises(torch.OutOfMemoryError),
    ):
        finish(worker)
