"""The devices that `hotseat up` deals out, from its `--device` flags."""

import os
import re
import socket
from collections.abc import Iterable

from hotseat_operator.api.shared_gpu import gpu_name
from hotseat_operator.health.devices import Device, cpu_device, device_of
from hotseat_operator.health.formats.lines import NOT_INSTALLED
from hotseat_operator.health.probe import Prober
from hotseat_operator.health.reading import Field
from hotseat_operator.local.errors import CannotStart
from hotseat_shared.linux.host_memory import default_cpu_memory
from hotseat_shared.sizes import parse_size


def node_name() -> str:
    return socket.gethostname().partition(".")[0].lower()


async def choose_devices(
    flags: list[str], probe_timeout: float, known: Iterable[Device] = ()
) -> dict[str, Device]:
    """Returns the devices by name. The default is every visible GPU, or else one CPU device."""
    sizes = [_cpu_size(flag) for flag in flags if flag.partition(":")[0] == "cpu"]
    named = [flag for flag in flags if flag.partition(":")[0] != "cpu"]
    if bad := [flag for flag in named if not re.fullmatch(r"cuda:\d+|GPU-[0-9a-fA-F-]+", flag)]:
        raise CannotStart(f"--device {bad[0]} is not cuda:N, a GPU's UUID or cpu:SIZE")
    visible = await _visible_gpus(probe_timeout, known, required=bool(named)) if named or not flags else {}
    gpus = [_pick(visible, flag) for flag in named] if flags else list(visible.values())
    if not gpus and not sizes:
        sizes = [default_cpu_memory()]
    node = node_name()
    cpus = {f"cpu-{index}": cpu_device(node, index, size) for index, size in enumerate(sizes)}
    return {gpu_name(node, gpu.uuid): gpu for gpu in gpus} | cpus


async def _visible_gpus(
    probe_timeout: float, known: Iterable[Device], *, required: bool
) -> dict[int, Device]:
    """Returns the GPUs by the N of `cuda:N`. An unusable one leaves a gap, so the others keep theirs."""
    sighting = await Prober(probe_timeout).probe()
    if sighting.node_fault == NOT_INSTALLED:
        if required:
            raise CannotStart("this machine has no nvidia-smi, so no GPU; try --device cpu:4Gi")
        return {}
    if sighting.node_fault:
        raise CannotStart(
            f"cannot read the GPUs: {sighting.node_fault}. To do without, use --device cpu:SIZE."
        )
    at_bus = {device.bus_id: device for device in known}
    found = (at_bus.get(gpu.bus_id) if gpu.all(Field.LOST) else device_of(gpu) for gpu in sighting.gpus)
    gpus = sorted(filter(None, found), key=lambda gpu: gpu.index)
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if allowed is None:
        return {gpu.index: gpu for gpu in gpus}
    names = enumerate(name.strip() for name in allowed.split(",") if name.strip())
    return {
        at: gpu for at, name in names for gpu in gpus if name == str(gpu.index) or gpu.uuid.startswith(name)
    }


def _pick(visible: dict[int, Device], flag: str) -> Device:
    for number, gpu in visible.items():
        if flag in (f"cuda:{number}", gpu.uuid):
            return gpu
    known = ", ".join(f"cuda:{number} ({gpu.uuid})" for number, gpu in visible.items()) or "none"
    raise CannotStart(f"--device {flag} is not a visible GPU; those are: {known}. Try `hotseat health`.")


def _cpu_size(flag: str) -> int:
    try:
        size = default_cpu_memory() if flag == "cpu" else parse_size(flag.removeprefix("cpu:"))
    except ValueError as error:
        raise CannotStart(f"--device {flag}: {error}") from None
    if size < 2**20:
        raise CannotStart(f"--device {flag} is only {size} bytes; give it a unit, as in cpu:900Mi")
    return size
