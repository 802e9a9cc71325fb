"""The figures of a run, and the search for the fewest GPUs that meet a target."""

import math
from collections import Counter
from collections.abc import Callable

import msgspec

from hotseat_operator.simulator.replay import Run, Scenario


class Waits(msgspec.Struct, frozen=True):
    p50: float
    p99: float
    max: float


class Outcome(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    policy: str
    gpus: int
    requests: int
    within_max_wait: float
    wait_seconds: Waits
    swaps: int
    pauses: int
    restarts: int
    moves: int
    # How many requests waited past their model's timeout. The simulator serves them, but a real engine would
    # answer 503.
    timed_out: int
    # How many requests were too long for their model, or for a model with no replica. They count as misses.
    refused: int
    # How many requests of each model missed maxWait, the model with the most first.
    missed: dict[str, int]
    # How many lines of batches were served, which no figure above counts, and when the last of them ended.
    lines: int = 0
    lines_done_seconds: float = 0.0


def outcome(scenario: Scenario, run: Run) -> Outcome:
    waits = sorted(job.wait for job in run.jobs)
    late = [job for job in run.jobs if job.wait > scenario.models[job.model].terms.max_wait]
    requests = len(scenario.requests) - len(run.lines)

    def percentile(share: float) -> float:
        return round(waits[math.ceil(share * len(waits)) - 1], 3) if waits else 0.0

    return Outcome(
        policy=run.policy.value,
        gpus=run.gpus,
        requests=requests,
        within_max_wait=(len(waits) - len(late)) / requests if requests else 1.0,
        wait_seconds=Waits(percentile(0.5), percentile(0.99), percentile(1.0)),
        swaps=run.swaps,
        pauses=run.pauses,
        restarts=run.restarts,
        moves=run.moves,
        timed_out=sum(job.wait > scenario.models[job.model].terms.timeout for job in late),
        refused=run.refused.total(),
        missed=dict((Counter(job.model for job in late) + run.refused).most_common()),
        lines=len(run.lines),
        lines_done_seconds=round(max((line.served for line in run.lines), default=0.0), 3),
    )


def fewest_gpus(meets: Callable[[int], bool], guess: int, most: int) -> int | None:
    """Doubles and then bisects, assuming that more GPUs never do worse. None if even `most` are too few."""
    too_few, enough = 0, min(guess, most)
    while not meets(enough):
        if enough == most:
            return None
        too_few, enough = enough, min(2 * enough, most)
    while enough - too_few > 1:
        middle = (too_few + enough + 1) // 2
        too_few, enough = (too_few, middle) if meets(middle) else (middle, enough)
    return enough
