"""The switch between two models, as `hotseat bench swap` times it: Hotseat, and the peers that are named."""

import argparse
import asyncio
import functools
import statistics
from pathlib import Path

from benchmarks import servers
from hotseat_operator.bench.client import connected
from hotseat_operator.bench.spread import spread
from hotseat_operator.bench.swap import Asking, time_switches

# The servers take turns of this many switches, so that a drift in the machine's speed meets them all.
ROUNDS = 6
# Each turn has its own question, and each request its own number, so that no prompt is ever sent twice.
QUESTIONS = [f"What is a {thing}?" for thing in ("GPU", "kernel", "cache", "token", "thread", "queue")]
# How many times as long as Hotseat's a peer's switch should take.
TARGETS = {"llama.cpp": 5, "Ollama": 8}


async def measure(subject, asking):
    """After each round it asks the server what it holds, so that no round passes for a switch unseen."""
    loaded = []
    async with connected(subject.server.url, api_key=None, timeout=60) as client:
        result = await time_switches(
            client, servers.NAMES, ROUNDS, asking, lambda: loaded.append(subject.loaded())
        )
    assert not result.failures, result.errors
    assert loaded == [["a"], ["b"]] * (1 + ROUNDS // 2), loaded
    return result


def starters(given):
    yield "Hotseat", servers.hotseat
    if given.llama_server:
        llama_cpp = functools.partial(servers.llama_cpp, program=given.llama_server, ggufs=given.gguf)
        yield "llama.cpp", llama_cpp
        # Without the warm-up, and the search for settings that fit, which it makes at each load.
        yield "llama.cpp, tuned", functools.partial(llama_cpp, more_flags=["--no-warmup", "--fit", "off"])
    if given.ollama:
        yield (
            "Ollama",
            functools.partial(servers.ollama, program=given.ollama, ggufs=given.gguf, chat=given.chat),
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-server", type=Path, help="llama.cpp's server")
    parser.add_argument("--ollama", type=Path, help="Ollama's program")
    parser.add_argument("--gguf", type=Path, nargs=2, help="the model in bf16, twice, under two model names")
    parser.add_argument(
        "--turns",
        type=int,
        default=5,
        choices=range(1, 1 + len(QUESTIONS)),
        help=f"of {ROUNDS} switches each",
    )
    parser.add_argument("--completions", dest="chat", action="store_false", help="use no chat template")
    given = parser.parse_args()
    if (given.llama_server or given.ollama) and not given.gguf:
        parser.error("the peers need --gguf")

    with servers.side_by_side(starters(given)) as subjects:
        results = {name: [] for name in subjects}
        for question in QUESTIONS[: given.turns]:
            asking = Asking(question, max_tokens=2, chat=given.chat)
            for name, subject in subjects.items():
                results[name].append(asyncio.run(measure(subject, asking)))

    print(f"{given.turns * ROUNDS} switches each, on {servers.THREADS} threads")
    switches = {
        name: spread([at for turn in turns for at in turn.samples]) for name, turns in results.items()
    }
    for name, switch in switches.items():
        warm = statistics.median(turn.warm_seconds.p50 for turn in results[name])
        target = f" (the target is {TARGETS[name]})" if name in TARGETS else ""
        print(
            f"{name:<16} p50 {switch.p50 * 1e3:6.1f} ms, p99 {switch.p99 * 1e3:6.1f} ms, "
            f"{switch.p50 / switches['Hotseat'].p50:4.1f} times Hotseat's{target}; "
            f"with no switch {warm * 1e3:5.1f} ms; {results[name][0].prompt_tokens} prompt tokens"
        )


if __name__ == "__main__":
    main()
