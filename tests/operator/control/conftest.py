import pytest

from tests.operator.control.memory_runtime import Rig


@pytest.fixture
async def rig():
    """Two GPUs, `a` and `b`, and no model."""
    async with Rig.running("a", "b") as rig:
        yield rig


@pytest.fixture
async def serving(rig):
    """The model `m` has one ready replica, `m-0`, on `a`."""
    await rig.apply()
    await rig.report("m-0")
    assert (rig.places(), rig.reason("Ready")) == ({"m-0": "a"}, "Ready")
    return rig
