"""A real engine whose adapters come from its flags, or from the test in the operator's place."""

import asyncio
import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import msgspec
import openai
import pytest

from hotseat_engine.contract import MARK, MARKS_HEADER, RESUME_FIELD, Adapter, Adapters, AdapterState
from tests.adapters import write_tiny_adapter
from tests.asking import ask
from tests.engine.front.controlled import MiB, dialled, started
from tests.processes import engine_alone
from tests.standins.hub import mirror


def models(server):
    return {card["id"]: card.get("parent") for card in json.loads(server.http("/v1/models")[1])["data"]}


async def test_the_operator_adds_replaces_and_removes_adapters_under_running_requests(tiny_model, tmp_path):
    first, higher = (
        write_tiny_adapter(tmp_path / "first"),
        write_tiny_adapter(tmp_path / "higher", seed=2, rank=32),
    )

    def asking(model, tokens=60, **settings):
        return asyncio.create_task(
            asyncio.to_thread(ask, server.api, 3, model=model, tokens=tokens, **settings)
        )

    async def order(**folders):
        adapters = tuple(Adapter(name, str(folder)) for name, folder in folders.items())
        await engine.send(Adapters(adapters))
        report = await engine.until(
            lambda report: (
                report.adapters is not None
                and tuple(each.adapter for each in report.adapters) == adapters
                and all(each.state != AdapterState.LOADING for each in report.adapters)
            )
        )
        return report.adapters

    async def frozen_in_mid_stream(model):
        worker, stopped = server.worker, asyncio.Event()

        def freeze(count):
            if count == 1:
                worker.send_signal(signal.SIGSTOP)
                loop.call_soon_threadsafe(stopped.set)

        answer = asking(model, 250, on_chunk=freeze)
        await stopped.wait()
        return answer

    loop = asyncio.get_running_loop()
    with started(tmp_path, tiny_model) as (server, url):
        async with dialled(server, url) as engine:
            plain = (await engine.grant(64 * MiB)).footprint
            base = await asking("m", 250)

            # The first adapter replaces the worker, and the base model's stream goes on.
            running = await frozen_in_mid_stream("m")
            good, bad = await order(sql=first, bad=tmp_path / "none")
            assert (good.state, bad.problem.reason) == (AdapterState.READY, "AdapterNotFound")
            assert await running == base
            adapted = await asking("sql", 250)
            assert adapted.text != base.text and models(server) == {"m": None, "sql": "m"}
            await engine.until(lambda report: report.footprint.weights > plain.weights)
            for route, body in (("/v1/completions", {"prompt": "a"}), ("/tokenize", {"prompt": "a"})):
                assert server.http(route, body | {"model": "sql"})[0] == 200
                status, text = server.http(route, body | {"model": "bad"})
                assert (status, "adapter_failed" in text, "does not exist" in text) == (503, True, True)
            body = {"model": "sql", "prompt": "a", "stream": True, "max_tokens": 16, "temperature": 0}
            events = server.http("/v1/completions", body, **{MARKS_HEADER: "1"})[1]
            marks = [
                json.loads(line[len(MARK) :])
                for line in events.splitlines()
                if line.encode().startswith(MARK)
            ]
            resumed = body | {
                RESUME_FIELD: {
                    "origin": next(each["origin"] for each in marks if "origin" in each),
                    "choices": {},
                }
            }
            assert '"model":"sql"' in events and server.http("/v1/completions", resumed)[0] == 200

            # A higher rank replaces the worker too. The running stream keeps its deleted adapter.
            running = await frozen_in_mid_stream("sql")
            shutil.rmtree(first)
            await order(sql=higher)
            assert await running == adapted
            assert (await asking("sql")).text not in (adapted.text + base.text)
            assert server.http("/v1/completions", resumed)[0] == 409

            await order()
            with pytest.raises(openai.NotFoundError):
                await asking("sql")
            assert server.crashes == []


@pytest.mark.long
async def test_a_new_front_answers_no_404_before_it_has_its_list(tiny_model, tmp_path):

    order = Adapters((Adapter("sql", str(write_tiny_adapter(tmp_path / "sql"))),))
    with started(tmp_path, tiny_model) as (server, url):
        server.wait_until(lambda: server.http("/livez")[0] == 200)
        early = [
            asyncio.create_task(
                asyncio.to_thread(server.http, "/v1/completions", {"model": name, "prompt": "a"})
            )
            for name in ("sql", "other")
        ]
        assert not (await asyncio.wait(early, timeout=1))[0]
        headers = {"Authorization": "Bearer me"}
        async with aiohttp.ClientSession() as client, client.ws_connect(url, headers=headers) as channel:
            await channel.send_bytes(msgspec.json.encode(order))
            assert (await early[1])[0] == 404
        async with dialled(server, url) as engine:
            await engine.grant(64 * MiB)
            assert (await early[0])[0] == 200


@pytest.mark.long
def test_a_hundred_adapters_share_two_slots_on_two_ranks_through_a_crash(tiny_model, tmp_path):
    modules = [f"a{seed}={write_tiny_adapter(tmp_path / str(seed), seed=seed % 50)}" for seed in range(100)]
    flags = ["--device=cpu:64Mi,cpu:64Mi", "-tp=2", "--max-loras=2", "--max-cpu-loras=10", "--enable-lora"]
    with engine_alone(
        tmp_path, tiny_model, *flags, "--lora-modules", f"bad={tiny_model}", *modules
    ) as server:
        assert len(models(server)) == 101 and "adapter bad: " in server.log.read_text()

        def answer(seed):
            if seed == 60:
                server.workers[0].kill()
            return ask(server.api, 3, model=f"a{seed}", tokens=8).text

        with ThreadPoolExecutor(20) as pool:
            texts = list(pool.map(answer, range(100)))
        assert texts[:50] == texts[50:] and len(set(texts)) > 45
        assert server.metric("hotseat_adapters", state="Ready") == 100 and len(server.crashes) == 1
        assert server.metric("vllm:lora_requests_info", max_lora="2")


@pytest.mark.long
def test_an_adapter_comes_from_the_hub_and_then_from_its_cache_while_the_hub_is_away(tiny_model, tmp_path):
    flags = ["--device=cpu:64Mi", "--lora-modules", "sql=hf://org/sql", "gone=org/gone"]
    with mirror({"org/sql": write_tiny_adapter(tmp_path / "sql")}) as (endpoint, _):
        environment = {
            "HF_ENDPOINT": endpoint,
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": "0",
        }
        with engine_alone(tmp_path, tiny_model, *flags, **environment) as server:
            first = ask(server.api, 3, model="sql")
            assert first != ask(server.api, 3) and "was not found on the hub" in server.log.read_text()
    with engine_alone(tmp_path, tiny_model, *flags, **environment) as server:
        assert ask(server.api, 3, model="sql") == first
