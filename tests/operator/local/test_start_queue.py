from types import SimpleNamespace

import pytest

from hotseat_operator.local.start_queue import PATIENCE_SECONDS, StartQueue, next_to_start


@pytest.mark.parametrize(
    ("starting", "requested", "places", "chosen"),
    [
        ("", "", 1, "c"),
        ("a", "", 1, None),
        ("a", "", 2, "c"),
        ("a", "e", 1, "e"),
        ("a", "ae", 1, None),
        ("a", "aed", 2, "d"),
        ("ab", "abe", 2, None),
    ],
)
def test_models_start_in_order_and_those_with_requests_first(starting, requested, places, chosen):
    assert next_to_start(list("cde"), set(starting), set(requested), places) == chosen


@pytest.fixture
def world():
    """Model a starts, and b, c and d wait."""
    world = SimpleNamespace(now=0.0, requested=set(), admitted=[])
    world.queue = StartQueue(lambda: 1, lambda: world.requested, world.admitted.append, lambda: world.now)
    assert list(map(world.queue.admits, "abcd")) == [True, False, False, False]
    return world


def test_a_model_keeps_its_place_until_it_has_finished(world):
    assert list(map(world.queue.admits, "ba")) == [False, True]
    world.queue.remove("b")
    world.queue.finish("a")
    world.queue.review()
    assert world.admitted == ["a", "c"]


def test_a_request_ends_its_models_wait(world):
    world.requested.add("d")
    world.queue.review()
    assert world.admitted == ["a", "d"]


def test_a_start_that_hangs_does_not_hold_up_the_others(world):
    world.now += PATIENCE_SECONDS
    world.queue.review()
    assert (world.admitted, world.queue.admits("a")) == (["a", "b"], True)
