"""Many streams at once, from one thread. The official client would take more time than the server."""

import asyncio
import time
from dataclasses import dataclass

import aiohttp
import msgspec

from hotseat_shared.host import allow_many_connections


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


def _text(content):
    events = [line.removeprefix(b"data: ") for line in content.splitlines() if line.startswith(b"data: {")]
    return "".join(msgspec.json.decode(event)["choices"][0]["text"] for event in events)
