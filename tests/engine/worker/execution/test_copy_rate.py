"""The copy rate, from given sizes and times."""

import pytest

from hotseat_engine.worker.execution.copy_rate import CopyRate

GiB = 2**30


def test_the_rate_is_zero_until_a_copy_and_tiny_copies_never_move_it():
    rate = CopyRate(16 * GiB)
    assert rate.value == 0
    rate.note(16 * GiB, 1.0)
    for _ in range(10_000):
        rate.note(2**21, 0.01)
    assert rate.value == 16 * GiB


def test_wakes_outweigh_a_slow_load_but_one_small_stalled_wake_does_not():
    rate = CopyRate(16 * GiB)
    rate.note(16 * GiB, 8.0)
    for _ in range(10):
        rate.note(8 * GiB, 0.25)
    assert rate.value == pytest.approx(32 * GiB, rel=0.02)
    rate.note(GiB // 8, 0.04)
    assert rate.value == pytest.approx(32 * GiB, rel=0.1)


def test_a_tiny_model_has_a_rate_too():
    rate = CopyRate(1000)
    rate.note(1000, 0.5)
    assert rate.value == 2000
