"""The figures that sum up a set of times."""

import math

import msgspec


class Spread(msgspec.Struct, frozen=True):
    p50: float
    p99: float
    min: float
    max: float


def spread(seconds: list[float]) -> Spread | None:
    if not seconds:
        return None
    ranked = sorted(seconds)
    return Spread(percentile(ranked, 50), percentile(ranked, 99), ranked[0], ranked[-1])


def percentile(ranked: list[float], percent: int) -> float:
    """Takes the nearest rank, so the result is a measured time. Of under 100 times, p99 is the longest."""
    return ranked[math.ceil(percent * len(ranked) / 100) - 1]
