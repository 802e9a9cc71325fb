"""What tests give a `hotseat up`, and read of it."""

import json

import yaml

from hotseat_operator.api.gpu_health import CordonRequest, HealthSettings
from hotseat_operator.health.devices import cpu_device
from hotseat_operator.local.devices import node_name
from hotseat_operator.local.gpus import Gpus


def status(up):
    return json.loads(up.http("/status")[1])


def states(up):
    return {
        model["name"]: [replica["state"] for replica in model["replicas"]] for model in status(up)["models"]
    }


def write(folder, *manifests):
    (folder / "models.yaml").write_text(yaml.safe_dump_all(manifests))
    return folder / "models.yaml"


def cordon_beforehand(folder, index):
    """Leaves the record that an earlier run would have left of this CPU device."""
    (folder / "state").mkdir()
    earlier = Gpus(
        {f"cpu-{index}": cpu_device(node_name(), index, 2**20)}, HealthSettings(), folder / "state"
    )
    earlier.set_cordon(f"cpu-{index}", CordonRequest(unschedulable=True))
