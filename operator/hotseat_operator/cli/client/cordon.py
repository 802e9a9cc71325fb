"""`hotseat cordon` and `uncordon`."""

import asyncio
import contextlib
from contextlib import AbstractAsyncContextManager

from hotseat_operator.api.gpu_health import CordonRequest
from hotseat_operator.api.views.overview import GpuOverview
from hotseat_operator.cli.client.targets import Target
from hotseat_operator.cli.console import fail

# The command waits this long for the result, which lets an agent probe again and the operator react.
_SETTLE_SECONDS = 4.0
_MOST_NAMED = 20


async def set_cordon(chosen: AbstractAsyncContextManager[Target], name: str, request: CordonRequest) -> None:
    async with chosen as target:
        gpu = await _find(target, name)
        await target.set_cordon(gpu.name, request)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_SETTLE_SECONDS):
                while (gpu := await _find(target, gpu.name)).cordoned != request.unschedulable:
                    await asyncio.sleep(0.2)
    if request.unschedulable:
        print(f"{gpu.name} cordoned")
    elif gpu.cordoned or gpu.health == "faulty":
        print(
            f"{gpu.name} uncordoned, but it stays out of service: {gpu.message}. {gpu.remedy or ''}".strip()
        )
    else:
        print(f"{gpu.name} uncordoned")


async def _find(target: Target, name: str) -> GpuOverview:
    """Finds a GPU by its name, by its UUID, or by the start of its UUID."""
    gpus = (await target.overview()).gpus
    found = [gpu for gpu in gpus if gpu.name == name]
    if name.upper().startswith("GPU-"):
        found = found or [gpu for gpu in gpus if gpu.uuid.lower().startswith(name.lower())]
    if len(found) != 1:
        names = [gpu.name for gpu in found or gpus]
        listed = ", ".join(names[:_MOST_NAMED]) + (", …" if len(names) > _MOST_NAMED else "")
        fail(
            f"{name} could be any of: {listed}"
            if found
            else f"there is no GPU {name}; there are: {listed or 'none'}"
        )
    return found[0]
