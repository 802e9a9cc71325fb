"""This machine's SharedGPUs. They are kept in the state folder, so that a cordon outlasts a restart."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path

from pydantic import ValidationError

from hotseat_engine.contract import Problem
from hotseat_operator.api.conditions import stamped
from hotseat_operator.api.fields import API_VERSION
from hotseat_operator.api.gpu_health import CordonRequest, HealthSettings
from hotseat_operator.api.shared_gpu import SharedGPU, Spec, gpu_labels
from hotseat_operator.control.runtime import AgentContact, Availability, GpuFindings
from hotseat_operator.health.devices import Device
from hotseat_operator.health.watch import HealthWatch
from hotseat_operator.local.devices import node_name
from hotseat_operator.local.errors import CannotStart
from hotseat_operator.policy.cordon import NO_GPU, news
from hotseat_shared.stored import write_whole

log = logging.getLogger(__name__)

_FOLDER = "gpus"


class Gpus:
    """The controllers' `GpuProvider` on one machine. It owns the SharedGPUs, and the watch on their health.

    It does here what the agent and the API server do in a cluster. Read `control/gpu_controller.py` next.
    """

    def __init__(self, devices: dict[str, Device], settings: HealthSettings, state_dir: Path) -> None:
        self.settings = settings
        self._watch = HealthWatch(settings, self._take_health)
        self._listeners: list[Callable[[str], None]] = []
        self._suspicions: dict[str, str | None] = {}
        self._folder = state_dir / _FOLDER
        self.gpus = {name: self._load(name, device) for name, device in devices.items()}
        for name, device in devices.items():
            if device.kind == "cuda":
                self._watch.adopt(device, self.gpus[name].status.health)
        self._take_health()

    def subscribe(self, listener: Callable[[str], None]) -> None:
        """`listener` is called with the name of each GPU that changes."""
        self._listeners.append(listener)

    async def run(self) -> None:
        await (self._watch.run(discover=False) if self._watch.gpus else asyncio.Event().wait())

    async def until_probed(self) -> None:
        if self._watch.gpus:
            await self._watch.until_probed()

    def node_faults(self) -> dict[str, str | None]:
        return {node_name(): self._watch.node_fault}

    def set_cordon(self, name: str, request: CordonRequest) -> None:
        gpu = self.gpus[name]
        self._watch.release(gpu.status.uuid, request.annotations(datetime.now(UTC)))
        self._put(gpu.model_copy(update={"spec": Spec(unschedulable=request.unschedulable)}))
        self._take_health()

    def availability(self, gpu: SharedGPU) -> Availability:
        return Availability()

    def host_memory(self, node: str) -> int | None:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def agent_contact(self, gpu: SharedGPU) -> AgentContact:
        return AgentContact()

    def why_none_in_service(self) -> Problem | None:
        return Problem(NO_GPU, "`hotseat status` shows why.")

    async def publish(self, gpu: SharedGPU, findings: GpuFindings) -> None:
        """Turns and bookings are not stored. The overview reads them from the fleet."""
        name, assessment = gpu.metadata.name, findings.assessment
        conditions = stamped([assessment.healthy, assessment.cordoned], gpu.status.conditions)
        self._put(_with_status(gpu, conditions=conditions, remedy=assessment.remedy))
        for reason, message, _ in news(gpu, assessment):
            log.warning("%s: %s: %s", name, reason, message)
        if findings.suspicion != self._suspicions.get(name):
            self._suspicions[name] = findings.suspicion
            self._watch.probe_now()

    def _take_health(self) -> None:
        for gpu in self.gpus.values():
            if watched := self._watch.gpus.get(gpu.status.uuid):
                self._put(_with_status(gpu, health=watched.history.health))

    def _put(self, gpu: SharedGPU) -> None:
        before, self.gpus[gpu.metadata.name] = self.gpus[gpu.metadata.name], gpu
        if gpu == before:
            return
        # A GPU's first assessment can be made again, so it alone is not worth a file.
        if before.status.conditions or before.spec != gpu.spec:
            self._save(gpu)
        for listener in self._listeners:
            listener(gpu.metadata.name)

    def _save(self, gpu: SharedGPU) -> None:
        file = self._folder / f"{gpu.status.uuid}.json"
        try:
            self._folder.mkdir(exist_ok=True)
            write_whole(file, gpu.model_dump_json(by_alias=True, exclude_none=True, indent=2))
        except OSError as error:
            log.warning("%s: its state will not outlast a restart: %s", gpu.metadata.name, error)

    def _load(self, name: str, device: Device) -> SharedGPU:
        file, node = self._folder / f"{device.uuid}.json", node_name()
        try:
            stored = SharedGPU.model_validate_json(file.read_bytes()).dump() if file.exists() else {}
        except (OSError, ValidationError) as error:
            cause = error.strerror if isinstance(error, OSError) else "it is damaged, or from a later version"
            raise CannotStart(f"cannot read {file}: {cause}. Deleting it forgets {name}'s cordon.") from None
        fresh = {
            "apiVersion": API_VERSION,
            "kind": "SharedGPU",
            "metadata": {"name": name, "labels": gpu_labels(node, device.product)},
            "status": stored.get("status", {}) | device.facts(node),
        }
        return SharedGPU.model_validate(stored | fresh)


def remembered(state_dir: Path) -> Iterator[Device]:
    """Yields the GPUs of earlier runs, since one that has fallen off the bus does not say what it is."""
    for file in (state_dir / _FOLDER).glob("GPU-*.json"):
        with contextlib.suppress(OSError, ValidationError):
            yield Device.stored_in(SharedGPU.model_validate_json(file.read_bytes()).status)


def _with_status(gpu: SharedGPU, **changes: object) -> SharedGPU:
    return gpu.model_copy(update={"status": gpu.status.model_copy(update=changes)})
