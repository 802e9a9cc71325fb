"""`hotseat up`: the arbiter, the engines and the gateway, on this machine until a signal."""

import asyncio
import contextlib
import logging
import os
import secrets
import signal
from collections.abc import Callable
from pathlib import Path

from hotseat_operator.api.fields import seconds
from hotseat_operator.api.gpu_health import HealthSettings
from hotseat_operator.api.model_deployment import ModelDeployment
from hotseat_operator.api.views.metrics import GpuMetrics, ModelMetrics
from hotseat_operator.api.views.overview import GpuOverview, Overview
from hotseat_operator.arbiter.fleet import Fleet
from hotseat_operator.gateway.accounts.key_lines import Key
from hotseat_operator.gateway.record import Recorder
from hotseat_operator.gateway.server import gateway
from hotseat_operator.health.metrics import HealthMetrics
from hotseat_operator.local.devices import choose_devices
from hotseat_operator.local.errors import CannotStart
from hotseat_operator.local.gpus import Gpus, remembered
from hotseat_operator.local.machine import Machine
from hotseat_operator.local.platform import MemoryPlatform
from hotseat_operator.local.routes import routes
from hotseat_operator.local.state_dir import run_folder, store_file
from hotseat_operator.store.database import Database
from hotseat_shared.tracing import ENDPOINT_VARIABLE

log = logging.getLogger(__name__)

_SHOW_SECONDS = 0.1


async def up(
    models: list[ModelDeployment],
    device_flags: list[str],
    host: str,
    port: int,
    keys: list[Key],
    state_dir: Path,
    settings: HealthSettings,
    show: Callable[[Overview], None],
    origins: list[str],
) -> None:
    """Serves until a signal. SIGTERM and SIGHUP let open requests finish, and Ctrl-C does not."""
    stopping, hurrying, changed = asyncio.Event(), asyncio.Event(), asyncio.Event()
    seen: set[signal.Signals] = set()

    def stop(which: signal.Signals) -> None:
        # A second SIGTERM is in a hurry. A second SIGHUP is not, since a terminal that closes sends two.
        if which == signal.SIGINT or (which == signal.SIGTERM and which in seen):
            hurrying.set()
        elif not seen:
            log.warning("%s: ending once the open requests have finished", which.name)
        seen.add(which)
        stopping.set()
        changed.set()

    for which in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # Under nohup, SIGHUP stays ignored.
        if which != signal.SIGHUP or signal.getsignal(which) != signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(which, stop, which)
    engine_key, gateway_key = None, secrets.token_bytes(32)
    if keys:
        # Any user of this machine can reach an engine's port, so engines inherit a key that only we know.
        engine_key = os.environ["VLLM_API_KEY"] = secrets.token_hex(32)
    devices = await choose_devices(device_flags, seconds(settings.probe_timeout), remembered(state_dir))

    recorder = Recorder()

    async def serve(machine: Machine) -> str | None:
        """Returns why it had to end, if no signal was the cause."""
        async with contextlib.AsyncExitStack() as serving:
            try:
                abort = await serving.enter_async_context(
                    _gateway(machine, recorder, host, port, keys, engine_key, gateway_key, origins, store)
                )
            except OSError as error:
                return f"cannot listen on {host} port {port}: {error.strerror}. Try --port."
            async with asyncio.TaskGroup() as tasks:
                running = tasks.create_task(machine.run())
                while not stopping.is_set():
                    await changed.wait()
                    await asyncio.sleep(_SHOW_SECONDS)
                    changed.clear()
                    show(machine.overview())
                    if machine.hopeless:
                        break
                machine.close_logs()
                # Requests end first, so that the engines have none to drain.
                aborting = tasks.create_task(_once_set(hurrying, abort))
                await serving.aclose()
                aborting.cancel()
                running.cancel()
        return None if stopping.is_set() else "no model can be served"

    cards = [each.uuid for each in devices.values() if each.kind == "cuda"]
    with run_folder(state_dir, cards) as folder, store_file(state_dir) as store:
        gpus, platform = Gpus(devices, settings, state_dir), MemoryPlatform()
        async with Fleet.running(platform) as fleet:
            fleet.set_gateway_key(gateway_key)
            machine = Machine(gpus, fleet, platform, folder, changed.set, recorder.open, models)
            failure = await serve(machine)
    # It is raised only here, since the fleet's task group would wrap it.
    if failure:
        raise CannotStart(failure)


def _gateway(
    machine: Machine,
    recorder: Recorder,
    host: str,
    port: int,
    keys: list[Key],
    engine_key: str | None,
    gateway_key: bytes,
    origins: list[str],
    store: Path,
) -> contextlib.AbstractAsyncContextManager[Callable[[], None]]:
    def booked_gpus() -> list[GpuOverview]:
        return machine.overview().gpus

    collectors = [
        HealthMetrics(machine.gpus.gpus.values, machine.gpus.node_faults),
        GpuMetrics(booked_gpus),
        ModelMetrics(machine.directory.models.values),
    ]
    return gateway(
        machine.directory,
        host,
        port,
        keys=(lambda: keys) if keys else None,
        engine_key=engine_key,
        gateway_key=lambda: gateway_key,
        database=Database.sqlite(store),
        traces_endpoint=os.environ.get(ENDPOINT_VARIABLE),
        origins=origins,
        gpus=booked_gpus,
        recorder=recorder,
        routes=routes(machine, host),
        collectors=collectors,
        engine_metrics=True,
    )


async def _once_set(event: asyncio.Event, action: Callable[[], None]) -> None:
    await event.wait()
    action()
