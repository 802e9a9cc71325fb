"""What the gateway adds to a stream's first token: through it, beside straight to the same engine.

The two take turns, one request at a time, on connections that are kept alive. After a pause the processes
have gone idle, and the arbiter has to hear of the request too. The gateway checks a key that has every limit,
and writes each request's usage to its store.
"""

import asyncio
import json
import statistics

from benchmarks.tiny import tiny
from hotseat_operator.bench.client import connected

# The seconds before each request, and the number of pairs.
RUNS = {"back to back": (0.0, 1000), "after a pause": (0.05, 200)}
WARM_UP = 20
KEY = "sesame"
KEYS = [f"{KEY} name=bench namespaces=default rpm=100000 tpm=10000000 concurrency=8"]
KEYS += [f"other-{number} name=team-{number} rpm=60" for number in range(100)]


async def first_tokens(up, pause, pairs):
    """Milliseconds, straight and through the gateway."""
    engine_key = up.processes["front"].environ()["VLLM_API_KEY"]
    async with (
        connected(up.engine_url, api_key=engine_key, timeout=60) as one,
        connected(up.gateway.url, api_key=KEY, timeout=60) as other,
    ):
        times = {one: [], other: []}
        for pair in range(WARM_UP + pairs):
            for client in (one, other) if pair % 2 else (other, one):
                await asyncio.sleep(pause)
                answer = await client.stream("m", f"Question {pair}", max_tokens=4, chat=True)
                times[client].append(1000 * answer.arrivals[0])
        return [each[WARM_UP:] for each in times.values()]


def main():
    print("| First token, ms | Straight | Through the gateway | Added, median | Added, p90 |")
    print("| --- | --- | --- | --- | --- |")
    with tiny(length=256, batch=8, keys=KEYS) as up:
        for name, (pause, pairs) in RUNS.items():
            straight, through = asyncio.run(first_tokens(up, pause, pairs))
            added = [late - early for early, late in zip(straight, through, strict=True)]
            figures = [
                *map(statistics.median, (straight, through, added)),
                statistics.quantiles(added, n=10)[8],
            ]
            print(f"| {pairs:,} pairs, {name} |", *(f"{each:.2f} |" for each in figures))
        (usage,) = json.loads(up.gateway.http("/usage", Authorization=f"Bearer {KEY}")[1])["data"]
    assert usage["requests"] == sum(WARM_UP + pairs for _, pairs in RUNS.values()), usage
    print("The target is under 3 ms added, at the median.")


if __name__ == "__main__":
    main()
