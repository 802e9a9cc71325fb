from types import SimpleNamespace

import pytest

from hotseat_operator.local import process_runtime
from hotseat_operator.policy.placement.choice import Placement
from tests.operator.resources import model
from tests.operator.sizes import footprint

GiB = 2**30


@pytest.mark.parametrize(("available", "pool"), [(16, 1.5), (4, 0), (1, 0)])
async def test_the_replicas_pools_share_half_of_what_the_machine_has_to_spare(available, pool, monkeypatch):
    monkeypatch.setattr(process_runtime, "available_memory", lambda: available * GiB)
    device = SimpleNamespace(status=SimpleNamespace(device_kind="cpu", capacity_bytes=2 * GiB))
    models = {"a": model("a"), "b": model("b", replicas=3)}
    runtime = process_runtime.ProcessRuntime(
        SimpleNamespace(gpus={"cpu-0": device}), *[None] * 4, models, None, None
    )
    (ceiling,) = await runtime.pool_ceilings(models["a"], Placement(("cpu-0",), footprint(GiB), GiB), ())
    assert ceiling.pool == pool * GiB
