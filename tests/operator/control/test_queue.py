import asyncio

from hotseat_operator.control.queue import WorkQueue


async def test_a_flood_of_routine_keys_does_not_hold_up_an_urgent_one():
    queue, done, urgent = WorkQueue(), [], asyncio.Event()

    async def reconcile(key):
        done.append(key)
        if key == "999":
            urgent.set()

    for _ in range(3):
        for key in range(1000):
            queue.add_routine(str(key), 0)
    queue.add("999", 0.05)
    running = asyncio.create_task(queue.run(reconcile, workers=1))
    await urgent.wait()
    running.cancel()
    assert sorted(done[:15], key=int) == [str(key) for key in range(15)]
    assert len(set(done)) == len(done) < 500
