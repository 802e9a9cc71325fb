import itertools
import random
from dataclasses import replace

import pytest

from hotseat_operator.gateway.batches.schedule import Placement, allowances, forecast
from hotseat_operator.store.batch_lines import Queue

HOUR = 3600


def queue(model, batch="x", *, hours=24, owner="team", lines=1000, **progress):
    return Queue(batch, model, owner, 0, hours * HOUR, lines, **progress)


def sharing(awake="", **gpus):
    """Models a, b and c are on one GPU, unless they are given others."""
    return {model: Placement(frozenset(gpus.get(model, "0")), model in awake, 64) for model in "abc"}


def chosen(queues, placements):
    return {each.model for each in allowances(queues, placements, 0)}


def test_one_model_runs_on_each_gpu_and_the_awake_one_goes_first():
    queues = [queue(model) for model in "abc"]
    assert chosen(queues, sharing("b")) == {"b"}
    assert chosen(queues, sharing("b", c="1")) == {"b", "c"}
    assert chosen(queues, sharing("c", c="01", b="1")) == {"c"}


def test_a_model_that_cannot_serve_holds_up_no_other():
    assert chosen([queue("a", running=64), queue("b")], sharing(a="")) == {"a", "b"}


def test_a_model_keeps_its_open_lines_while_chat_wakes_another():
    assert chosen([queue("a"), queue("b", running=64)], sharing("a")) == {"b"}


@pytest.mark.parametrize(("seconds", "model"), [(10, "a"), (2000, "b")])
def test_an_earlier_deadline_takes_the_gpu_only_if_it_cannot_wait(seconds, model):
    running = queue("a", done=500, running=64, seconds=seconds)
    assert chosen([running, queue("b", "y", hours=1)], sharing("a")) == {model}


def test_owners_share_a_models_lines_and_each_ones_earliest_deadline_goes_first():
    late, early = queue("a", "late"), queue("a", "early", hours=2, lines=20)
    other, small = queue("a", "other", owner="other"), queue("a", "small", owner="third", lines=4)
    allowed = allowances([late, early, other, small], sharing(), 0)
    assert {each.batch: own.lines for each, own in allowed.items()} == {
        "small": 4,
        "other": 30,
        "early": 20,
        "late": 10,
    }


def test_lines_are_due_sooner_as_the_deadline_nears():
    measured = queue("a", hours=10, done=100, seconds=400)
    waits = [allowances([measured], sharing(), hours * HOUR)[measured] for hours in (0, 5, 5.9, 6.1)]
    assert [round(each.deferred_seconds) for each in waits] == [3600, 1800, 360, 0]


def test_a_batch_that_has_never_run_is_due_after_a_tenth_of_its_window():
    new = queue("a", hours=10)
    assert allowances([new], sharing(), HOUR / 2)[new].deferred_seconds == pytest.approx(HOUR / 2)


def test_a_forecast_counts_the_batchs_other_models_and_the_batches_before_it():
    first = [queue("a", done=100, seconds=100), queue("b")]
    later = queue("a", "y", hours=48, lines=50)
    assert forecast([*first, later], sharing(), 0) == {"x": 1900, "y": 1950}
    assert forecast(first, sharing(b="1"), 0) == {"x": 1000}
    assert forecast([queue("a")], sharing(), 0) == {}


def test_a_batch_that_will_expire_holds_up_the_next_only_until_then():
    hopeless, later = queue("a", hours=1, done=1, seconds=100), queue("b", "y", done=500, seconds=50)
    assert forecast([hopeless, later], sharing(), 0) == {"x": 99900, "y": HOUR + 50}


@pytest.mark.parametrize("seed", range(20))
def test_batches_that_fit_end_in_time_with_few_swaps(seed):
    """One GPU does 50 lines in a round, of the model that the schedule has chosen."""
    chance, now, order = random.Random(seed), 0.0, []
    paces = {model: chance.uniform(0.2, 1) for model in "abc"}
    queues = [
        queue(model, batch, hours=hours, lines=50 * chance.randint(1, 8))
        for batch, hours in zip("xyz", chance.sample([0.5, 1, 1, 24, 24], 3), strict=True)
        for model in chance.sample("abc", chance.randint(1, 3))
    ]
    count = len(queues)
    while queues:
        current = min(allowances(queues, sharing(order[-1:]), now), key=lambda each: each.expires_at)
        now += (seconds := 50 * paces[current.model])
        assert now < current.expires_at
        order.append(current.model)
        queues.remove(current)
        if current.left > 50:
            queues.append(replace(current, done=current.done + 50, seconds=current.seconds + seconds))
    assert len(list(itertools.groupby(order))) <= count
