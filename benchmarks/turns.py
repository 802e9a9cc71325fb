"""Models that take turns on room for one, with default settings: the waits, and what a swap loses.

`busy` has two models that are never idle, `batch` a chat beside a batch of long prompts, and `conversation`
a chat whose every turn follows a swap. A wait is the time at the client to a first token, or between two.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from statistics import mean

from benchmarks import servers
from hotseat_operator.bench.client import connected
from hotseat_operator.bench.prompts import random_prompts
from tests.processes import Server

STORY = "Write a long story about a lighthouse keeper."


@dataclass
class Tally:
    """What the clients of some models have seen."""

    arrivals: list[float] = field(default_factory=list)
    first_tokens: list[float] = field(default_factory=list)
    gaps: list[float] = field(default_factory=list)
    # The tokens that have to go through a model, if none is cached and none is lost.
    needed: int = 0

    async def ask(self, client, model, prompt, tokens):
        began = time.perf_counter()
        answer = await client.stream(model, prompt, max_tokens=tokens, chat=True, ignore_eos=True)
        self.arrivals += [began + at for at in answer.arrivals]
        self.first_tokens.append(answer.arrivals[0])
        self.gaps += [later - earlier for earlier, later in itertools.pairwise(answer.arrivals)]
        self.needed += answer.prompt_tokens + answer.output_tokens - 1

    @property
    def longest_waits(self):
        return f"{max(self.first_tokens):.2f} s to a first token, {max(self.gaps):.2f} s between two"


def computed(up):
    """The tokens that all engines have computed, or have found in their prefix caches."""
    urls = [model["replicas"][0]["url"] for model in json.loads(up.http("/status")[1])["models"]]
    names = ("hotseat_computed_tokens_total", "vllm:prefix_cache_hits_total")
    return sum(Server(up.process, url, up.log).metric(name) for url in urls for name in names)


async def busy(up, given):
    numbers = itertools.count()

    async def load(client, models, tally):
        """Returns the tokens a second, up to the time when clients begin to leave."""
        start = time.perf_counter()
        end = start + given.seconds

        async def keep_asking(model):
            while time.perf_counter() < end:
                await tally.ask(client, model, f"{next(numbers)}. {STORY}", 128)

        await asyncio.gather(*map(keep_asking, models * 4))
        return sum(start < at <= end for at in tally.arrivals) / given.seconds

    async with connected(up.url, api_key=None, timeout=600) as client:
        # The loads alternate, so that a drift in the machine's speed meets both alike.
        alone, together, tally, twice = [await load(client, ["a"], Tally())], [], Tally(), 0
        for model in "bab":
            before = computed(up) - tally.needed
            together.append(await load(client, ["a", "b"], tally))
            twice += computed(up) - tally.needed - before
            alone.append(await load(client, [model], Tally()))
    for name, rates in (("alone", alone), ("together", together)):
        print(f"  {name}: {mean(rates):.1f} tokens/s ({min(rates):.1f} to {max(rates):.1f})")
    print(f"  together over alone: {mean(together) / mean(alone):.0%}")
    print(f"  longest waits: {tally.longest_waits}")
    print(f"  tokens computed twice: {twice:.0f} of {tally.needed}")


async def batch(up, given):
    chat, work, chance = Tally(), Tally(), random.Random(0)
    prompts = random_prompts(given.prompt_tokens, chance)

    async def keep_working():
        while True:
            await work.ask(client, "b", next(prompts).content, 32)

    async with connected(up.url, api_key=None, timeout=3600) as client:
        streams = [asyncio.create_task(keep_working()) for _ in range(8)]
        start, end = computed(up), time.perf_counter() + 3 * given.seconds
        for number in itertools.takewhile(lambda _: time.perf_counter() < end, itertools.count()):
            await asyncio.sleep(chance.uniform(1, 4))
            await chat.ask(client, "a", f"{number}. {STORY}", 32)
        for stream in streams:
            assert not stream.done(), stream.exception()
            stream.cancel()
        progress = computed(up) - start - chat.needed
    print(f"  {number + 1} chats; longest waits: {chat.longest_waits}")
    print(f"  the batch has computed {progress / (3 * given.seconds):.0f} tokens/s")


async def conversation(up, given):
    messages, shares = (
        [{"role": "system", "content": next(random_prompts(300, random.Random(0))).content}],
        [],
    )
    for turn in range(6):
        messages.append({"role": "user", "content": f"Name {turn + 2} of those words."})
        answer = up.api.chat.completions.create(model="a", messages=messages, max_tokens=24, temperature=0)
        messages.append({"role": "assistant", "content": answer.choices[0].message.content})
        shares.append(answer.usage.prompt_tokens_details.cached_tokens / answer.usage.prompt_tokens)
        up.api.chat.completions.create(model="b", messages=[{"role": "user", "content": STORY}], max_tokens=4)
        assert servers.awake(up) == ["b"]
    print(
        f"  cached, in 5 turns of up to {answer.usage.prompt_tokens} tokens: at least {min(shares[1:]):.0%}"
    )


# Each scenario, with the maxWait of the models `a` and `b`.
SCENARIOS = {
    "busy": (busy, "2s", "2s"),
    "batch": (batch, "5s", "30m"),
    "batch-as-urgent": (batch, "5s", "5s"),
    "conversation": (conversation, "5s", "5s"),
}


@contextlib.contextmanager
def on_one_busy_core():
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as loop:
        try:
            yield
        finally:
            loop.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", help=f"of {', '.join(SCENARIOS)} (default: all)")
    parser.add_argument("--seconds", type=float, default=15, help="for each load")
    parser.add_argument("--prompt-tokens", type=int, default=2000, help="in each of the batch's prompts")
    parser.add_argument(
        "--one-busy-core", action="store_true", help="run all on one core, beside a busy loop"
    )
    given = parser.parse_args()
    if unknown := set(given.scenarios) - set(SCENARIOS):
        parser.error(f"there is no scenario {', '.join(unknown)}")
    with on_one_busy_core() if given.one_busy_core else contextlib.nullcontext():
        for name in given.scenarios or SCENARIOS:
            scenario, *waits = SCENARIOS[name]
            specs = {model: {"sharing": {"maxWait": wait}} for model, wait in zip("ab", waits, strict=True)}
            with tempfile.TemporaryDirectory() as folder, servers.hotseat_with(Path(folder), specs) as up:
                print(f"{name}, with a maxWait of {waits[0]} and {waits[1]}", flush=True)
                asyncio.run(scenario(up, given))


if __name__ == "__main__":
    main()
