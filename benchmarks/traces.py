"""Seeded traces of several shapes, so that the policy is not judged by one.

`python -m benchmarks.traces example > examples/trace.csv` writes the example again.
"""

import csv
import math
import random
import sys
from collections.abc import Callable
from dataclasses import dataclass

from hotseat_operator.simulator.trace import COLUMNS, Request


@dataclass(frozen=True)
class Shape:
    models: int
    seconds: int
    # Requests a second at the most, and the share of that at each time.
    peak: float
    tide: Callable[[float], float] = lambda time: 1.0
    # The n-th most popular model gets a share that falls as n to this power.
    skew: float = 1.1
    # Popularity is dealt afresh this often.
    season: float = math.inf
    median_output: int = 150


SHAPES = {
    "example": Shape(14, 600, 1.6, tide=lambda time: 0.3 + 0.7 * math.sin(time * math.pi / 600) ** 4),
    "bursty": Shape(60, 7200, 8.0, tide=lambda time: 1.0 if time % 600 < 60 else 0.05),
    "uniform": Shape(40, 7200, 1.2, skew=0.0),
    "shifting": Shape(60, 7200, 2.0, skew=1.3, season=1200),
    "long-outputs": Shape(30, 7200, 0.6, median_output=1000),
}


def generate(shape: Shape) -> list[Request]:
    dice = random.Random(0)
    names = [f"model-{index:02}" for index in range(shape.models)]
    weights = [rank**-shape.skew for rank in range(1, shape.models + 1)]
    requests, time, deal_at = [], 0.0, 0.0
    while (time := time + dice.expovariate(shape.peak)) < shape.seconds:
        if time >= deal_at:
            dice.shuffle(names)
            deal_at += shape.season
        if dice.random() < shape.tide(time):
            prompt = min(math.ceil(dice.lognormvariate(math.log(800), 0.8)), 8000)
            output = min(math.ceil(dice.lognormvariate(math.log(shape.median_output), 0.7)), 4000)
            requests.append(Request(round(time, 2), dice.choices(names, weights)[0], prompt, output))
    return requests


def main():
    if len(sys.argv) != 2 or sys.argv[1] not in SHAPES:
        sys.exit(f"usage: python -m benchmarks.traces {{{','.join(SHAPES)}}}")
    rows = ((each.time, each.model, each.prompt, each.output) for each in generate(SHAPES[sys.argv[1]]))
    csv.writer(sys.stdout, lineterminator="\n").writerows([COLUMNS, *rows])


if __name__ == "__main__":
    main()
