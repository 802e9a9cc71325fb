"""A batch alone, against the same requests sent all at once; or with `--large`, 50,000 lines and 200 MB.

A batch is timed from the start of its upload to the end of its results' download. The two ways take turns,
and each round has a `cache_salt` of its own, so that none finds another's prompts in the prefix cache.
"""

import argparse
import asyncio
import contextlib
import statistics
import tempfile
import threading
import time
from pathlib import Path

import aiohttp

from benchmarks import servers
from benchmarks.tiny import tiny
from tests.batching import ENDED, ended, jsonl, results, submit, when
from tests.processes import anonymous_memory

ENDPOINT = "/v1/completions"
LARGE_LINES, LARGE_BYTES = 50_000, 200_000_000


def bodies(model, count, tokens, salt):
    fixed = {"model": model, "max_tokens": tokens, "ignore_eos": True, "temperature": 0, "cache_salt": salt}
    return [fixed | {"prompt": f"{index}. Once upon a time"} for index in range(count)]


def all_at_once(server, requests):
    async def one(session, body):
        async with session.post(server.url + ENDPOINT, json=body) as answer:
            return (await answer.json())["usage"]["completion_tokens"]

    async def every():
        settings = {"connector": aiohttp.TCPConnector(limit=0), "timeout": aiohttp.ClientTimeout()}
        async with aiohttp.ClientSession(**settings, raise_for_status=True) as session:
            return sum(await asyncio.gather(*(one(session, body) for body in requests)))

    return asyncio.run(every())


def as_a_batch(server, requests):
    api = server.api
    batch = ended(api, submit(api, requests), seconds=3600, pause=0.25)
    output, errors = results(api, batch)
    assert not errors, errors[0]
    return sum(line["response"]["body"]["usage"]["completion_tokens"] for line in output)


def compare(server, model, given):
    ways = {"all at once": all_at_once, "as a batch": as_a_batch}
    rates = {name: [] for name in ways}
    for name, way in ways.items():
        way(server, bodies(model, 8, given.tokens, f"warm-up {name}"))
    for number in range(given.rounds):
        for name in reversed(ways) if number % 2 else ways:
            requests, began = (
                bodies(model, given.lines, given.tokens, f"{name} {number}"),
                time.perf_counter(),
            )
            rates[name].append(ways[name](server, requests) / (time.perf_counter() - began))
    print(f"{given.lines} requests of {given.tokens} tokens; tokens a second, as median (lowest to highest)")
    for name, own in rates.items():
        print(f"{name:<12} {statistics.median(own):7.1f} ({min(own):.1f} to {max(own):.1f})")
    direct, batched = map(statistics.median, rates.values())
    print(f"a batch has {batched / direct:.1%} of the throughput; the target is 95%")


def large(served, lines):
    """Each line is padded in a field that the model does not read."""
    requests = bodies("m", lines, 1, "large")
    padding = (LARGE_BYTES * lines // LARGE_LINES - len(jsonl(requests))) // lines - len(', "user": ""')
    content = jsonl([body | {"user": "x" * padding} for body in requests])
    server, process, api = served.gateway, served.processes["gateway"], served.gateway.api
    as_a_batch(server, requests[:8])
    floor, samples, phase, done = anonymous_memory(process), {}, "upload", threading.Event()

    def watch():
        while not done.wait(0.02):
            began = time.perf_counter()
            server.http("/health")
            samples.setdefault(phase, []).append((time.perf_counter() - began, anonymous_memory(process)))

    def note(batch):
        nonlocal phase
        phase = batch.status
        return phase in ENDED

    (watcher := threading.Thread(target=watch)).start()
    began = time.perf_counter()
    try:
        batch = when(api, submit(api, content), note, seconds=3600, pause=0.25)
    finally:
        done.set()
        watcher.join()
    seconds, (output, _) = time.perf_counter() - began, results(api, batch)
    print(f"{len(output)} of {lines} lines and {len(content) / 1e6:.0f} MB answered in {seconds:.0f} s")
    print(f"the gateway began with {floor / 2**20:.0f} MiB")
    for name, own in samples.items():
        waits, memory = zip(*own, strict=True)
        print(
            f"{name:<12} at most {max(memory) / 2**20:4.0f} MiB; /health took "
            f"{1000 * statistics.median(waits):.1f} ms at the median, and {1000 * max(waits):.0f} ms at most"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--large", action="store_true")
    parser.add_argument("--tiny", action="store_true", help="a tiny random model, so that overheads show")
    parser.add_argument("--lines", type=int, help="default: 384, or 2,000 with --tiny")
    parser.add_argument("--tokens", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=4)
    given = parser.parse_args()
    given.lines = given.lines or (LARGE_LINES if given.large else 2000 if given.tiny else 384)
    with contextlib.ExitStack() as stack:
        if given.large:
            large(stack.enter_context(tiny(length=128, batch=128)), given.lines)
        elif given.tiny:
            compare(stack.enter_context(tiny(length=1024, batch=128)).gateway, "m", given)
        else:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            subject = stack.enter_context(servers.hotseat(folder, servers.NAMES[:1], "cpu:1Gi"))
            compare(subject.server, servers.NAMES[0], given)


if __name__ == "__main__":
    main()
