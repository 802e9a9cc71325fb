"""Real engines on two CPU ranks that speculate, and lose a worker while they do."""

import asyncio
import json

from hotseat_engine.contract import Attach, Grant, State
from tests.asking import at_once
from tests.engine.front.controlled import OVERHEAD, dialled, started
from tests.engine.references import save_speculating
from tests.processes import engine_alone, gone
from tests.sabotage import Sabotage

ACCEPTED, DRAFTED = (f"vllm:spec_decode_num_{kind}_tokens_total" for kind in ("accepted", "draft"))


def test_a_rank_that_is_killed_turns_speculation_off_and_changes_no_answer(tmp_path):
    config = save_speculating("qwen3-next", tmp_path / "model") | {"num_speculative_tokens": 2}
    saboteur = Sabotage(tmp_path)
    flags = ["-tp=2", "--device=cpu:64Mi", f"--speculative-config={json.dumps(config)}"]
    with engine_alone(tmp_path, tmp_path / "model", *flags, **saboteur.environment) as engine:
        expected, workers = at_once(engine.api, 128, tokens=12), engine.workers
        assert {answer.completion_tokens for answer in expected} == {12}
        assert 0 < engine.metric(ACCEPTED) < engine.metric(DRAFTED)
        assert engine.metric("vllm:spec_decode_num_accepted_tokens_per_pos_total") == engine.metric(ACCEPTED)
        assert (engine.metric("hotseat_degraded"), engine.crashes) == (0, [])

        saboteur.plan({"rank": 1, "seed": 60, "drafts": 2, "times": 1, "signal": "SIGKILL"})
        assert at_once(engine.api, 128, tokens=12) == expected
        assert (engine.crashes, engine.metric("hotseat_degraded")) == ([("WorkerKilled", "rank 1")], 1)
        status, health = engine.http("/health")
        assert (status, "without speculation" in health) == (200, True)
        drafted = engine.metric(DRAFTED)
        assert (at_once(engine.api, 2, tokens=12), engine.metric(DRAFTED)) == (expected[:2], drafted)
        assert (gone(workers), len(engine.descendants())) == (True, 3)
        assert engine.metric("vllm:kv_cache_usage_perc") == 0


async def test_two_gpus_serve_by_the_smaller_grant_and_a_bad_index_in_a_draft_costs_no_request(tmp_path):
    config = save_speculating("gemma 4", tmp_path / "model") | {"num_speculative_tokens": 3}
    flags, saboteur = ["-tp=2", f"--speculative-config={json.dumps(config)}"], Sabotage(tmp_path)
    with started(tmp_path, tmp_path / "model", *flags, **saboteur.environment) as (server, url):
        async with dialled(server, url) as engine:
            least = engine.report.footprint.minimum

            async def grant(gpu, size, state):
                """The claims, once it has followed."""
                engine.epoch += 1
                await engine.send(Grant(gpu, engine.report.incarnation, engine.epoch, size))
                await engine.until(
                    lambda now: (
                        (now.holdings[gpu].epoch, now.holdings[gpu].claim, now.state)
                        == (engine.epoch, size, state)
                    )
                )
                return [holding.claim for holding in engine.report.holdings.values()]

            # One ledger is not enough for two ranks, and nor is a grant in one of two.
            await grant("gpu", least, State.PENDING)
            await engine.send(Attach({"gpu": "one", "other": "two"}))
            await engine.until(lambda report: len(report.holdings) == 2)
            assert (await grant("gpu", 2 * least, State.PENDING), server.workers) == ([2 * least, 0], [])
            assert await grant("other", least, State.AWAKE) == [2 * least, least]
            assert server.metric("hotseat_held_bytes") == least
            expected = await asyncio.to_thread(at_once, server.api, 20)
            assert 0 < server.metric(ACCEPTED) < server.metric(DRAFTED)
            assert await grant("gpu", OVERHEAD, State.ASLEEP) == [OVERHEAD, least]
            await grant("gpu", least, State.AWAKE)

            saboteur.plan({"seed": 7, "drafts": 3, "times": 1, "token": -1})
            assert await asyncio.to_thread(at_once, server.api, 20) == expected
            report = await engine.until(lambda report: report.problem and report.state == State.AWAKE)
            (crash,) = report.crashes
            assert (report.problem.reason, crash.reason) == ("SpeculationOff", "WorkerFailed")
            assert "token -1 is out of range" in crash.message
            await grant("other", 0, State.STOPPED)
            assert server.workers == []
