"""What the gateway adds to a stream's first token: through it, beside straight to the same engine.

The two take turns, one request at a time, on connections that are kept alive. After a pause the processes
have gone idle, and the arbiter has to hear of the request too.
"""

import asyncio
import statistics

from benchmarks.tiny import tiny
from hotseat_operator.bench.client import connected

# The seconds before each request, and the number of pairs.
RUNS = {"back to back": (0.0, 1000), "after a pause": (0.05, 200)}
WARM_UP = 20


async def first_tokens(urls, pause, pairs):
    """Milliseconds, for each URL."""
    async with (
        connected(urls[0], api_key=None, timeout=60) as one,
        connected(urls[1], api_key=None, timeout=60) as other,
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
    with tiny(length=256, batch=8) as up:
        for name, (pause, pairs) in RUNS.items():
            straight, through = asyncio.run(first_tokens([up.engine_url, up.gateway.url], pause, pairs))
            added = [late - early for early, late in zip(straight, through, strict=True)]
            figures = [
                *map(statistics.median, (straight, through, added)),
                statistics.quantiles(added, n=10)[8],
            ]
            print(f"| {pairs:,} pairs, {name} |", *(f"{each:.2f} |" for each in figures))
    print("The target is under 3 ms added, at the median.")


if __name__ == "__main__":
    main()
