"""The cost model against its arithmetic, and the policy's promises over whole runs."""

import os
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks.traces import SHAPES, generate
from hotseat_engine.contract import Footprint, ModelSize, State
from hotseat_operator.api.model_deployment import ModelDeployment
from hotseat_operator.simulator.cluster import Unplaced
from hotseat_operator.simulator.costs import Costs, GiB
from hotseat_operator.simulator.models import Manifest, Settings, describe
from hotseat_operator.simulator.outcome import fewest_gpus, outcome
from hotseat_operator.simulator.replay import Policy, Scenario, replay
from hotseat_operator.simulator.trace import Request, read_trace
from tests.processes import ROOT

MANY_MODELS = Path(os.environ.get("HOTSEAT_TRACE", ROOT.parent / "shared" / "traces" / "many-models.csv"))
ONE_SEAT = Costs(gpu_memory=20 * GiB)
# A model in round numbers, which serves in 18.2Gi.
ROUND = Settings(weights=15 * GiB, context=12 * GiB // 10, activations=0, min_kv=2 * GiB)
EXAMPLE = generate(SHAPES["example"])


def stream(model, every, until, output=400, start=0.0):
    return [Request(start + n * every, model, 100, output) for n in range(int((until - start) / every))]


def manifest(name, **spec):
    head = {"apiVersion": "hotseat.dev/v1alpha1", "kind": "ModelDeployment", "metadata": {"name": name}}
    return head | {"spec": {"model": "org/absent"} | spec}


def scenario(*streams, costs=ONE_SEAT, own=None, specs=None, **settings):
    requests = sorted((each for stream in streams for each in stream), key=lambda each: each.time)
    manifests = {
        name: Manifest(ModelDeployment.model_validate(manifest(name, **spec)))
        for name, spec in (specs or {}).items()
    }
    models = describe(requests, costs.gpu_memory, replace(ROUND, **settings), own, manifests)
    return Scenario(requests, models, costs)


def by_default(requests, costs=Costs()):  # noqa: B008
    return Scenario(requests, describe(requests, costs.gpu_memory), costs)


def longest(run, model=None):
    return max(job.wait for job in run.jobs if model in (None, job.model))


def test_a_lone_request_costs_a_grant_a_copy_its_prefill_and_its_steps():
    (job,) = replay(scenario([Request(0, "a", 3001, 101)]), 1).jobs
    assert job.wait == pytest.approx(0.025 + 15 * 0.047 + 0.1 + 0.007)
    assert job.served == pytest.approx(job.wait + 100 * 0.007)


def test_copies_go_one_at_a_time_and_awake_models_share_the_time():
    a, b = replay(scenario([Request(0, "a", 1, 1000), Request(0, "b", 1, 1000)], costs=Costs()), 1).jobs
    assert b.wait - a.wait == pytest.approx(0.025 + 0.705 + 0.007, abs=0.01)
    assert b.served == pytest.approx(0.73 + 2 * 7, abs=0.01)


def test_a_swap_copies_only_the_missing_bytes():
    run = replay(
        scenario([Request(9 * n, "ab"[n % 2], 1, 1) for n in range(3)], costs=Costs(gpu_memory=30 * GiB)), 1
    )
    assert run.jobs[2].wait == pytest.approx(0.05 + (15 + 18.2 + 1.2 - 30) * 0.047 + 0.007, abs=0.01)


def test_a_pause_copies_the_kv_that_host_memory_holds_and_computes_the_rest_again():
    def end(pool):
        requests = [Request(0, "a", 15000, 1000), Request(1, "b", 1, 1)]
        return replay(scenario(requests, kv_offloading_size=pool), 1).jobs[0].served

    saving_for_a_token = 1 / 30000 - 2 * 0.047 / 8192
    assert end(0) - end(4 * GiB) == pytest.approx(15600 * saving_for_a_token, abs=0.03)
    assert end(0) - end(GiB) == pytest.approx(8192 * saving_for_a_token, abs=0.03)


def test_a_stopped_worker_costs_a_restart():
    again = scenario(stream("a", 100, 200), specs={"a": {"sharing": {"stopAfter": "1m"}}})
    assert [round(job.wait) for job in replay(again, 1).jobs] == [1, round(Costs.restart) + 1]


def test_a_turn_grows_for_a_long_request_and_two_long_ones_take_turns():
    requests = [Request(0, model, 100_000, 2000) for model in "ab"]
    run = replay(by_default(requests, Costs(gpu_memory=50 * GiB)), 1)
    assert run.pauses > 0
    assert [job.length for job in run.jobs] == [102_000] * 2
    assert (
        replay(by_default([replace(each, prompt=100) for each in requests], Costs(50 * GiB)), 1).pauses == 0
    )


def test_weights_that_a_long_request_took_are_back_before_their_next_request():
    requests = [Request(0, "a", 10, 1), Request(5, "long", 120_000, 1), Request(60, "a", 10, 1)]
    first, _, later = replay(by_default(requests, Costs(gpu_memory=40 * GiB)), 1).jobs
    assert later.wait < 0.1 < 0.7 < first.wait


def test_two_long_prompts_finish_though_each_swap_stops_a_worker():
    requests = [Request(0, model, 15_000, 1) for model in "ab"]
    run = replay(scenario(requests, costs=Costs(gpu_memory=19 * GiB), prefill_rate=200), 1)
    assert 0 < run.restarts < 5


def test_a_long_prompt_keeps_no_neighbour_waiting():
    batch = [Request(0, "batch", 15_000, 10)] * 4
    both = scenario(
        batch, stream("chat", 7, 60, 10, start=3), own={"batch": Settings(1800)}, prefill_rate=500
    )
    assert longest(replay(both, 1), "chat") <= 5


def test_replicas_share_a_models_requests_and_one_with_two_gpus_takes_turns_on_both():
    specs = {"a": {"replicas": 2}, "wide": {"gpu": {"count": 2}}}
    run = replay(scenario(stream("a", 0.5, 30), stream("wide", 10, 30), specs=specs), 2)
    awake = {(each.model, each.gpu) for each in run.changes if each.state == State.AWAKE}
    assert awake == {(model, gpu) for model in specs for gpu in ("gpu-0", "gpu-1")}
    assert longest(run) <= 5


def test_a_host_takes_only_the_replicas_that_its_memory_holds():
    requests, costs = [Request(0, model, 1, 1) for model in "abc"], Costs(host_memory=45 * GiB)
    with pytest.raises(Unplaced, match=r"model c needs .* of host memory.*--host-memory is 45Gi"):
        replay(scenario(requests, costs=costs), 2)
    run = replay(scenario(requests, costs=replace(costs, gpus_per_host=1)), 2)
    assert 34 * GiB < max(run.host_memory.values()) <= 45 * GiB


def test_default_pools_give_way_to_a_model_that_needs_their_host_memory():
    requests = [Request(0, model, 1, 1) for model in "abcd"]
    run = replay(scenario(requests, costs=Costs(host_memory=69 * GiB)), 1)
    assert 4 * 17 * GiB <= run.host_memory["host-0"] <= 69 * GiB


def test_a_request_that_is_too_long_for_its_model_counts_as_a_miss():
    both = scenario([Request(0, "a", 10, 10), Request(1, "a", 95, 10)], max_model_len=100)
    result = outcome(both, replay(both, 1))
    assert (result.refused, result.within_max_wait, result.missed) == (1, 0.5, {"a": 1})


def test_a_model_that_is_never_idle_still_yields():
    """A server that evicts only idle models starves the second model here."""
    both = scenario(stream("hog", 0.5, 120), [Request(10, "guest", 100, 10)])
    assert longest(replay(both, 1)) <= 5
    assert longest(replay(both, 1, Policy.EVICT_ONLY_IDLE)) > 100


def test_alternating_requests_are_served_in_turns():
    """A server that keeps to the order of arrival swaps for nearly every request here."""
    both = scenario(stream("a", 0.2, 30, 50), stream("b", 0.2, 30, 50, start=0.1))
    run = replay(both, 1)
    assert longest(run) <= 5
    assert run.swaps < 15
    assert replay(both, 1, Policy.FIRST_COME_FIRST_SERVED).swaps >= len(both.requests) - 1


def test_two_never_idle_models_keep_a_short_max_wait_and_most_of_the_throughput():
    jobs = [Request(0, model, 50, 4000) for model in "ab" for _ in range(2)]
    run = replay(scenario(jobs, costs=replace(ONE_SEAT, copy_per_gib=0.008), max_wait=2), 1)
    assert longest(run) <= 2
    assert 2 * 4000 * 0.007 / max(job.served for job in run.jobs) > 0.85


def test_batch_work_fills_idle_time_and_hardly_delays_chat():
    both = scenario(
        stream("chat", 20, 200, 100, start=10),
        [Request(0, "batch", 100, 16000)],
        own={"batch": Settings(max_wait=1800)},
    )
    run = replay(both, 1)
    assert longest(run, "chat") < 1
    assert run.jobs[0].served < 1.5 * 16000 * 0.007


def test_models_that_fit_together_never_swap():
    run = replay(scenario(*(stream(model, 0.4, 60) for model in "abc"), costs=Costs(gpu_memory=56 * GiB)), 1)
    assert (run.swaps, run.pauses) == (3, 0)


def test_a_move_starts_the_new_replica_first_pays_for_it_and_ends_the_misses():
    quiet = [Request(0, "b", 1, 1), Request(0, "d", 1, 1)]
    crowded = scenario(
        quiet, stream("a", 2, 900), stream("c", 2, 900), costs=Costs(gpu_memory=23 * GiB), max_wait=1.5
    )
    run = replay(crowded, 2)
    loading, awake = [each.time for each in run.changes if (each.gpu, each.model) == ("gpu-1", "a")][:2]
    (gone,) = [each.time for each in run.changes if each.model == "a" and each.state == State.STOPPED]
    assert run.moves == 1
    assert awake - loading > Costs.load
    assert gone > awake
    assert max(job.wait for job in run.jobs if job.arrived > gone + 10) < 0.1


@pytest.mark.parametrize("policy", Policy)
def test_every_request_is_finished(policy):
    run = replay(by_default(EXAMPLE, Costs(gpu_memory=40 * GiB)), 1, policy)
    assert [job.length for job in run.jobs] == [each.prompt + each.output for each in EXAMPLE]


def test_the_one_queue_goes_on_after_a_request_that_was_answered_during_a_hand_over():
    requests = [Request(time, model, 1, 1) for time, model in ((0, "a"), (5, "b"), (5.001, "a"), (9, "b"))]
    run = replay(scenario(requests), 1, Policy.FIRST_COME_FIRST_SERVED)
    assert longest(run) < 1


def test_the_policy_sees_neither_later_requests_nor_when_running_ones_will_end():
    cut, first = 300.0, replay(by_default(EXAMPLE), 2)
    models = sorted({each.model for each in EXAMPLE})
    assert any(job.arrived < cut < job.served for job in first.jobs)
    other_future = [
        replace(each, output=each.output + 500, model=each.model if each.time < cut else models[0])
        if job.served > cut
        else each
        for each, job in zip(EXAMPLE, first.jobs, strict=True)
    ]
    second = replay(by_default([*other_future, *(Request(700, model, 1, 1) for model in models)]), 2)
    past = [
        [(round(each.time, 6), each.gpu, each.model, each.state) for each in run.changes if each.time < cut]
        for run in (first, second)
    ]
    assert past[0] == past[1]
    assert first.changes != second.changes


@pytest.mark.parametrize(("needed", "guess"), [(1, 1), (1, 7), (5, 1), (9, 4), (20, 3), (21, 3)])
def test_the_search_finds_the_fewest_gpus_that_suffice_from_any_guess(needed, guess):
    assert fewest_gpus(lambda gpus: gpus >= needed, guess, 20) == (needed if needed <= 20 else None)


@pytest.mark.long
@pytest.mark.skipif(not MANY_MODELS.exists(), reason="needs the production trace; set HOTSEAT_TRACE")
def test_a_production_trace_keeps_most_requests_within_max_wait():
    """The bound guards against a regression of the policy."""
    many = by_default(read_trace(MANY_MODELS.read_bytes()))
    assert outcome(many, replay(many, 4)).within_max_wait > 0.993


def test_a_bulk_embedding_job_keeps_no_chat_or_query_waiting_and_loses_nothing_to_pauses():
    no_kv = Footprint(GiB, GiB, GiB, 0, 16, 2**21, max_model_len=512, max_num_seqs=128)
    size = ModelSize("bert", "float32", None, no_kv, no_kv, host_kv_yields=True, task="embed")
    # It is 100,000 texts of 100 tokens.
    bulk = Request(0, "embedder", 10_000_000, 1)
    others = [*stream("chat", 20, 300, start=1), *stream("embedder", 30, 300, start=2)]
    requests = [bulk, *sorted(others, key=lambda each: each.time)]
    manifests = {"embedder": Manifest(ModelDeployment.model_validate(manifest("embedder")), size)}
    models = describe(requests, ONE_SEAT.gpu_memory, ROUND, None, manifests)
    run = replay(Scenario(requests, models, ONE_SEAT), 1)
    job, *rest = run.jobs
    assert (run.refused, run.pauses >= 10, longest(run) <= 5) == ({}, True, True)
    assert longest(run, "chat") < 4, "a holder without KV leaves a waiter a margin"
    assert max(each.served - each.arrived for each in rest if each.model == "embedder") <= 5
    assert bulk.prompt / 30_000 < job.served < 1.25 * bulk.prompt / 30_000
