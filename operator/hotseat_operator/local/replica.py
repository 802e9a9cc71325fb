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
from hotseat_operator.api.engine_flags import serve_flags
from hotseat_operator.api.model_deployment import ModelDeployment
from hotseat_operator.api.shared_gpu import Status
from hotseat_operator.arbiter.fleet import Fleet
from hotseat_operator.arbiter.platform import Member
from hotseat_operator.health.devices import engine_device
from hotseat_operator.local import engines
from hotseat_operator.local.state_dir import is_in_use
from hotseat_operator.policy.placement.choice import Placement
from hotseat_operator.policy.terms import Terms

log = logging.getLogger(__name__)

_LONGEST_RESTART_SECONDS = 60
# How long an engine may give no report: at its start, and after it has given one.
_START_SECONDS, _SILENT_SECONDS = 120, 10


class Replica:
    def __init__(self, name: str, model: ModelDeployment, size: ModelSize, placement: Placement) -> None:
        self.name = name
        self.uid = secrets.token_hex(16)
        self.placement = placement
        self.member = Member(
            name,
            self.uid,
            placement.gpu,
            Terms.of(model.spec),
            None,
            model.key,
            secrets.token_hex(32),
            placement.others,
        )
        self.url: str | None = None
        self.trouble: Problem | None = None
        self._model = model
        self._size = size
        self._leaving = asyncio.Event()

    def retire(self) -> None:
        """Its engine finishes the requests that it has, and is not started again."""
        self._leaving.set()

    async def run(self, fleet: Fleet, gpus: list[Status], folder: Path, changed: Callable[[], None]) -> None:
        """Returns when it has retired and no process of it is left. Until then a dead engine starts again."""
        folder, pause = folder / self.uid, 0
        while not self._leaving.is_set():
            began = time.monotonic()
            status, last_words = await self._run_engine(fleet, gpus, folder, changed)
            if self._leaving.is_set():
                break
            pause = 0 if time.monotonic() - began > _LONGEST_RESTART_SECONDS else pause
            log.warning(
                "%s: its engine ended with status %d; starting it again in %d s", self.name, status, pause
            )
            self.url = None
            self.trouble = (
                Problem("EngineExited", f"its engine keeps ending: {last_words}") if pause > 2 else None
            )
            changed()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._leaving.wait(), pause)
            pause = min(2 * pause or 1, _LONGEST_RESTART_SECONDS)
        while is_in_use(folder):
            await asyncio.sleep(0.1)
        shutil.rmtree(folder, ignore_errors=True)

    async def _run_engine(
        self, fleet: Fleet, gpus: list[Status], folder: Path, changed: Callable[[], None]
    ) -> tuple[int, str]:
        """Its exit status, and its last words."""
        device, *others = (engine_device(gpu.device_kind, gpu.uuid, gpu.capacity_bytes) for gpu in gpus)
        with engines.free_ports(2) as (port, control_port):
            flags = serve_flags(
                self._model,
                self._size,
                device=device,
                other_devices=others,
                max_model_len=self.placement.footprint.max_model_len,
                host=engines.HOST,
                port=port,
                control_port=control_port,
                state_dir=folder,
            )
            visible = (
                {"CUDA_VISIBLE_DEVICES": ",".join(gpu.uuid for gpu in gpus)}
                if gpus[0].device_kind == "cuda"
                else {}
            )
            control, last_words = f"http://{engines.HOST}:{control_port}", ""
            async with (
                engines.engine(
                    flags, {DIGEST_VARIABLE: token_digest(self.member.token)} | visible
                ) as process,
                asyncio.TaskGroup() as tasks,
            ):
                probing = tasks.create_task(self._kill_if_frozen(fleet, process))
                draining = tasks.create_task(self._drain(process))
                self.url = f"http://{engines.HOST}:{port}"
                fleet.set_member(replace(self.member, control=control))
                changed()
                while process.stderr and (line := await process.stderr.readline()):
                    last_words = line.decode(errors="replace").rstrip()
                    level = logging.INFO if " INFO " in last_words[:32] else logging.WARNING
                    log.log(level, "%s: %s", self.name, last_words)
                status = await process.wait()
                probing.cancel()
                draining.cancel()
        return status, last_words

    async def _drain(self, process: Process) -> None:
        await self._leaving.wait()
        with contextlib.suppress(ProcessLookupError):
            process.terminate()

    async def _kill_if_frozen(self, fleet: Fleet, process: Process) -> None:
        """Stands for a Pod's probes. The link's pings find a frozen front, and then there is no report."""
        silent, allowed = 0, _START_SECONDS
        while silent < allowed:
            await asyncio.sleep(1)
            silent, allowed = (0, _SILENT_SECONDS) if fleet.report(self.name) else (silent + 1, allowed)
        log.warning("%s: its engine does not answer, and is killed", self.name)
        with contextlib.suppress(ProcessLookupError):
            process.kill()
