"""A move, from the rebalancer's choice to the model controller's rollout."""

from hotseat_operator.policy.placement.rebalance import STAY_SECONDS
from hotseat_operator.policy.usage import Usage


async def test_a_replica_that_keeps_missing_is_replaced_on_a_gpu_with_room(serving, monkeypatch):
    await serving.cordon("b")
    await serving.apply("other")
    await serving.report("other-1")
    late = Usage(busy=0.9, busy_now=0.9, misses=2, age=STAY_SECONDS)
    monkeypatch.setattr(serving.fleet, "usage", lambda name: late)
    serving.runtime.put(serving.runtime.records["m-0"])
    await serving.cordon("b", unschedulable=False)

    await serving.controllers.rebalancer.review()
    await serving.reconcile()
    assert (serving.runtime.announced[-2:], serving.places()) == (
        ["Moving", "Placed"],
        {"m-0": "a", "m-2": "b"},
    )
    await serving.report("m-2")
    assert serving.places() == {"m-2": "b"}
