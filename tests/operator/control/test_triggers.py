"""When a change makes a status due, on one machine."""

import asyncio

from msgspec.structs import replace

from hotseat_engine.contract import Demand, State


async def test_a_status_waits_for_a_wake_to_end_but_not_for_long(serving):
    fleet, refreshed = serving.fleet, asyncio.Queue()
    working = asyncio.create_task(serving.triggers.status_queue.run(refreshed.put, workers=1))

    async def hear(state):
        """Returns the models that are refreshed at once."""
        fleet._hear(
            serving.runtime.records["m-0"], replace(fleet.report("m-0"), state=state, demand=Demand(1))
        )
        for _ in range(5):
            await asyncio.sleep(0)
        return {refreshed.get_nowait() for _ in range(refreshed.qsize())}

    await hear(State.AWAKE)
    assert await hear(State.ASLEEP) == set()
    assert await hear(State.AWAKE) == {"default/m"}
    assert await hear(State.ASLEEP) == set()
    assert await asyncio.wait_for(refreshed.get(), 5) == "default/m"
    working.cancel()
