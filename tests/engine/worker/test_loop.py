"""Steps that run ahead change no answer. The device is the CPU, with tokens that are slow to arrive."""

import contextlib
import itertools
import math
import random
from collections import Counter, defaultdict
from unittest import mock

import pytest
import torch
from llguidance import LLMatcher
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from hotseat_engine.ipc.heartbeat import read_heartbeat
from hotseat_engine.ipc.messages import Abort, LogitsParams, Resize, SamplingParams, Standing
from hotseat_engine.memory.transfers import Download
from hotseat_engine.scheduler.batch import ScheduledChunk
from hotseat_engine.scheduler.scheduler import Scheduler
from hotseat_engine.worker.execution.model import LoadedModel
from hotseat_engine.worker.pacing import Pacer
from tests.engine.references import save_tiny
from tests.engine.tiny import setup_of, tiny_setup, with_host_kv
from tests.engine.worker.inprocess import worker_of, worker_with
from tests.standins.graphs import Uncaptured

POISON = 13


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """A tiny model whose logits are NaN after the token `POISON`."""
    setup = tiny_setup(tmp_path_factory.mktemp("plain"), shape={"vocab": 40, "layers": 1}, max_blocks=7)
    tensors = load_file(file := setup.weight_files[0])
    tensors["model.embed_tokens.weight"][POISON] = math.nan
    save_file(tensors, f"{file}.poisoned")
    return with_host_kv(replace(setup, weight_files=[f"{file}.poisoned"]), 3)


@pytest.fixture(scope="module")
def recurrent(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recurrent")
    save_tiny("qwen3-next", folder, num_hidden_layers=2, layer_types=["linear_attention", "full_attention"])
    setup = setup_of(folder, limits={"max_model_len": 64, "max_batch_tokens": 24})
    return with_host_kv(setup, 3 + setup.footprint.state_blocks)


@contextlib.contextmanager
def with_graphs(setup):
    with worker_with(setup) as worker:
        worker.loop.runner.model.graphs = Uncaptured(worker.loop.runner.model)
        yield worker


@contextlib.contextmanager
def watched(worker, arrived, fails=lambda: False):
    """Gives a log of launches, as `ahead` or `run`, and of each `wait` for tokens.

    Also the logits by seed and position, which show a wrong state or block that the tokens might hide.
    """
    log, computed, logits, wait = [], {}, LoadedModel.logits, Download.wait

    def launch(model, chunks, **options):
        scheduler = worker.loop._scheduler
        log.append("ahead" if scheduler._in_flight else "run")
        if scheduler._in_flight and any(len(chunk.tokens) > 1 for chunk in chunks):
            log[-1:] = ["prompt", "ahead"]
        named = read_heartbeat(worker.heartbeat_fd).requests
        assert len(named) >= len(chunks) and {each.id for each, _ in scheduler._in_flight} <= set(named)
        assert not scheduler.pool.take_copies()
        rows = logits(model, chunks, **options)
        if fails():
            # The step fails as late as it can, when the recurrent states have already advanced.
            log.append("failed")
            raise torch.OutOfMemoryError("out of memory")
        places = [
            (chunk.sampling.seed, chunk.start + len(chunk.tokens)) for chunk in chunks if chunk.sampling
        ]
        computed.update(zip(places, rows.nan_to_num(), strict=True))
        return rows

    def waiting(download):
        log.append("wait")
        return wait(download)

    with (
        mock.patch.object(LoadedModel, "logits", launch),
        mock.patch.multiple(Download, arrived=lambda _: arrived(), wait=waiting),
        mock.patch("hotseat_engine.worker.budget._CALM_STEPS", 2),
        mock.patch("hotseat_engine.worker.budget.BEAT_SECONDS", 0),
    ):
        yield log, computed


def now_and_then(draw, chance):
    return lambda: draw.random() < chance


def random_orders(worker, draw):
    """They have two keys, and some share a prefix. They end by their length, by a stop token or by NaN."""
    shared, vocabulary, orders = draw.choices(range(POISON), k=20), worker.setup.spec.vocab_size, []
    for seed in range(6):
        prompt = shared[: draw.choice([0, 17, 20])] + draw.choices(range(POISON), k=draw.randint(1, 14))
        sampling = SamplingParams(draw.choice([0, 1, 2]), draw.choice([1, 0.9]), seed=seed)
        penalties = LogitsParams(len(prompt), frequency_penalty=1.0, min_tokens=draw.choice([0, 5]))
        logits_params = penalties if draw.random() < 0.4 else None
        stop = draw.sample(range(vocabulary), draw.choice([0, vocabulary // 12]))
        order = worker.order(prompt, draw.randint(1, 24), sampling, stop=stop, logits_params=logits_params)
        orders.append(replace(order, standing=Standing(draw.choice("aab"))))
    return orders


def disturbed(worker, orders, draw):
    """The answers to orders that come one by one, among aborts and resizes. An aborted one is cut short."""
    footprint, made, unsent, ended = worker.footprint, defaultdict(list), list(orders), set()
    while len(ended) < len(orders):
        chance = draw.random()
        if chance < 0.2 and unsent:
            worker.send(unsent.pop(0))
        elif 0.2 < chance < 0.225 and made:
            ended.add(request := draw.choice(list(made)))
            worker.send(Abort(request))
        elif 0.3 < chance < 0.35:
            worker.send(Resize(draw.choice([footprint.overhead, footprint.minimum])))
            worker.send(Resize(footprint.maximum))
        worker.loop.step()
        for token in worker.tokens():
            made[token.request_id].append((token.token, token.finish))
            ended |= {token.request_id} if token.finish else set()
    while worker.loop.step():
        pass
    worker.tokens()
    return [made[order.request_id] for order in orders]


@pytest.mark.parametrize(("model", "seeds"), [("plain", 12), ("recurrent", 6)])
def test_whatever_happens_tokens_are_those_of_a_loop_that_never_runs_ahead(model, seeds, request):
    setup, seen = request.getfixturevalue(model), Counter()
    with worker_with(setup) as calm, with_graphs(setup) as worker:
        for draw in map(random.Random, range(seeds)):
            orders = random_orders(worker, draw)
            with (
                mock.patch.object(Scheduler, "schedule_ahead", lambda *_: ([], [])),
                watched(calm, lambda: True) as (_, right),
            ):
                expected = [[(token.token, token.finish) for token in each] for each in calm.answers(orders)]
            with watched(worker, now_and_then(draw, 0.2), now_and_then(draw, 0.03)) as (log, found):
                answers = disturbed(worker, orders, draw)
            for answer, whole in zip(answers, expected, strict=True):
                assert answer == whole[: len(answer)]
            assert all(found[at].allclose(right[at], atol=1e-4) for at in found.keys() & right.keys())
            assert worker.loop._scheduler.pool.used == 0, "a block has leaked"
            seen.update([*itertools.pairwise(log), *(answer[-1][1] for answer in answers)])
    assert seen["ahead", "wait"] > 5 * seeds and seen["prompt", "ahead"] > seeds
    assert seen.keys() >= {("ahead", "failed"), "stop", "length", None}
    assert model == "recurrent" or seen["error"]


@pytest.mark.parametrize(
    ("start", "arrived", "expected"),
    [
        (with_graphs, False, "run ahead wait ahead wait wait"),
        (with_graphs, True, "run wait run wait run wait"),
        (worker_with, False, "run wait run wait run wait"),
    ],
    ids=["a device that is still busy", "one that has finished", "one without graphs"],
)
def test_a_step_is_launched_before_a_wait_for_tokens_unless_that_delays_them(plain, start, arrived, expected):
    with start(plain) as worker, watched(worker, lambda: arrived) as (log, _):
        worker.answers([worker.order([1, 2], 3)])
    assert log == expected.split()


def test_a_new_request_and_each_chunk_of_its_prompt_go_ahead(plain):
    with with_graphs(plain) as worker, watched(worker, lambda: False) as (log, _):
        worker.send(worker.order([1, 2], 6))
        worker.loop.step()
        worker.answers([worker.order([3] * 40, 2)])
    assert (log.count("run"), log.count("prompt")) == (1, 2)


@pytest.mark.parametrize(("max_work", "ahead"), [(60, 2), (30, 1), (20, 0)])
def test_two_steps_on_the_device_have_no_more_prompt_work_than_one_may(plain, max_work, ahead):
    with (
        with_graphs(replace(plain, max_batch_tokens=20)) as worker,
        watched(worker, lambda: False) as (log, _),
        mock.patch.object(Pacer, "max_work", max_work),
    ):
        # Its chunks have 20, 20 and 5 tokens.
        worker.answers([worker.order([3] * 45, 1)])
    assert log.count("ahead") == ahead


def test_a_suspect_shares_the_device_with_no_other_step(plain):
    with with_graphs(plain) as worker, watched(worker, lambda: False) as (log, _):
        worker.answers([worker.order([1, 2], 4), replace(worker.order([3] * 30, 4), isolate_until=34)])
    assert "ahead" not in log


def test_a_grammars_mask_follows_the_forward_pass_that_ran_ahead(tiny_model):
    with worker_of(tiny_model, "--max-model-len=64", "--max-num-seqs=4") as worker:
        wanted = LogitsParams(2, grammar=LLMatcher.grammar_from_regex("(ab|c[de])+"), logprobs=1)

        def answer():
            (tokens,) = worker.answers([worker.order([1, 2], 9, SamplingParams(1.0), logits_params=wanted)])
            return [
                (token.token, token.error, pytest.approx(token.score.logprob, abs=1e-4)) for token in tokens
            ]

        expected = answer()
        worker.loop.runner.model.graphs = Uncaptured(worker.loop.runner.model)
        with watched(worker, lambda: False) as (log, _):
            assert answer() == expected
    assert (len(expected), log.count("ahead")) == (9, 8)


def test_no_step_is_launched_past_a_resize(plain):
    with with_graphs(plain) as worker, watched(worker, lambda: False) as (log, _):
        worker.send(worker.order([1, 2], 9))
        worker.loop.step()
        worker.send(Resize(worker.footprint.overhead))
        while worker.loop.step():
            pass
        assert (log, len(worker.tokens())) == (["run", "ahead", "wait", "wait"], 2)
        assert worker.loop.runner.model.arena.size == 0


def test_a_place_that_a_stop_token_frees_is_taken_in_the_very_next_step(plain):
    with worker_with(replace(plain, footprint=replace(plain.footprint, max_num_seqs=1))) as worker:
        worker.answers([worker.order([1, 2], 9, stop=range(40)), worker.order([3], 1)])
    assert worker.steps == 2


def test_each_copied_byte_is_reported_once(plain):
    with worker_with(plain) as worker:
        for _ in range(2):
            worker.answers([worker.order([1, 2], 3)])
            worker.send(Resize(worker.footprint.overhead))
            worker.send(Resize(worker.footprint.maximum))
    assert worker.copied["weights"] == 2 * worker.footprint.weights


def test_a_prompts_scores_arrive_whole_with_its_first_token_however_it_was_chunked(plain):
    prompt, scored = [at % POISON for at in range(40)], []
    for budget in (24, 7):
        with worker_with(replace(plain, max_batch_tokens=budget)) as worker:
            wanted = LogitsParams(len(prompt), logprobs=0, score_prompt=True)
            ((first, second),) = worker.answers([worker.order(prompt, 2, logits_params=wanted)])
        assert (len(first.prompt_scores), second.prompt_scores) == (len(prompt) - 1, [])
        scored.append([score.logprob for score in first.prompt_scores])
    assert scored[0] == pytest.approx(scored[1], abs=1e-4)


def test_a_pending_step_keeps_no_logits_unless_it_has_drafts(plain):
    with worker_with(plain) as worker:
        runner = worker.loop.runner
        assert (
            runner.sample(runner.forward([ScheduledChunk([1, 2], 0, [1], SamplingParams())])).logits is None
        )
