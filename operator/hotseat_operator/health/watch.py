"""Watches one machine's GPUs, for the agent and for `hotseat up`: its probes, Xids and histories."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from hotseat_operator.api.fields import seconds
from hotseat_operator.api.gpu_health import Health, HealthSettings
from hotseat_operator.health import history
from hotseat_operator.health.devices import Census, Device, device_of, is_split
from hotseat_operator.health.finding import Finding
from hotseat_operator.health.history import History, Moment
from hotseat_operator.health.probe import Prober
from hotseat_operator.health.reading import Field, Reading, Sighting
from hotseat_operator.health.verdicts import MIG_ENABLED, MISSING, findings, verdict
from hotseat_operator.health.xids import follow_xids

log = logging.getLogger(__name__)

# At least this long passes between two probes, so that each is a separate reading.
_PROBE_GAP_SECONDS = 1.0
# An Xid listener runs on for this long while its successor starts, because one GPU's Xid often causes others.
_OVERLAP_SECONDS = 5.0
_FIRST_PROBE_SECONDS = 10.0


@dataclass
class Watched:
    device: Device
    history: History

    @property
    def name(self) -> Reading:
        return Reading(self.device.index, self.device.uuid, self.device.bus_id)


class HealthWatch:
    """Owns the history of each GPU on this machine, and keeps it current from probes and Xid events.

    It calls `changed` after each update, and its owner then reads `gpus`. Read `run` first, and then
    `history` for the rules.
    """

    def __init__(self, settings: HealthSettings, changed: Callable[[], None]) -> None:
        # The watched GPUs, by UUID.
        self.gpus: dict[str, Watched] = {}
        self.node_fault: str | None = None
        # The census is None until nvidia-smi has answered.
        self.census: Census | None = None
        self._settings = settings
        self._changed = changed
        self._prober = Prober(seconds(settings.probe_timeout))
        self._boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        self._asked = asyncio.Event()
        self._probed = asyncio.Event()
        self._failures = 0
        self._listed: set[str | None] = set()

    def adopt(self, device: Device, health: Health | None) -> None:
        """Starts to watch a device, from its stored health record if it has one."""
        self.gpus.setdefault(device.uuid, Watched(device, History(health or Health())))

    def forget_if_absent(self, uuid: str) -> None:
        """Forgets a card that was taken out. A card that nvidia-smi still lists keeps its record."""
        if uuid not in self._listed:
            self.gpus.pop(uuid, None)

    def release(self, uuid: str, annotations: dict[str, str]) -> None:
        if gpu := self.gpus.get(uuid):
            before, gpu.history = gpu.history, history.apply_release(gpu.history, annotations)
            if gpu.history != before:
                self.probe_now()

    def probe_now(self) -> None:
        self._asked.set()

    async def until_probed(self) -> None:
        """Waits a while for the first probe of `run`, since a stored record may be from before a reboot."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._probed.wait(), _FIRST_PROBE_SECONDS)

    async def run(self, *, discover: bool) -> None:
        """Probes until it is cancelled. With `discover`, it also adopts every new GPU that it sees."""
        interval = seconds(self._settings.probe_interval)
        async with asyncio.TaskGroup() as tasks:
            faultless: list[str] = []
            listening = tasks.create_task(follow_xids(faultless, self._on_xid))
            while True:
                began = time.monotonic()
                self._asked.clear()
                sighting = await self._prober.probe([gpu.name for gpu in self.gpus.values()])
                self._apply_probe(sighting, discover)
                self._probed.set()
                # The listener is replaced by one without the faulty GPUs, because an open GPU cannot be
                # reset.
                before = faultless
                faultless = [uuid for uuid, gpu in self.gpus.items() if not gpu.history.health.fault]
                if faultless != before:
                    asyncio.get_running_loop().call_later(_OVERLAP_SECONDS, listening.cancel)
                    listening = tasks.create_task(follow_xids(faultless, self._on_xid))
                await asyncio.sleep(min(_PROBE_GAP_SECONDS, interval))
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(began + interval - time.monotonic()):
                        await self._asked.wait()

    def _apply_probe(self, sighting: Sighting, discover: bool) -> None:
        self._failures = self._failures + 1 if sighting.node_fault else 0
        fault = sighting.node_fault if self._failures >= self._settings.confirmations else None
        # A broken nvidia-smi may print something new each time, so only a fault's start and end count.
        if bool(fault) != bool(self.node_fault):
            self.node_fault = fault
            log.warning(
                "cannot read this machine's GPUs: %s" if fault else "nvidia-smi works again%s", fault or ""
            )
        if not sighting.node_fault:
            self._listed = {reading.uuid for reading in sighting.gpus}
            # A GPU that has dropped out of the list still counts.
            listed = max(len(sighting.gpus), len(self.gpus))
            self.census = Census(listed, sum(map(is_split, sighting.gpus)))
        for reading in sighting.gpus:
            if (device := device_of(reading)) and (discover or device.uuid in self.gpus):
                self.adopt(device, None)
                # A faulty GPU may misreport its name and memory too, so the earlier values are kept.
                if verdict(findings(reading)) != "faulty":
                    self.gpus[device.uuid].device = device
        for gpu in self.gpus.values():
            if (found := _findings_for(gpu.name, sighting)) is None:
                why = self.node_fault or sighting.node_fault or "nvidia-smi's answer leaves it out"
                gpu.history = history.apply_silent_probe(gpu.history, why, self._settings)
            else:
                gpu.history = history.apply_probe(gpu.history, found, self._now(), self._settings)
        self._changed()

    def _on_xid(self, uuid: str, xid: int) -> None:
        found = findings(Reading(values=((Field.XID, str(xid)),)))
        if found and (gpu := self.gpus.get(uuid)):
            gpu.history = history.apply_findings(gpu.history, found, self._now(), self._settings)
            self._changed()
        # An event does not say whether an NVLink error is fatal, or which recovery is due. A probe does.
        self.probe_now()

    def _now(self) -> Moment:
        return Moment(datetime.now(UTC).replace(microsecond=0), time.monotonic(), self._boot_id)


def _findings_for(name: Reading, sighting: Sighting) -> list[Finding] | None:
    """The findings for one GPU, or None if the probe says nothing of it.

    A reading matches by its UUID, or by its bus id if it has no UUID. It never matches by its index.
    """
    same = [gpu for gpu in sighting.gpus if gpu.uuid == name.uuid]
    same = same or [gpu for gpu in sighting.gpus if not gpu.uuid and gpu.bus_id and gpu.bus_id == name.bus_id]
    if not same:
        return [MISSING] if sighting.whole else None
    found = findings(same[0]) + ([MIG_ENABLED] if is_split(same[0]) else [])
    # The table alone, or what is left of a failed report, can show a fault but not that there is none.
    if sighting.node_fault and verdict(found) != "faulty":
        return None
    return sorted(found, key=lambda finding: -finding.severity)
