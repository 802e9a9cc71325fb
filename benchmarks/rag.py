"""An embedder, a reranker and a chat model, on a device that holds the chat model and little else.

`swaps` times an embedding, a reranking and a chat's first token in a row. It does the same on a device that
holds all three, and the difference is what swapping adds. `bulk` has chats come during a bulk embedding job.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import os
import random
import tempfile
import time
from pathlib import Path
from statistics import median

import aiohttp

from benchmarks import servers
from benchmarks.turns import STORY, Tally
from hotseat_operator.bench.client import connected
from hotseat_operator.bench.prompts import random_prompts
from hotseat_operator.policy.terms import Terms
from tests.processes import Server

SPECS = {
    "embedder": {"model": "sentence-transformers/all-MiniLM-L6-v2"},
    "reranker": {"model": "cross-encoder/ms-marco-MiniLM-L6-v2"},
    "chat": {"maxModelLen": 2048},
}
# The chat model needs 304Mi, and each of the others 88Mi.
TIGHT, ROOMY = "cpu:320Mi", "cpu:1Gi"


@contextlib.contextmanager
def serving(device):
    with tempfile.TemporaryDirectory() as folder, servers.hotseat_with(Path(folder), SPECS, device) as up:
        yield up


def copied(up):
    """The bytes of weights that all three have copied to the device."""
    urls = [model["replicas"][0]["url"] for model in json.loads(up.http("/status")[1])["models"]]
    engines = (Server(up.process, url, up.log) for url in urls)
    return sum(engine.metric("hotseat_copied_bytes_total", kind="weights") for engine in engines)


async def question(up, number):
    """The seconds that each of the three takes. Each is asked once the one before has answered."""
    async with connected(up.url, api_key=None, timeout=600) as client:
        models = await client.named(list(SPECS))
        prompt = f"{number}. What is a GPU?"
        return [(await client.stream(each, prompt, max_tokens=2, chat=True)).arrivals[0] for each in models]


async def swaps(given):
    with serving(TIGHT) as tight, serving(ROOMY) as roomy:
        os.sync()
        for number in range(3):
            await question(tight, -number), await question(roomy, -number)
        before = copied(tight), copied(roomy)
        # The servers alternate, so that a drift in the machine's speed meets both alike.
        rounds = [(await question(tight, n), await question(roomy, n)) for n in range(1, given.rounds + 1)]
        moved = (copied(tight) - before[0]) / given.rounds
        assert moved > 0 == copied(roomy) - before[1], "only the small device may swap, and it must"
    for index, name in enumerate(SPECS):
        with_swaps, without = (median(each[side][index] for each in rounds) for side in (0, 1))
        print(f"  {name}: {with_swaps * 1e3:.1f} ms, and {without * 1e3:.1f} ms with no swap")
    added = sorted(sum(with_swaps) - sum(without) for with_swaps, without in rounds)
    print(f"  swapping adds {median(added) * 1e3:.0f} ms at the median, and at most {added[-1] * 1e3:.0f} ms")
    print(f"  each of {given.rounds} rounds copied {moved / 2**20:.0f} MiB of weights")


async def bulk(given):
    chance, chat = random.Random(0), Tally()
    texts = [next(random_prompts(chance.randint(4, 24), chance)).content for _ in range(given.texts)]

    async def embed(url):
        body = {"model": "embedder", "input": texts, "encoding_format": "base64"}
        timeout = aiohttp.ClientTimeout(total=3600)
        async with aiohttp.request("POST", f"{url}/v1/embeddings", json=body, timeout=timeout) as answer:
            answer.raise_for_status()
            return await answer.read(), time.perf_counter()

    with serving(TIGHT) as up:
        async with connected(up.url, api_key=None, timeout=600) as client:
            began, job = time.perf_counter(), asyncio.create_task(embed(up.url))
            for number in itertools.takewhile(lambda _: not job.done(), itertools.count()):
                await asyncio.sleep(chance.uniform(1, 4))
                await chat.ask(client, "chat", f"{number}. {STORY}", 32)
        answer, ended = job.result()
    assert len(json.loads(answer)["data"]) == len(texts)
    print(f"  {len(texts):,} texts in one request took {ended - began:.0f} s")
    print(
        f"  {number + 1} chats, with a maxWait of {Terms().max_wait:g} s; longest waits: {chat.longest_waits}"
    )


def main():
    scenarios = {"swaps": swaps, "bulk": bulk}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenario", nargs="?", choices=scenarios, help="default: both")
    parser.add_argument("--rounds", type=int, default=40, help="of swaps")
    parser.add_argument("--texts", type=int, default=100_000, help="in the bulk job")
    given = parser.parse_args()
    for name in [given.scenario] if given.scenario else scenarios:
        print(name, flush=True)
        asyncio.run(scenarios[name](given))


if __name__ == "__main__":
    main()
