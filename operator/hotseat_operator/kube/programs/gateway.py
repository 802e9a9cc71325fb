"""`hotseat gateway` in a cluster: it follows the ModelDeployments, the SharedGPUs and the namespaces."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from hotseat_operator.api.shared_gpu import SharedGPU
from hotseat_operator.api.views.overview import GpuOverview
from hotseat_operator.gateway.directory import Directory
from hotseat_operator.gateway.http.shutdown import GracefulShutdown
from hotseat_operator.gateway.keys import FolderKeys
from hotseat_operator.gateway.record import Recorder
from hotseat_operator.gateway.server import gateway
from hotseat_operator.kube.objects import labels
from hotseat_operator.kube.objects.gateway_key import GatewayKey
from hotseat_operator.kube.objects.stored import parse_model
from hotseat_operator.kube.objects.wakes import WakeSender
from hotseat_operator.kube.runtime.cache import ObjectCache, key_of
from hotseat_operator.kube.runtime.client import (
    ENDPOINT_SLICES,
    GPUS,
    MODELS,
    NAMESPACES,
    ApiError,
    Client,
    Object,
)
from hotseat_operator.kube.runtime.election import LeaderWatch
from hotseat_operator.kube.runtime.side_ports import exporting
from hotseat_operator.kube.runtime.watch import watching
from hotseat_operator.store.database import Database

log = logging.getLogger(__name__)

_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
# This allows for a change of leader, and for thousands of slices to be written.
_UNROUTED_SECONDS = 90.0


class Follower:
    """Owns the gateway's caches, and keeps its directory of models and its list of GPUs current."""

    def __init__(self, watched: Iterable[str] = (), wake: Callable[[str], None] = lambda key: None) -> None:
        self.directory = Directory(wake)
        self.caches = [
            ObjectCache(NAMESPACES, lambda body, gone: self.directory.namespaces.add(key_of(body))),
            ObjectCache(MODELS, self._model_changed, namespaces=watched),
            ObjectCache(GPUS, self._gpu_changed),
        ]
        self._gpus: dict[str, GpuOverview] = {}

    def gpus(self) -> list[GpuOverview]:
        return [gpu for _, gpu in sorted(self._gpus.items())]

    def _model_changed(self, body: Object, gone: bool) -> None:
        if not gone and (model := parse_model(body)):
            self.directory.put(model)
        else:
            self.directory.remove(key_of(body))

    def _gpu_changed(self, body: Object, gone: bool) -> None:
        if gone:
            self._gpus.pop(key_of(body), None)
        elif (gpu := SharedGPU.model_validate(body)).status.uuid:
            self._gpus[key_of(body)] = GpuOverview.of(gpu)


async def run_gateway(
    port: int,
    metrics_port: int,
    key_folder: Path | None,
    watched: list[str],
    origins: list[str],
    database_url_file: Path | None,
    traces_endpoint: str | None,
) -> None:
    recorder, keys = Recorder(), FolderKeys(key_folder) if key_folder else None
    database = Database.postgresql(database_url_file.read_bytes) if database_url_file else None
    shutdown = GracefulShutdown()
    async with Client.in_cluster() as client, contextlib.AsyncExitStack() as serving:
        namespace = _OWN_NAMESPACE.read_text().strip()
        wakes, gateway_key = WakeSender(client, namespace), GatewayKey(client, namespace)
        follower, leader = Follower(watched, wakes.wake), LeaderWatch(client, namespace)

        async def serve() -> None:
            await serving.enter_async_context(exporting(recorder.metrics, port=metrics_port))
            await serving.enter_async_context(
                gateway(
                    follower.directory,
                    "",
                    port,
                    keys=keys,
                    gateway_key=lambda: gateway_key.key,
                    database=database,
                    traces_endpoint=traces_endpoint,
                    origins=origins,
                    gpus=follower.gpus,
                    warning=lambda: leader.warning,
                    recorder=recorder,
                    shutdown=shutdown,
                )
            )
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(wakes.run())
                tasks.create_task(leader.run())
                if keys:
                    tasks.create_task(gateway_key.follow())

        async def leave() -> None:
            if any(model.status.gateway_port for model in follower.directory.models.values()):
                await until_unrouted(client, watched, os.uname().nodename)
            await shutdown.drain(recorder.open)

        # A request may be waiting for a replica that is leaving too, so the watches go on through the drain.
        await watching(client, follower.caches, serve, leave)


async def until_unrouted(client: Client, watched: Sequence[str], pod: str) -> None:
    """Returns once the operator has taken this Pod out of the models' own Services, or has had its time."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_UNROUTED_SECONDS):
            for namespace in watched or [""]:
                try:
                    while await client.has_any(ENDPOINT_SLICES, namespace, labels.GATEWAY_PREFIX + pod):
                        await asyncio.sleep(1)
                except ApiError as error:
                    log.warning("cannot tell whether a model's Service still leads here: %s", error)
