"""Tokens a second over HTTP, for prompts and for streams: Hotseat, and the peers that are named.

A round sends its requests at once, and lasts until the last one ends. So a stream's time includes its prompt.
"""

import argparse
import asyncio
import functools
import random
import statistics
import time
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks import servers
from hotseat_operator.bench.client import connected
from hotseat_operator.bench.prompts import random_prompts
from tests.models import SMOL_135M
from tests.quantized import SCHEMES, compress

ANSWER_TOKENS, PROMPT_TOKENS = 64, 1000
# What the chat template and the user's message add to the words of a long prompt.
FRAME_TOKENS = 17


@dataclass(frozen=True)
class Load:
    # Hotseat's rate should be at least this many times the faster peer's.
    target: float
    streams: int = 1
    # How many rounds a server takes in each of its turns.
    rounds: int = 1
    int4: bool = False
    # Whether the tokens that count are those of a long prompt, and not those of the answer.
    prefill: bool = False


LOADS = {
    "prompt": Load(1.0, prefill=True),
    "1-stream": Load(1.0, rounds=3),
    "16-streams": Load(1.5, streams=16),
    "int4": Load(0.8, rounds=3, int4=True),
}


async def ask(client, load, number):
    """Returns the tokens that count, as the server reports them. No two numbers give the same prompt."""
    model = servers.NAMES[0]
    if not load.prefill:
        prompt = f"{number}. Write a long story about a lighthouse keeper."
        return (await client.stream(model, prompt, max_tokens=ANSWER_TOKENS, chat=True)).output_tokens
    # The words replace the template's system message, so that no cache has seen even the prompt's opening.
    words = next(random_prompts(PROMPT_TOKENS - FRAME_TOKENS, random.Random(number))).content
    messages = [{"role": "system", "content": words}, {"role": "user", "content": "Go on."}]
    return (await client.stream(model, messages, max_tokens=1, chat=True)).prompt_tokens


async def warm_up(subject):
    """A peer loads its model at its first request."""
    async with connected(subject.server.url, api_key=None, timeout=120) as client:
        await client.stream(servers.NAMES[0], "Count to twenty.", max_tokens=8, chat=True)


async def measure(subject, load, number):
    """Returns a round's tokens and seconds. All servers get the same prompts in the round of one number."""
    async with connected(subject.server.url, api_key=None, timeout=120) as client:
        began, first = time.perf_counter(), number * load.streams
        tokens = await asyncio.gather(*(ask(client, load, first + stream) for stream in range(load.streams)))
        return sum(tokens), time.perf_counter() - began


def hotseat(folder, *, int4):
    """Its int4 has a scale for each 32 weights, as Q4_0 does."""
    model = SMOL_135M
    if int4:
        plain = snapshot_download(model, allow_patterns=["*.json", "*.safetensors", "*.txt"])
        model = str(compress(plain, folder / "int4", SCHEMES["int4"]))
    return servers.hotseat(folder, servers.NAMES[:1], "cpu:1Gi", model=model)


def starters(given, load):
    """A peer gets as many slots as there are streams, since what spare slots keep would slow it."""
    yield "Hotseat", functools.partial(hotseat, int4=load.int4)
    gguf = given.q4_0 if load.int4 else given.gguf
    peer = {"ggufs": [gguf], "slots": load.streams, "threads": given.peer_threads}
    if given.llama_server:
        yield "llama.cpp", functools.partial(servers.llama_cpp_alone, program=given.llama_server, **peer)
    if given.ollama:
        yield "Ollama", functools.partial(servers.ollama, program=given.ollama, chat=True, **peer)


def compare(given, load):
    """Returns each server's rounds. They take turns, so that a drift in the machine's speed meets all."""
    with servers.side_by_side(starters(given, load)) as subjects:
        for subject in subjects.values():
            asyncio.run(warm_up(subject))
        rounds = {name: [] for name in subjects}
        for name, done in list(rounds.items()) * given.turns:
            for _ in range(load.rounds):
                done.append(asyncio.run(measure(subjects[name], load, len(done))))
    return rounds


def report(title, load, rounds):
    medians = {}
    for name, done in rounds.items():
        rates = [tokens / seconds for tokens, seconds in done]
        medians[name] = statistics.median(rates)
        length = statistics.mean(tokens for tokens, _ in done) / load.streams
        print(
            f"{title:<10} {name:<10} {medians[name]:6.1f} ({min(rates):.0f} to {max(rates):.0f}); "
            f"{length:.1f} tokens a request"
        )
    own = medians.pop("Hotseat")
    if medians:
        times = own / max(medians.values())
        print(f"{title:<10} {times:.2f} times the faster peer; the target is {load.target}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-server", type=Path, help="llama.cpp's server")
    parser.add_argument("--ollama", type=Path, help="Ollama's program")
    parser.add_argument("--gguf", type=Path, help="the model in bf16")
    parser.add_argument("--q4-0", type=Path, help="the model in Q4_0")
    parser.add_argument("--peer-threads", type=int, default=servers.THREADS)
    parser.add_argument("--turns", type=int, default=3, help="for each server")
    parser.add_argument("--only", choices=LOADS, action="append", help="default: all")
    given = parser.parse_args()
    loads = {title: LOADS[title] for title in given.only or LOADS}
    for title, load in loads.items():
        if (given.llama_server or given.ollama) and not (given.q4_0 if load.int4 else given.gguf):
            parser.error(f"for {title}, the peers need {'--q4-0' if load.int4 else '--gguf'}")

    print(f"tokens a second on {servers.THREADS} threads, as the median (lowest to highest) of the rounds")
    for title, load in loads.items():
        report(title, load, compare(given, load))


if __name__ == "__main__":
    main()
