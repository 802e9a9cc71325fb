"""A real engine under an arbiter, whose part the test plays on the control port."""

import asyncio
import json
import shutil
import signal

import aiohttp
import openai
import pytest

from hotseat_engine.contract import Grant, Patience, State, token_digest
from tests.engine.front.controlled import OVERHEAD, MiB, dialled, started
from tests.models import write_tiny_model
from tests.processes import anonymous_memory, gone, wait_for


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """48 MiB of weights, and 4 MiB of KV for its longest request."""
    return write_tiny_model(tmp_path_factory.mktemp("model"), inner=65536, max_position_embeddings=16384)


async def test_the_state_follows_the_bytes_and_a_held_request_is_demand(tmp_path, model):
    with started(tmp_path, model) as (server, url):
        async with dialled(server, url) as engine:
            sizes = (await engine.until(lambda report: report.demand.load)).footprint
            assert (engine.report.state, engine.report.progress) == (State.PENDING, "")
            assert (server.workers, server.http("/health")[0]) == ([], 503)
            await engine.grant(sizes.minimum)
            expected, awake = await engine.ask(), anonymous_memory(server.worker)

            for grant, state in [
                (sizes.dozing, State.DOZING),
                (28 * MiB, State.ASLEEP),
                (OVERHEAD, State.ASLEEP),
                (0, State.STOPPED),
            ]:
                assert (await engine.grant(grant)).state == state
                if state == State.ASLEEP:
                    assert (
                        awake - anonymous_memory(server.worker) > sizes.weights - (grant - OVERHEAD) - 4 * MiB
                    )
                assert bool(server.workers) == (state != State.STOPPED)
                assert server.http("/health")[0] == 200
                held = engine.ask()
                demand = (await engine.until(lambda report: report.demand.requests == 1)).demand
                assert demand.tokens >= 13
                assert not held.done()
                await engine.grant(sizes.minimum)
                assert await held == expected

            await engine.grant(OVERHEAD)
            await engine.send(Patience(0.3))
            with pytest.raises(openai.InternalServerError, match="did not get its device") as refusal:
                await engine.ask()
            assert (refusal.value.status_code, refusal.value.response.headers["Retry-After"]) == (503, "5")

            await engine.send(Patience(60))
            async with aiohttp.ClientSession() as client:
                async with client.post(
                    f"{server.url}/v1/completions", json={"prompt": "a", "stream": True}
                ) as stream:
                    assert await stream.content.readline() == b": waiting\n"
                    await engine.grant(sizes.minimum)
                    assert (await stream.read()).endswith(b"data: [DONE]\n\n")
                for token in (None, "", "an earlier Pod's at this address", token_digest("me")):
                    headers = {} if token is None else {"Authorization": f"Bearer {token}"}
                    with pytest.raises(aiohttp.WSServerHandshakeError, match="403"):
                        await client.ws_connect(url, headers=headers)


async def test_a_request_goes_on_through_a_pause_and_through_a_workers_death(tmp_path, model):
    with started(tmp_path, model) as (server, url):
        async with dialled(server, url) as engine:
            minimum = engine.report.footprint.minimum
            await engine.grant(minimum)
            expected = await engine.ask(300)
            made = server.metric("vllm:generation_tokens_total")
            answer = engine.ask(300)
            await asyncio.to_thread(wait_for, lambda: server.metric("vllm:generation_tokens_total") > made)
            assert (await engine.grant(OVERHEAD)).demand.requests == 1
            await engine.grant(minimum)
            server.worker.kill()
            report = await engine.until(lambda report: report.state != State.AWAKE)
            assert report.holdings["gpu"].claim == minimum, "a worker's death frees nothing"
            assert report.demand.requests == 1
            assert await answer == expected
            assert server.metric("hotseat_worker_deaths_total") == 1


async def test_stale_grants_are_refused_and_a_worker_that_will_not_shrink_is_killed(tmp_path, model):
    with started(tmp_path, model, "--step-timeout=3") as (server, url):
        async with dialled(server, url) as engine:
            minimum, first = engine.report.footprint.minimum, engine.report.incarnation
            await engine.grant(minimum)
            await engine.send(Grant("gpu", first, engine.epoch - 1, 0))
            await engine.send(Grant("gpu", "another incarnation", 99, 0))
            assert (await engine.attach("two")).incarnation != first
            await engine.send(Grant("gpu", first, 99, 0))
            holding = (await engine.attach("three")).holdings["gpu"]
            assert (holding.epoch, holding.grant, engine.report.state) == (0, minimum, State.AWAKE)

            await engine.grant(OVERHEAD)
            worker = server.worker
            worker.suspend()
            await engine.offer(minimum)
            assert (await engine.offer(OVERHEAD)).holdings["gpu"].claim == minimum, "a mapping is in flight"
            await engine.until(lambda report: report.holdings["gpu"].claim == OVERHEAD)
            assert not worker.is_running()


async def test_a_new_front_answers_nothing_until_the_old_one_and_its_worker_are_gone(tmp_path, model):
    with started(tmp_path, model) as (old, url):
        async with dialled(old, url) as engine:
            await engine.grant(engine.report.footprint.minimum)
        worker = old.worker
        assert str(tmp_path / "state" / "workers.lock") in [file.path for file in worker.open_files()]
        with started(tmp_path, model) as (new, url):
            new.wait_until(lambda: "waiting for an earlier engine" in new.log.read_text())
            with pytest.raises(OSError, match="refused"):
                new.http("/livez")
            old.process.send_signal(signal.SIGKILL)
            async with dialled(new, url) as engine:
                assert gone([worker])
                assert engine.report.holdings["gpu"].claim == 0
    left = sorted(file.name for file in (tmp_path / "state").iterdir())
    assert left == ["format", "model.json", "workers.lock"]


async def test_a_model_that_cannot_load_says_why_and_recovers_when_mended(tmp_path, tiny_model):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "model.safetensors").write_bytes(b"cut")
    with started(tmp_path, folder) as (server, url):
        async with dialled(server, url) as engine:
            assert (engine.report.state, engine.report.problem.reason) == (State.FAILED, "CorruptWeights")
            status, health = server.http("/health")
            assert (status, json.loads(health)["state"]) == (503, "Failed")
            with pytest.raises(openai.InternalServerError, match="cut off"):
                await engine.ask()
            shutil.copy(tiny_model / "model.safetensors", folder)
            await engine.grant((await engine.until(lambda report: report.footprint)).footprint.minimum)
            assert (await engine.ask())[1] == 8
