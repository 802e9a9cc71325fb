"""Which key and priority the front gives a request, and whom a full queue refuses. No worker answers."""

import asyncio
import contextlib
import time

import aiohttp
import pytest

from hotseat_engine.contract import (
    DEADLINE_HEADER,
    GATEWAY_HEADER,
    KEY_HEADER,
    Trust,
    gateway_token,
    key_headers,
    token_digest,
)
from hotseat_engine.front import replica as replicas
from hotseat_engine.front.requests.standing import FairSemaphore, request_standing
from hotseat_engine.ipc.messages import Generate, Standing
from tests.engine.front.http.scripted import doors, prepared_model

SECRET = b"the gateways' key"
TRUST = Trust((token_digest(gateway_token(SECRET, "default/m")),))


@pytest.fixture(scope="module")
def prepared(tiny_model):
    with prepared_model(tiny_model) as prepared:
        yield prepared


class Front:
    def __init__(self, both, tasks):
        self.replica, self._url, self._tasks = both.replica, f"http://127.0.0.1:{both.engine}", tasks
        self._sent = asyncio.Queue()
        self.replica.journal.connect(lambda each: isinstance(each, Generate) and self._sent.put_nowait(each))

    async def send(self, headers=None, **body):
        """Returns the standing with which the request reaches the worker, or else its status."""

        async def post():
            url, fields = f"{self._url}/v1/completions", {"prompt": "a", **body}
            async with aiohttp.request("POST", url, json=fields, headers=headers) as answer:
                self._sent.put_nowait(answer.status)

        self._tasks.append(asyncio.create_task(post()))
        first = await self._sent.get()
        for _ in range(body.get("n", 1) - 1 if isinstance(first, Generate) else 0):
            await self._sent.get()
        return first.standing if isinstance(first, Generate) else first


@contextlib.asynccontextmanager
async def front(prepared, state_dir, *flags):
    async with doors(prepared, state_dir, *flags) as both:
        tasks = []
        try:
            yield Front(both, tasks)
        finally:
            for task in tasks:
                task.cancel()


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


async def test_a_keys_name_counts_only_beside_its_own_models_token(prepared, tmp_path):
    async with front(prepared, tmp_path, "--control-port=1") as engine:
        # A request that comes before the arbiter has dialled waits for the list of trusted tokens.
        early = asyncio.create_task(engine.send(key_headers("ann ø", "default/m", SECRET)))
        await asyncio.sleep(0.1)
        engine.replica.grants.obey(TRUST)
        assert await early == Standing("ann%20%C3%B8")
        for posing in (
            {KEY_HEADER: "ann"},
            {KEY_HEADER: "ann", GATEWAY_HEADER: TRUST.digests[0]},
            key_headers("ann", "default/other", SECRET),
            key_headers("ann", "default/m", b"a guess"),
        ):
            assert await engine.send(posing) == Standing()


async def test_a_lone_engine_goes_by_its_own_keys_and_believes_no_gateway(prepared, tmp_path):
    async with front(prepared, tmp_path, "--api-key", "one", "two") as engine:
        one, two = await engine.send(bearer("one")), await engine.send({"x-api-key": "two"})
        assert one != two == await engine.send(bearer("two") | key_headers(one.key, "default/m", SECRET))
        assert await engine.send(bearer("one"), priority=-3) == Standing(one.key, -3)
        for wrong in ("high", 0.5, 2**63):
            assert await engine.send(bearer("one"), priority=wrong) == 400


async def test_fcfs_ignores_priority(prepared, tmp_path):
    async with front(prepared, tmp_path, "--scheduling-policy=fcfs") as engine:
        assert await engine.send(priority=-3) == Standing()


@pytest.mark.parametrize("choices", [1, 4])
async def test_a_full_queue_refuses_the_heaviest_key_and_batch_lines_before_a_light_key(
    prepared, tmp_path, choices
):
    async with front(prepared, tmp_path, "--max-open-requests=4", "--api-key", "heavy", "light") as engine:
        lines = bearer("light") | {DEADLINE_HEADER: "60"}
        for _ in range(4 // choices):
            assert await engine.send(bearer("heavy"), n=choices) != 429
        assert await engine.send(bearer("heavy")) == 429
        assert [await engine.send(lines) == 429 for _ in range(3)] == [False, False, True]
        assert await engine.send(bearer("light")) != 429


async def test_a_batch_line_shows_apart_in_the_demand_and_times_out_only_once_it_is_due(
    prepared, tmp_path, monkeypatch
):
    monkeypatch.setattr(replicas, "_REVIEW_SECONDS", 0.01)
    async with front(prepared, tmp_path, "--control-port=1") as engine:
        replica, journal = engine.replica, engine.replica.journal
        for wrong in ("soon", "nan", "inf", ""):
            assert await engine.send({DEADLINE_HEADER: wrong}) == 400
        began = time.monotonic()
        for seconds in ("0", "0.5", "3600"):
            await engine.send({DEADLINE_HEADER: seconds})
        await engine.send()
        assert [len(kind) for kind in (journal.interactive, journal.due, journal.deferred)] == [1, 1, 2]
        replica.grants.patience = 0.05
        reviewing = asyncio.create_task(replica._review_requests())
        await replica.until(lambda: len(journal.entries) == 1)
        assert (time.monotonic() > began + 0.55, len(journal.deferred)) == (True, 1)
        reviewing.cancel()
        replica.begin_drain()
        assert not journal.entries


async def test_keys_take_turns_at_the_intake_and_a_waiter_that_leaves_costs_no_turn():
    turns, order = FairSemaphore(), []

    async def enter(key):
        request_standing.set(Standing(key))
        async with turns:
            order.append(key)

    async with asyncio.TaskGroup() as tasks, turns:
        waiters = [tasks.create_task(enter(key)) for key in "aaaabbc"]
        await asyncio.sleep(0)
        waiters[0].cancel()
    assert "".join(order) == "bcabaa"
