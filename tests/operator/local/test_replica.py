from types import SimpleNamespace
from unittest import mock

import pytest

from hotseat_operator.local import replica
from hotseat_operator.policy.placement.choice import Placement
from hotseat_shared.backoff import Backoff
from tests.operator.control.memory_runtime import SIZED
from tests.operator.resources import model
from tests.operator.sizes import footprint

GiB = 2**30


@pytest.mark.parametrize(("status", "cause"), [(1, "no such file"), (-9, "it was killed by signal 9")])
async def test_an_engine_that_keeps_ending_is_reported_with_the_cause(status, cause, tmp_path, monkeypatch):
    monkeypatch.setattr(replica, "_RESTART_BACKOFF", Backoff(30, 60))
    troubles = []

    def changed(record):
        troubles.append(record.trouble)
        if record.trouble and not record.leaving:
            process.retire()

    device = SimpleNamespace(device_kind="cpu", uuid="cpu-0", capacity_bytes=2 * GiB)
    placement = Placement(("cpu-0",), footprint(GiB), GiB)
    process = replica.ReplicaProcess(
        "a-0", model("a"), SIZED.size, placement, [device], changed, mock.Mock(), displaces=False
    )
    monkeypatch.setattr(process, "_run_engine", mock.AsyncMock(return_value=(status, "no such file")))
    await process.run(tmp_path, lambda: True)
    first, second, *_ = troubles
    assert first is None
    assert (second.reason, second.message) == ("EngineExited", f"its engine keeps ending: {cause}")
