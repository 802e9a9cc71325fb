"""Writes one party's share of a SharedGPU's status: the agent and the operator each own some fields."""

from hotseat_operator.api.shared_gpu import SharedGPU
from hotseat_operator.kube.runtime.client import GPUS, Client, Object


async def write_share(client: Client, manager: str, gpu: SharedGPU, fields: Object) -> Object | None:
    """The object as written, or None if its status already says this. A field that is None is removed."""
    written = gpu.status.dump()
    if all(written.get(field) == value for field, value in fields.items()):
        return None
    status = {field: value for field, value in fields.items() if value is not None}
    return await client.apply(GPUS, {"metadata": {"name": gpu.metadata.name}, "status": status}, manager)
