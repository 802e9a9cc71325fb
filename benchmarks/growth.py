"""How time and memory grow with ten times the prompt, the queue or the open streams; and a token's cost.

Every request is a stream through the gateway. Memory is how far a process's resident peak has risen since it
was warmed up. A crowd has all arrived before the worker begins, and each answer must be what its prompt gets
in a small batch.
"""

import argparse
import asyncio
import random
import time
from pathlib import Path

from benchmarks.tiny import tiny
from tests.crowd import crowd, held_crowd

PROMPTS = [f"Question {number}" for number in range(8)]
# Steps are slowed by about a GPU's step, so that each token is written by itself.
STEP_SECONDS = 0.01


def cpu_seconds(process):
    """Linux's clock for a process's CPU time counts nanoseconds, where /proc counts hundredths."""
    # This is the id that `clock_getcpuclockid` gives, which Python lacks.
    return time.clock_gettime(~process.pid << 3 | 2)


def peak_bytes(process):
    return int(Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


def measured(up, work):
    """The answers, the seconds that passed, and each process's CPU seconds."""
    before, began = list(map(cpu_seconds, up.processes.values())), time.monotonic()
    answers = asyncio.run(work)
    used = [cpu_seconds(each) - start for each, start in zip(up.processes.values(), before, strict=True)]
    return answers, max(each.ended for each in answers) - began, used


def warm_up(up, tokens):
    """Returns what each of `PROMPTS` gets, and each process's resident bytes."""
    expected = [each.text for each in asyncio.run(crowd(up.gateway.url, PROMPTS, tokens))]
    assert {len(text) for text in expected} == {tokens}
    for process in up.processes.values():
        # This sets the peak to what is resident now.
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")
    return expected, list(map(peak_bytes, up.processes.values()))


def show(up, name, seconds, used, resident):
    risen = [peak_bytes(each) - start for each, start in zip(up.processes.values(), resident, strict=True)]
    cells = [f"{1000 * cpu:,.0f} ms, {size / 2**20:.1f}Mi |" for cpu, size in zip(used, risen, strict=True)]
    print(f"| {name} | {seconds:.2f} s |", *cells, flush=True)


async def in_turn(up, prompts):
    return [each for text in prompts for each in await crowd(up.gateway.url, [text], 4)]


def prompt():
    with tiny(length=16384, batch=8) as up:
        _, resident = warm_up(up, 4)
        for length in (1600, 16000):
            texts = ["".join(random.Random(length + seed).choices("abcdef ", k=length)) for seed in range(3)]
            _, seconds, used = measured(up, in_turn(up, texts))
            show(up, f"3 prompts of {length:,} tokens, in turn", seconds, used, resident)


def crowds(name, sizes, *, batch, tokens, together):
    with tiny(length=256, batch=batch) as up:
        expected, resident = warm_up(up, tokens)
        for size in sizes:
            answers, seconds, used = measured(up, held_crowd(up.gateway, (PROMPTS * size)[:size], tokens))
            assert [each.text for each in answers] == (expected * size)[:size], "an answer is wrong"
            if together:
                last_began, first_ended = (
                    max(each.began for each in answers),
                    min(each.ended for each in answers),
                )
                assert last_began < first_ended, "the streams were not all under way at once"
            show(up, name.format(size), seconds, used, resident)


def queue():
    crowds("A queue of {:,}, in batches of 8", (200, 2000), batch=8, tokens=4, together=False)


def streams():
    crowds("{:,} open streams of 100 tokens", (100, 1000), batch=1000, tokens=100, together=True)


def token():
    print("\n| Streams | Tokens a second | CPU for a token: gateway | Front |\n| --- | --- | --- | --- |")
    with tiny(length=512, batch=128) as up:
        warm_up(up, 4)
        for size, pause in ((1, STEP_SECONDS), (16, STEP_SECONDS), (128, STEP_SECONDS), (128, 0)):
            up.saboteur.plan({"sleep": pause})
            _, seconds, used = measured(up, crowd(up.gateway.url, (PROMPTS * size)[:size], tokens := 300))
            cells = [f"{1e6 * cpu / (size * tokens):.0f} µs |" for cpu in used[:2]]
            print(
                f"| {size}{'' if pause else ', unslowed'} | {size * tokens / seconds:,.0f} |",
                *cells,
                flush=True,
            )


def main():
    parts = {part.__name__: part for part in (prompt, queue, streams, token)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    chosen = parser.parse_args().only
    print("| | Time | Gateway: CPU, memory | Front | Worker |\n| --- | --- | --- | --- | --- |")
    for name in chosen:
        parts[name]()


if __name__ == "__main__":
    main()
