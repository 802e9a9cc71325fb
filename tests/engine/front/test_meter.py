"""Where a request's time goes."""

import itertools
import random
from math import inf

from hotseat_engine.front.meter import Sleeps, phases_of


def test_time_asleep_is_a_wait_before_the_first_step_and_a_pause_after_it():
    assert phases_of(1, 4, 8, 20, [(-inf, 3), (5, 6), (10, 15)]) == [
        ("gpu_wait", 1, 3),
        ("queue", 3, 4),
        ("prefill", 4, 5),
        ("paused", 5, 6),
        ("prefill", 6, 8),
        ("decode", 8, 10),
        ("paused", 10, 15),
        ("decode", 15, 20),
    ]


def test_a_request_that_never_ran_has_only_waited():
    assert phases_of(1, inf, inf, 9, [(2, inf)]) == [("queue", 1, 2), ("gpu_wait", 2, 9)]


def test_a_step_that_begins_before_the_front_hears_of_the_wake_is_no_pause():
    assert [phase.name for phase in phases_of(1, 2, 3, 4, [(0, 2.1)])] == ["gpu_wait", "prefill", "decode"]


def test_the_phases_cover_a_request_once_whenever_its_replica_swaps():
    rng = random.Random(0)
    for _ in range(300):
        sleeps = Sleeps()
        for number, now in enumerate(sorted(rng.sample(range(40), rng.randrange(8)))):
            sleeps.swapped(now, awake=number % 2 == 0)
        arrived, began, first, end = sorted(rng.sample(range(40), 4))
        phases = phases_of(arrived, began, rng.choice([first, inf]), end, sleeps.since(arrived))
        assert (phases[0].start, phases[-1].stop) == (arrived, end)
        assert all(one.stop == other.start for one, other in itertools.pairwise(phases))
