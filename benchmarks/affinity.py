"""Multi-turn chats over three replicas: the share of their prompts' tokens that came from the prefix cache.

The chats share no text, and all run at once. Beside the gateway, the clients also go straight to the
replicas: each to the least busy, which is the gateway's choice without affinity, and each to one of its own,
which is the most that any routing can reach.
"""

import argparse
import asyncio
import json
import random
import tempfile
from collections import Counter
from pathlib import Path

import aiohttp

from benchmarks.servers import hotseat_with
from tests.models import write_tiny_model

REPLICAS, LENGTH = 3, 8192
WORDS = "the of and to in is that it for on with as was at by from this have not are but they one all".split()  # noqa: SIM905
QUESTION_WORDS, ANSWER_TOKENS, MOST_THINKING_SECONDS = 24, 16, 0.5


async def run_chats(seed, chats, turns, choose):
    """Returns the cached share. `choose` is given a chat's number and the open requests by URL."""
    open_requests, tokens = Counter(), Counter()

    async def chat(client, number):
        chance, messages = random.Random(f"{seed} {number}"), []
        for _ in range(turns):
            await asyncio.sleep(chance.uniform(0, MOST_THINKING_SECONDS))
            messages.append({"role": "user", "content": " ".join(chance.choices(WORDS, k=QUESTION_WORDS))})
            body = {"model": "m", "messages": messages, "max_tokens": ANSWER_TOKENS, "temperature": 0}
            url = choose(number, open_requests)
            open_requests[url] += 1
            async with client.post(f"{url}/v1/chat/completions", json=body) as response:
                answer = await response.json()
            open_requests[url] -= 1
            messages.append({"role": "assistant", "content": answer["choices"][0]["message"]["content"]})
            tokens["all"] += answer["usage"]["prompt_tokens"]
            tokens["cached"] += answer["usage"]["prompt_tokens_details"]["cached_tokens"]

    async with aiohttp.ClientSession(raise_for_status=True, timeout=aiohttp.ClientTimeout()) as client:
        await asyncio.gather(*(chat(client, number) for number in range(chats)))
    return tokens["cached"] / tokens["all"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chats", type=int, default=24)
    parser.add_argument("--turns", type=int, default=16)
    parser.add_argument("--model", help="default: a tiny random one")
    parser.add_argument("--device-size", default="256Mi")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model = given.model or write_tiny_model(folder / "m", legible=True, max_position_embeddings=LENGTH)
        spec = {"model": str(model), "replicas": REPLICAS, "maxModelLen": LENGTH}
        with hotseat_with(folder, {"m": spec}, *[f"cpu:{given.device_size}"] * REPLICAS) as up:

            def awake():
                replicas = json.loads(up.http("/status")[1])["models"][0]["replicas"]
                return [each["url"] for each in replicas if each["state"] == "Awake"]

            up.wait_until(lambda: len(awake()) == REPLICAS)
            urls = awake()
            routings = {
                "The gateway": lambda chat, load: up.url,
                "The least busy replica": lambda chat, load: min(urls, key=load.__getitem__),
                "A fixed replica for each chat": lambda chat, load: urls[chat % REPLICAS],
            }
            print(f"| {given.chats} chats of {given.turns} turns | Cached |\n| --- | --- |")
            for name, choose in routings.items():
                share = asyncio.run(run_chats(name, given.chats, given.turns, choose))
                print(f"| {name} | {share:.1%} |", flush=True)
    print("The target is 85% through the gateway.")


if __name__ == "__main__":
    main()
