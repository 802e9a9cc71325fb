"""Limits on requests, tokens and concurrency: by a clock that the test moves, and as a client meets them."""

import asyncio
import contextlib
import random

import aiohttp
import openai
import pytest
from aiohttp import web

from hotseat_operator.gateway.accounts.key_lines import RateLimits
from hotseat_operator.gateway.accounts.rate_limits import RateLimiter
from hotseat_shared.http.refusal import Refusal
from tests.operator.gateway.fleet import running
from tests.operator.gateway.test_keys import keyed


class Clocked:
    def __init__(self, **limits):
        self.now, self.limits = 0.0, RateLimits(**limits)
        self.limiter = RateLimiter(lambda: self.now)

    def admit(self, prompt_bytes=0):
        return self.limiter.admit("a", self.limits, prompt_bytes)

    def wait(self):
        """The seconds that a request is told to wait now."""
        with pytest.raises(Refusal) as refused:
            self.admit()
        return int(refused.value.headers["Retry-After"])

    def header(self, name):
        return self.limiter.headers("a", self.limits)[f"x-ratelimit-{name}"]


def test_no_minute_has_more_than_rpm_and_retry_after_is_enough():
    rng, account, admitted = random.Random(0), Clocked(rpm=7), []
    for _ in range(500):
        account.now += rng.expovariate(1 / 3)
        try:
            account.admit()
        except Refusal as refusal:
            assert 1 <= refusal.retry_after <= 60
            account.now += refusal.retry_after
            account.admit()
        admitted.append(account.now)
    gaps = [late - early for early, late in zip(admitted, admitted[7:], strict=False)]
    assert 59.9 <= min(gaps) < 61


def test_tokens_count_as_they_come_and_for_a_minute():
    account = Clocked(tpm=100)
    stream = account.admit()
    stream.count(40)
    account.now = 10
    stream.count(99)
    assert (account.header("remaining-tokens"), account.header("reset-tokens")) == ("1", "60s")
    stream.count(120)
    assert account.wait() == 50
    account.now = 60
    assert account.header("remaining-tokens") == "20"


def test_a_burst_of_large_prompts_is_held_back_before_any_is_counted():
    account = Clocked(tpm=1000)
    permits = [account.admit(10**6) for _ in range(4)]
    assert account.wait() == 1
    permits[0].count(10)
    permits[1].close(abandoned=False)
    permits[2].close(abandoned=True)
    assert account.header("remaining-tokens") == str(1000 - 10 - 250 - 250)


def test_a_refusal_counts_against_no_other_limit():
    account = Clocked(rpm=2, concurrency=1)
    first = account.admit()
    assert [account.wait() for _ in range(3)] == [1, 1, 1]
    first.close(abandoned=False)
    account.admit()
    assert account.wait() == 60


async def test_openais_client_reads_the_limits_which_the_keys_of_a_name_share():
    async with running(keyed(b"old name=ann rpm=2 tpm=500", b"new name=ann", b"free")) as fleet:
        fleet.apply("a/m")
        async with openai.AsyncOpenAI(base_url=f"{fleet.url}/v1", api_key="old", max_retries=0) as api:
            first = await api.completions.with_raw_response.create(model="m", prompt="a")
            streamed = await fleet.call("/v1/completions", body={"stream": True}, **{"x-api-key": "new"})
            with pytest.raises(
                openai.RateLimitError, match="ann has reached its limit of 2 requests"
            ) as error:
                await api.completions.create(model="m", prompt="a")
            assert (await api.models.list()).data
        seen = [first.headers, streamed[2], error.value.response.headers]
        assert [headers["x-ratelimit-remaining-requests"] for headers in seen] == ["1", "0", "0"]
        assert {headers["x-ratelimit-limit-tokens"] for headers in seen} == {"500"}
        assert (error.value.code, 50 < int(seen[2]["Retry-After"]) <= 60) == ("rate_limit_exceeded", True)
        status, _, headers = await fleet.call("/v1/completions", "free", {})
        assert (status, "x-ratelimit-limit-requests" in headers) == (200, False)


async def test_a_request_gives_its_place_back_however_it_ends():
    arrived, left = asyncio.Event(), asyncio.Event()

    async def answer(request):
        if (await request.json()).get("hang"):
            arrived.set()
            await left.wait()
        return web.json_response({})

    async with running(keyed(b"k concurrency=1"), answer) as fleet:
        fleet.apply("a/m")
        hanging = asyncio.create_task(fleet.call("/v1/completions", "k", {"hang": True}))
        await arrived.wait()
        assert (await fleet.call("/v1/completions", "k", {}))[0] == 429
        hanging.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await hanging
        while (await fleet.read("/activity", "k"))["open"]:
            await asyncio.sleep(0.01)
        left.set()
        bodies = [{"model": "absent"}, [], {}, {}]
        assert [(await fleet.call("/v1/completions", "k", body))[0] for body in bodies] == [
            404,
            400,
            200,
            200,
        ]


async def test_a_stream_has_given_its_place_back_when_its_client_sees_the_end():
    async def answer(request):
        await (response := web.StreamResponse()).prepare(request)
        await response.write(b'data: [DONE]\n\n:mark {"tokens": [1], "last": true}\n\n')
        await asyncio.sleep(0.1)
        return response

    async with running(keyed(b"k concurrency=1"), answer) as fleet, aiohttp.ClientSession() as client:
        fleet.apply("a/m")
        request = {"json": {"stream": True}, "headers": {"x-api-key": "k"}}
        async with client.post(f"{fleet.url}/v1/completions", **request) as first:
            await first.content.readuntil(b"[DONE]")
            assert (await fleet.call("/v1/completions", "k", {"stream": True}))[0] == 200
