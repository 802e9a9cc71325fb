"""Two busy models that keep missing their maxWait on one device say so, and one moves to the other."""

from tests.asking import under_load
from tests.models import write_tiny_model
from tests.operator.commands import hotseat
from tests.operator.local.machines import cordon_beforehand, status, write
from tests.operator.resources import HASTY_MOVES, manifest
from tests.processes import serving
from tests.sabotage import SABOTEUR, Sabotage

SITE = f"""
import runpy, sys
if sys.argv[0].endswith("/hotseat"): {HASTY_MOVES}
runpy.run_path({str(SABOTEUR / "sitecustomize.py")!r})
"""


def test_a_replica_moves_to_a_device_with_room_and_no_request_is_lost(tmp_path):
    cordon_beforehand(tmp_path, 1)
    (tmp_path / "sitecustomize.py").write_text(SITE)
    sabotage = Sabotage(tmp_path)
    environment = sabotage.environment | {"PYTHONPATH": str(tmp_path)}
    model = str(write_tiny_model(tmp_path / "m", inner=16384))
    file = write(tmp_path, *(manifest(name, model=model, sharing={"maxWait": "1ms"}) for name in "ab"))

    def places():
        return sorted(each["gpus"][0] for model in status(up)["models"] for each in model["replicas"])

    devices = ["--device=cpu:20Mi"] * 2
    with serving(tmp_path, "hotseat", "up", "-f", file, *devices, **environment) as up:
        up.wait_until(lambda: up.http("/health")[0] == 200)
        with under_load(up.api, "ab", tokens=16):
            # Slow streams keep both models busy, and leave the cores to the engine that is starting.
            sabotage.plan({"sleep": 0.05})
            up.wait_until(lambda: {model["reason"] for model in status(up)["models"]} == {"MaxWaitMissed"})
            assert places() == ["cpu-0", "cpu-0"]
            assert hotseat("uncordon", "cpu-1", "--url", up.url).exit_code == 0
            up.wait_until(lambda: places() == ["cpu-0", "cpu-1"])
