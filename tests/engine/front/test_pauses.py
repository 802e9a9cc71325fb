"""A real engine gives memory back under its requests, at both sleep levels. What it does is counted."""

import asyncio
import os
import random
from pathlib import Path

import openai
import psutil
import pytest

from hotseat_engine.contract import State
from tests.engine.front.controlled import OVERHEAD, MiB, dialled, started
from tests.models import write_tiny_model
from tests.processes import anonymous_memory

PROMPT, TOKENS = 900, 60
# What one request takes: its last token is never an input.
WORK = PROMPT + TOKENS - 1
level_1_only = pytest.mark.parametrize("running", [1], indirect=True)


@pytest.fixture(scope="module", params=[1, 2])
def running(request, tmp_path_factory, saboteur):
    """Its weights span two chunks. Its least grant holds three requests' KV, and its host pool four."""
    folder = tmp_path_factory.mktemp("engine")
    model = write_tiny_model(folder / "model", inner=4096, max_position_embeddings=1024)
    flags = [f"--sleep-level={request.param}", "--kv-offloading-size=0.001"]
    with started(folder, model, *flags, **saboteur.environment) as server_and_url:
        yield server_and_url


@pytest.fixture(scope="module")
def undisturbed():
    """By seed, what a new worker with room to spare has answered. Both engines have the same model."""
    return {}


class Client:
    def __init__(self, engine, api, saboteur, undisturbed):
        self.engine, self.sizes = engine, engine.report.footprint
        self.count = engine.server.metric
        self._api, self._saboteur, self._undisturbed = api, saboteur, undisturbed

    async def ask(self, seed, tokens=TOKENS, length=PROMPT):
        prompt = random.Random(seed).choices(range(256), k=length)
        return await self._api.completions.create(
            model="m", prompt=prompt, seed=seed, max_tokens=tokens, extra_body={"ignore_eos": True}
        )

    async def texts(self, seeds):
        return [answer.choices[0].text for answer in await asyncio.gather(*map(self.ask, seeds))]

    async def interrupted(self, seeds, interrupt):
        """Calls `interrupt` once each request has a token. Until then the steps are slowed."""
        begun = self.count("vllm:prompt_tokens_total") + len(seeds) * PROMPT
        self._saboteur.plan({"sleep": 0.02})
        answers = asyncio.create_task(self.texts(seeds))
        while self.count("vllm:prompt_tokens_total") < begun:
            await asyncio.sleep(0.01)
        await interrupt()
        self._saboteur.plan()
        return await answers

    async def pause(self, grant):
        assert (await self.engine.grant(grant)).demand.requests, "the requests are not done yet"

    async def restart(self, grant):
        """A new worker has no cache."""
        if self.engine.report.loaded:
            await self.engine.grant(0)
        await self.engine.offer(grant)
        await self.ask(0, 1, 1)

    async def undisturbed(self, seeds):
        if unknown := [seed for seed in seeds if seed not in self._undisturbed]:
            await self.restart(self.sizes.maximum)
            self._undisturbed.update(zip(unknown, await self.texts(unknown), strict=True))
        return [self._undisturbed[seed] for seed in seeds]

    def counter(self, name, **labels):
        """Counts from now on."""
        before = self.count(name, **labels)
        return lambda: self.count(name, **labels) - before


@pytest.fixture
async def client(running, saboteur, undisturbed):
    server, _ = running
    async with (
        dialled(*running) as engine,
        openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as api,
    ):
        client = Client(engine, api, saboteur, undisturbed)
        await client.restart(client.sizes.minimum)
        yield client


@pytest.mark.parametrize("kept", [0, 2 * MiB], ids=["asleep", "partly asleep"])
async def test_neither_a_paused_request_nor_a_repeated_prompt_is_computed_again(client, kept):
    engine, sizes = client.engine, client.sizes
    computed = client.counter("hotseat_computed_tokens_total")
    copied = client.counter("hotseat_copied_bytes_total", kind="weights")

    async def sleep():
        await client.pause(OVERHEAD + kept)
        await engine.grant(sizes.minimum)

    texts = await client.interrupted([1, 2], sleep)
    assert (computed(), copied()) == (2 * WORK, sizes.weights - kept)
    await engine.grant(OVERHEAD + kept)
    assert (await engine.grant(sizes.minimum)).copy_rate > 0
    again = await client.ask(1)
    assert (again.choices[0].text, again.usage.prompt_tokens_details.cached_tokens) == (texts[0], 896)
    assert computed() == 3 * WORK - 896
    assert texts == await client.undisturbed([1, 2])


@level_1_only
async def test_a_host_pool_that_is_too_small_saves_what_it_holds(client):
    await client.engine.grant(client.sizes.maximum)
    computed = client.counter("hotseat_computed_tokens_total")

    async def sleep():
        await client.pause(OVERHEAD)
        await client.engine.grant(client.sizes.minimum)

    texts = await client.interrupted(range(6), sleep)
    assert 6 * WORK < computed() < 9 * WORK
    assert texts == await client.undisturbed(range(6))


@level_1_only
async def test_kv_grows_and_shrinks_under_requests_that_go_on(client):
    engine, sizes = client.engine, client.sizes
    computed = client.counter("hotseat_computed_tokens_total")
    shifted = client.counter("hotseat_copied_bytes_total", kind="shift")
    # More than it maps at one go. The cache then fills the least grant, and later requests lie beyond.
    await engine.grant(sizes.minimum + 100 * MiB)
    await client.texts(range(5))
    while client.count("hotseat_held_bytes") < sizes.used(sizes.minimum + 100 * MiB):
        await asyncio.sleep(0.01)

    async def shrink():
        await client.pause(sizes.minimum)
        assert client.count("vllm:num_requests_running") == 2

    texts = await client.interrupted([5, 6], shrink)
    assert computed() == 7 * WORK
    assert shifted() >= 2 * PROMPT // sizes.block_size * sizes.block_bytes
    assert texts == await client.undisturbed([5, 6])


@pytest.mark.parametrize("end", ["crash", "stop"])
async def test_paused_requests_outlive_the_worker_that_held_their_kv(client, end):
    engine = client.engine

    async def lose_the_worker():
        await client.pause(OVERHEAD)
        if end == "crash":
            engine.server.worker.kill()
            await engine.until(lambda report: report.state == State.PENDING)
        else:
            await engine.grant(0)
        await engine.grant(client.sizes.minimum)

    assert await client.interrupted([1], lose_the_worker) == await client.undisturbed([1])


async def test_an_image_that_went_bad_while_the_worker_was_stopped_is_made_anew(client):
    engine, expected = client.engine, await client.texts([1])
    await engine.grant(0)
    descriptors = Path(f"/proc/{engine.server.process.pid}/fd").iterdir()
    (image,) = [each for each in descriptors if each.exists() and each.stat().st_size == client.sizes.weights]
    with image.open("r+b") as file:
        os.pwrite(file.fileno(), b"\x7f" * 4096, MiB)
    await engine.offer(client.sizes.minimum)
    assert await client.texts([1]) == expected
    assert (await engine.grant(OVERHEAD)).crashes[-1].reason == "WrongNumbers"


async def test_200_sleeps_give_the_same_tokens_and_leak_nothing(client):
    await cycle_through(client, [OVERHEAD, OVERHEAD + 2 * MiB] * 100)


@level_1_only
async def test_stops_give_the_same_tokens_and_leak_nothing(client):
    """Each stop costs a new process, so there are only 40 unless the variable `STOPS` asks for more."""
    await cycle_through(client, [0] * int(os.environ.get("STOPS", 40)))


def open_files(process):
    """Counts the open descriptors, without clients' connections, which close after some idle time."""
    connections = {str(each.fd) for each in process.net_connections("tcp")}
    return len({each.name for each in Path(f"/proc/{process.pid}/fd").iterdir()} - connections)


async def cycle_through(client, grants):
    engine, front = client.engine, psutil.Process(client.engine.server.process.pid)
    texts, counts, memory = set(), [], []
    for cycle, grant in enumerate(grants, start=1):
        await engine.grant(grant)
        await engine.offer(client.sizes.minimum)
        texts.add((await client.ask(7, 3, 40)).choices[0].text)
        if cycle in (20, len(grants)):
            await engine.grant(OVERHEAD)
            processes = [front, *sorted(front.children(recursive=True), key=psutil.Process.name)]
            counts.append([(process.name(), open_files(process)) for process in processes])
            memory.append([anonymous_memory(process) for process in processes])
    assert (len(texts), len(counts[0]), counts[1]) == (1, 3, counts[0])
    # One chunk, one huge page of the host pool, or 12Ki a cycle would show.
    assert all(late - early < 2 * MiB for early, late in zip(*memory, strict=True)), memory
