"""Writes one party's share of a SharedGPU's status: the agent and the operator each own some fields."""

from hotseat_operator.api.conditions import Condition, find, stamped
from hotseat_operator.api.shared_gpu import SharedGPU
from hotseat_operator.kube.client import GPUS, Client, Object


async def write_share(
    client: Client, manager: str, gpu: SharedGPU, fields: Object, condition: Condition
) -> None:
    """Writes nothing if the status already says this. A field that is None is removed."""
    written = gpu.status.dump()
    (condition,) = stamped([condition], gpu.status.conditions)
    same_condition = condition == find(gpu.status.conditions, condition.type)
    if not same_condition or any(written.get(field) != value for field, value in fields.items()):
        status = {field: value for field, value in fields.items() if value is not None}
        body = {
            "metadata": {"name": gpu.metadata.name},
            "status": status | {"conditions": [condition.dump()]},
        }
        await client.apply(GPUS, body, manager)
