"""Writes a SharedGPU's status, of which the agent owns some fields and the operator the others."""

from hotseat_operator.api.shared_gpu import SharedGPU
from hotseat_operator.kube.runtime.client import GPUS, Client, Object


async def apply_gpu_status(client: Client, manager: str, gpu: SharedGPU, fields: Object) -> Object | None:
    """Returns the object as written, or None if nothing had to be. A field that is None is removed."""
    written = gpu.status.dump()
    if all(written.get(field) == value for field, value in fields.items()):
        return None
    status = {field: value for field, value in fields.items() if value is not None}
    return await client.apply(GPUS, {"metadata": {"name": gpu.metadata.name}, "status": status}, manager)
