"""The gateway alone, before a model that never starts."""

import asyncio
import contextlib

import aiohttp
import pytest

from hotseat_operator.gateway.directory import Directory
from hotseat_operator.gateway.server import gateway
from hotseat_shared.http import limits
from tests.operator.gateway.fleet import running
from tests.operator.resources import manifest, model
from tests.processes import free_port


@contextlib.asynccontextmanager
async def connected():
    directory, port = Directory(), free_port()
    directory.put(model(sharing={"timeout": "1s"}))
    async with (
        gateway(directory, "127.0.0.1", port),
        aiohttp.ClientSession(f"http://127.0.0.1:{port}") as client,
    ):
        yield client


async def status(client, **body):
    async with client.post("/v1/completions", **body) as answer:
        return answer.status


@pytest.mark.parametrize(
    ("limit", "value"),
    [
        ("hotseat_operator.gateway.relay.handler.MAX_OPEN_REQUESTS", 2),
        ("hotseat_shared.http.limits.MAX_OPEN_BYTES", 30),
    ],
)
async def test_what_is_over_a_limit_gets_a_429_and_the_rest_wait_for_their_timeout(monkeypatch, limit, value):
    monkeypatch.setattr(limit, value)
    async with connected() as client:
        for _ in range(2):
            statuses = await asyncio.gather(*(status(client, json={"model": "m"}) for _ in range(3)))
            assert sorted(statuses) == [429, 503, 503]


async def test_a_body_that_stops_coming_is_a_408(monkeypatch):
    async def stalling():
        yield b"{"
        await asyncio.sleep(60)

    monkeypatch.setattr(limits, "UNSENT_SECONDS", 0.1)
    async with connected() as client:
        assert await status(client, data=stalling()) == 408


@pytest.mark.parametrize(
    ("reason", "advice"),
    [
        ("UnsupportedArchitecture", "false"),
        ("DoesNotFit", "false"),
        ("DownloadFailed", None),
        ("NoGPU", None),
    ],
)
async def test_the_503_of_a_model_that_can_never_run_says_not_to_retry(reason, advice):
    status = {"conditions": [{"type": "Ready", "status": "False", "reason": reason}]}
    async with running() as fleet:
        fleet.put("ModelDeployment", manifest() | {"status": status})
        code, _, headers = await fleet.call("/v1/completions", body={"model": "m"})
    assert (code, headers.get("x-should-retry")) == (503, advice)
