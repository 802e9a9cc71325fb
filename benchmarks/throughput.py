"""Tokens a second over HTTP, for 1 and for 16 streams: Hotseat, and the peers that are named.

A round sends its streams at once, and lasts until the last one ends. So it includes their prompts.
"""

import argparse
import asyncio
import contextlib
import functools
import os
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks import servers
from hotseat_operator.bench.client import connected

# Streams, and a server's rounds in each of its turns.
LOADS = {1: 3, 16: 1}
SLOTS = max(LOADS)
TOKENS = 64


async def measure(subject, streams, number):
    """Servers get the same prompts, and never one twice. Tokens are counted as the server reports them."""
    prompts = [
        f"{number * SLOTS + stream}. Write a long story about a lighthouse keeper."
        for stream in range(streams)
    ]
    async with connected(subject.server.url, api_key=None, timeout=120) as client:
        began = time.perf_counter()
        answers = await asyncio.gather(
            *(client.stream(servers.NAMES[0], prompt, max_tokens=TOKENS, chat=True) for prompt in prompts)
        )
        return sum(answer.output_tokens for answer in answers), time.perf_counter() - began


def starters(given):
    yield "Hotseat", functools.partial(servers.hotseat, names=servers.NAMES[:1], device="cpu:1Gi")
    peer = {"ggufs": [given.gguf], "slots": SLOTS, "threads": given.peer_threads}
    if given.llama_server:
        yield "llama.cpp", functools.partial(servers.llama_cpp_alone, program=given.llama_server, **peer)
    if given.ollama:
        yield "Ollama", functools.partial(servers.ollama, program=given.ollama, chat=True, **peer)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-server", type=Path, help="llama.cpp's server")
    parser.add_argument("--ollama", type=Path, help="Ollama's program")
    parser.add_argument("--gguf", type=Path, help="the model in bf16")
    parser.add_argument("--peer-threads", type=int, default=servers.THREADS)
    parser.add_argument("--turns", type=int, default=4, help="for each server")
    given = parser.parse_args()
    if (given.llama_server or given.ollama) and not given.gguf:
        parser.error("the peers need --gguf")

    with contextlib.ExitStack() as stack:
        subjects = {
            name: stack.enter_context(start(Path(stack.enter_context(tempfile.TemporaryDirectory()))))
            for name, start in starters(given)
        }
        for subject in subjects.values():
            asyncio.run(measure(subject, 2, 0))
        os.sync()
        rounds = {(streams, name): [] for streams in LOADS for name in subjects}
        # They take turns, so that a drift in the machine's speed meets them all.
        for (streams, name), done in list(rounds.items()) * given.turns:
            for _ in range(LOADS[streams]):
                done.append(asyncio.run(measure(subjects[name], streams, 100 * streams + len(done))))

    print(
        f"at most {TOKENS} tokens an answer; tokens a second as the median (lowest to highest) of the rounds"
    )
    rates = {key: [tokens / seconds for tokens, seconds in done] for key, done in rounds.items()}
    for (streams, name), own in rates.items():
        rate, hotseat = statistics.median(own), statistics.median(rates[streams, "Hotseat"])
        length = statistics.mean(tokens for tokens, _ in rounds[streams, name]) / streams
        print(
            f"{streams:2} at once, {name:<10} {rate:6.1f} ({min(own):.0f} to {max(own):.0f}), "
            f"Hotseat has {hotseat / rate:.2f} times that; {length:.1f} tokens an answer"
        )


if __name__ == "__main__":
    main()
