"""Steps that are sized in time."""

import math

import pytest

from hotseat_engine.worker.pacing import Pacer


def settled(limit, *, decode, rate):
    """The seconds of each step, on a device that takes `decode` for any step and prefills at `rate`."""
    pacer, steps = Pacer(), []
    pacer.limit = limit
    pacer.note_step(0, decode)
    for _ in range(30):
        steps.append(decode + pacer.max_work / rate)
        pacer.note_step(pacer.max_work, steps[-1])
    return pacer, steps


def test_a_model_alone_on_its_gpu_has_no_limit():
    pacer = Pacer()
    pacer.note_step(512, 10)
    assert pacer.max_work == math.inf


@pytest.mark.parametrize(("decode", "rate"), [(0.04, 400), (0.007, 30_000)])
def test_steps_grow_to_the_limit_and_never_pass_it(decode, rate):
    _, steps = settled(0.5, decode=decode, rate=rate)
    assert max(steps) == pytest.approx(0.5, rel=0.01)


def test_a_limit_shorter_than_a_decode_still_leaves_half_of_each_step_to_prompts():
    assert settled(0.001, decode=0.05, rate=1000)[1][-1] == pytest.approx(0.1, rel=0.05)


def test_one_frozen_step_does_not_lengthen_the_next():
    pacer, _ = settled(0.5, decode=0.04, rate=400)
    before = pacer.max_work
    pacer.note_step(0, 30)
    assert pacer.max_work <= before


def test_the_front_hears_of_both_steps_that_a_pause_may_wait_for():
    pacer = Pacer()
    for seconds, followed in [(0.3, False), (0.2, True), (0.3, True), (0.1, False), (0.4, False)]:
        pacer.note_step(0, seconds, followed=followed)
    assert pacer.take_news().step_seconds == pytest.approx(0.5 * 0.95**2)


def test_the_front_hears_only_of_a_pace_that_has_changed_much():
    pacer, _ = settled(0.5, decode=0.04, rate=400)
    assert pacer.take_news().prefill_rate == pytest.approx(400 * 0.46 / 0.5, rel=0.01)
    pacer.note_step(180, 0.52)
    assert pacer.take_news() is None
    pacer.note_step(180, 2)
    assert pacer.take_news().step_seconds == 2
