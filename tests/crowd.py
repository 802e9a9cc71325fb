"""Many streams at once, from one thread. The official client would take more time than the server."""

import asyncio
import json
import time
from dataclasses import dataclass

import aiohttp
import msgspec

from hotseat_shared.http.sockets import allow_many_connections
from tests.processes import wait_for


@dataclass(frozen=True)
class Streamed:
    text: str
    # By the monotonic clock: when its first and its last bytes came.
    began: float
    ended: float


async def crowd(url, prompts, tokens):
    """A greedy completion of each prompt by model `m`, each on a connection of its own."""

    async def stream(prompt):
        body = {"model": "m", "prompt": prompt, "max_tokens": tokens, "temperature": 0, "stream": True}
        async with client.post("/v1/completions", json=body | {"ignore_eos": True}) as answer:
            began, content = time.monotonic(), await answer.read()
        assert content.endswith(b"data: [DONE]\n\n"), content[-300:]
        return content, began, time.monotonic()

    allow_many_connections()
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as client:
        answers = await asyncio.gather(*map(stream, prompts))
    return [Streamed(_text(content), began, ended) for content, began, ended in answers]


async def held_crowd(up, prompts, tokens):
    """The same through `hotseat up`, whose workers are held still until all requests have reached them."""

    def all_have_come():
        (model,) = json.loads(up.http("/status")[1])["models"]
        return sum(replica["requests"] for replica in model["replicas"]) == len(prompts)

    workers = up.workers
    for worker in workers:
        worker.suspend()
    answers = asyncio.create_task(crowd(up.url, prompts, tokens))
    await asyncio.to_thread(wait_for, lambda: answers.done() or all_have_come())
    assert not answers.done(), answers.exception()
    for worker in workers:
        worker.resume()
    return await answers


def _text(content):
    events = [line.removeprefix(b"data: ") for line in content.splitlines() if line.startswith(b"data: {")]
    return "".join(msgspec.json.decode(event)["choices"][0]["text"] for event in events)
