import pytest

from tests.operator.arbiter.world import World


@pytest.fixture
def world():
    """`a` is awake and idle, and `b` has not had a turn."""
    world = World("a", "b")
    world.serve("a")
    return world
