"""One replica on this machine: what a Pod is to a cluster."""

import asyncio
import contextlib
import logging
import secrets
import shutil
import time
from asyncio.subprocess import Process
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from hotseat_engine.contract import DIGEST_VARIABLE, ModelSize, Problem, token_digest
from hotseat_operator.api.engine_flags import serve_flags, serve_variables
from hotseat_operator.api.model_deployment import ModelDeployment
from hotseat_operator.api.shared_gpu import Status
from hotseat_operator.arbiter.platform import ReplicaRecord
from hotseat_operator.health.devices import engine_device
from hotseat_operator.local import engines
from hotseat_operator.local.model_log import ModelLog
from hotseat_operator.local.state_dir import is_in_use
from hotseat_operator.policy.lifecycle.inputs import engine_inputs
from hotseat_operator.policy.placement.choice import Bounds, Placement
from hotseat_operator.policy.terms import Terms
from hotseat_shared.backoff import Backoff

log = logging.getLogger(__name__)

_RESTART_BACKOFF = Backoff(1, 60)
# How long an engine may give no report: at its start, and after it has given one.
_START_SECONDS, _SILENT_SECONDS = 120, 10
# An engine that answers is looked at this seldom, so that an idle model costs next to nothing.
_PROBE_SECONDS = 5


class ReplicaProcess:
    """Owns one replica's record and its engine, and does for it what a kubelet does for a Pod.

    It starts the engine again when that ends, and kills it when it freezes. It hands each new version of the
    record to `changed`.
    """

    def __init__(
        self,
        name: str,
        model: ModelDeployment,
        size: ModelSize,
        placement: Placement,
        gpus: list[Status],
        changed: Callable[[ReplicaRecord], None],
        model_log: ModelLog,
        *,
        displaces: bool,
    ) -> None:
        self.record = ReplicaRecord(
            name=name,
            uid=secrets.token_hex(16),
            gpus=placement.gpus,
            terms=Terms.of(model.spec),
            control=None,
            model=model.key,
            token=secrets.token_hex(32),
            bounds=Bounds.of(model.spec, placement, gpus[0].device_kind, displaces=displaces),
            display_name=name,
            inputs=engine_inputs(model),
            devices=tuple(engine_device(gpu.device_kind, gpu.uuid, gpu.capacity_bytes) for gpu in gpus),
        )
        self._model = model
        self._size = size
        self._footprint = placement.footprint
        self._environment = {DIGEST_VARIABLE: token_digest(self.record.token)}
        self._environment |= serve_variables(size, placement.text_only)
        if gpus[0].device_kind == "cuda":
            self._environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpu.uuid for gpu in gpus)
        self._changed = changed
        self._model_log = model_log
        self._leaving, self._killed = asyncio.Event(), asyncio.Event()

    def tell(self, text: str, level: int = logging.WARNING) -> None:
        """Writes to its model's log, and to that of `hotseat up`."""
        self._model_log.write(self.record.name, text)
        log.log(level, "%s: %s", self.record.name, text)

    def retire(self) -> None:
        """Has the engine finish the requests that it has. It is not started again."""
        self._leaving.set()
        self._update(replace(self.record, leaving=True))

    def enlarge(self, bounds: Bounds) -> None:
        self._update(replace(self.record, bounds=bounds))

    def kill(self) -> bool:
        """Ends the engine at once, and for good. Returns False if it had been killed already."""
        if self._killed.is_set():
            return False
        self._killed.set()
        self.retire()
        return True

    async def run(self, folder: Path, answers: Callable[[], bool]) -> None:
        """Returns once the replica has retired and none of its processes is left."""
        folder, failures = folder / self.record.uid, 0
        while not self._leaving.is_set():
            began = time.monotonic()
            status, last_line = await self._run_engine(folder, answers)
            if self._leaving.is_set():
                break
            failures = 0 if time.monotonic() - began > _RESTART_BACKOFF.longest else failures
            pause = _RESTART_BACKOFF.delay(failures)
            self.tell(f"its engine ended with status {status}; starting it again in {pause:.0f} s")
            # An engine that is killed has no time to say why.
            cause = f"it was killed by signal {-status}" if status < 0 else last_line
            trouble = Problem("EngineExited", f"its engine keeps ending: {cause}") if pause > 2 else None
            self._update(replace(self.record, url=None, up=False, trouble=trouble))
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._leaving.wait(), pause)
            failures += 1
        while is_in_use(folder):
            await asyncio.sleep(0.1)
        shutil.rmtree(folder, ignore_errors=True)

    async def _run_engine(self, folder: Path, answers: Callable[[], bool]) -> tuple[int, str]:
        """Runs the engine once. Returns its exit status, and the last line of its log."""
        with engines.free_ports(2) as (port, control_port):
            flags = serve_flags(
                self._model,
                self._size,
                device=self.record.devices[0],
                other_devices=list(self.record.devices[1:]),
                max_model_len=self._footprint.max_model_len,
                host_kv=self._footprint.host_kv,
                host=engines.HOST,
                port=port,
                control_port=control_port,
                state_dir=folder,
            )
            async with engines.engine(flags, self._environment) as process, asyncio.TaskGroup() as tasks:
                watchers = [
                    tasks.create_task(self._kill_if_frozen(process, answers)),
                    tasks.create_task(_signal_when(self._leaving, process.terminate)),
                    tasks.create_task(_signal_when(self._killed, process.kill)),
                ]
                url, control = (f"http://{engines.HOST}:{number}" for number in (port, control_port))
                self._update(replace(self.record, url=url, up=True, control=control))
                last_line = await self._relay_log(process)
                status = await process.wait()
                for watcher in watchers:
                    watcher.cancel()
        return status, last_line

    async def _relay_log(self, process: Process) -> str:
        text = ""
        while process.stderr and (line := await process.stderr.readline()):
            text = line.decode(errors="replace").rstrip()
            self.tell(text, logging.INFO if " INFO " in text[:32] else logging.WARNING)
        return text

    async def _kill_if_frozen(self, process: Process, answers: Callable[[], bool]) -> None:
        """Stands in for a Pod's probes. The link's pings find a frozen front, which then has no report."""
        silent, allowed = 0, _START_SECONDS
        while silent < allowed:
            await asyncio.sleep(1 if silent else _PROBE_SECONDS)
            silent, allowed = (0, _SILENT_SECONDS) if answers() else (silent + 1, allowed)
        self.tell("its engine does not answer, and is killed")
        with contextlib.suppress(ProcessLookupError):
            process.kill()

    def _update(self, record: ReplicaRecord) -> None:
        self.record = record
        self._changed(record)


async def _signal_when(event: asyncio.Event, send: Callable[[], None]) -> None:
    await event.wait()
    with contextlib.suppress(ProcessLookupError):
        send()
