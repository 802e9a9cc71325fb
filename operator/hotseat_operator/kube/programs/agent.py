"""`hotseat agent`: publishes this node's devices and their health, and attests the end of deleted Pods."""

import asyncio
import contextlib
import logging
import math
import time

from hotseat_operator.api.fields import seconds
from hotseat_operator.api.gpu_health import HealthSettings
from hotseat_operator.api.shared_gpu import NODE_LABEL, SharedGPU, gpu_labels, gpu_name, label_value
from hotseat_operator.health.devices import Device, cpu_device
from hotseat_operator.health.measured import MeasuredWatch
from hotseat_operator.kube.objects.gpu_status import apply_gpu_status
from hotseat_operator.kube.objects.heartbeats import heartbeat
from hotseat_operator.kube.programs.processes import without_processes
from hotseat_operator.kube.runtime.cache import ObjectCache
from hotseat_operator.kube.runtime.client import GPUS, LEASES, NODES, ApiError, Client, Object
from hotseat_operator.kube.runtime.side_ports import exporting
from hotseat_operator.kube.runtime.watch import watching

log = logging.getLogger(__name__)

_ROUND_SECONDS = 2.0
_BEATS_IN_A_TIMEOUT = 4
_FIELD_MANAGER = "hotseat-agent"
_METRICS_PORT = 8080


async def run_agent(node: str, namespace: str, cpu_sizes: list[int], settings: HealthSettings) -> None:
    async with Client.in_cluster() as client:
        agent = Agent(client, node, namespace, cpu_sizes, settings)
        await watching(client, [agent.cache], agent.run)


class Agent:
    """Owns one node's health watch, and the agent's fields in the status of that node's SharedGPUs.

    Each round of `_publish` writes whatever differs. Read `health/watch.py` next.
    """

    def __init__(
        self, client: Client, node: str, namespace: str, cpu_sizes: list[int], settings: HealthSettings
    ) -> None:
        self.cache = ObjectCache(GPUS, self._gpu_changed, labels=f"{NODE_LABEL}={label_value(node)}")
        self._client = client
        self._node = node
        self._namespace = namespace
        self._cpus = [cpu_device(node, index, size) for index, size in enumerate(cpu_sizes)]
        self._gpus: dict[str, SharedGPU] = {}
        self._due = asyncio.Event()
        self._watch = MeasuredWatch(settings, self._due.set)
        self._beat_seconds = seconds(settings.agent_timeout) / _BEATS_IN_A_TIMEOUT
        # When the last heartbeat was, and what it said.
        self._last_heartbeat: tuple[float, object] = (-math.inf, None)
        # Since when each departed Pod has had no process.
        self._quiet_since: dict[str, float] = {}

    async def run(self) -> None:
        async with exporting(self._watch.metrics, port=_METRICS_PORT), asyncio.TaskGroup() as tasks:
            if not self._cpus:
                tasks.create_task(self._watch.run(discover=True))
                await self._watch.until_probed()
            while True:
                self._due.clear()
                try:
                    await self._publish()
                except ApiError as error:
                    log.warning("cannot publish, and will try again: %s", error)
                    await asyncio.sleep(_ROUND_SECONDS)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(min(_ROUND_SECONDS, self._beat_seconds)):
                        await self._due.wait()

    def _gpu_changed(self, body: Object, gone: bool) -> None:
        gpu = SharedGPU.model_validate(body)
        before, status = self._gpus.pop(gpu.metadata.name, None), gpu.status
        self._due.set()
        if status.node not in ("", self._node):
            return
        if gone:
            self._watch.forget_if_absent(status.uuid)
            return
        self._gpus[gpu.metadata.name] = gpu
        if status.uuid and status.device_kind == "cuda" and not self._cpus:
            self._watch.adopt(Device.stored_in(status), status.health)
            self._watch.release(status.uuid, gpu.metadata.annotations)
        if before and before.status.suspicion != status.suspicion:
            self._watch.probe_now()

    async def _publish(self) -> None:
        devices = self._cpus or [watched.device for watched in self._watch.gpus.values()]
        names = {gpu_name(self._node, device.uuid): device for device in devices}
        for name in names.keys() - self._gpus.keys():
            self.cache.put(await self._create(name, names[name]))
        for name, gpu in list(self._gpus.items()):
            # A GPU that is no longer among the devices was left out by a change of the chart's pool.
            if gpu.status.uuid and name not in names and (body := self.cache.objects.get(name)):
                await self._client.delete(GPUS, body)
        ended = self._attest([uid for gpu in self._gpus.values() for uid in gpu.status.departed_pods])
        # They are written together, so that the breaker sees a node's faults as one burst.
        describing = [
            self._describe(self._gpus[name], names[name], ended) for name in names.keys() & self._gpus.keys()
        ]
        await asyncio.gather(*describing)
        await self._beat()

    async def _beat(self) -> None:
        """Renews the agent's Lease. It comes last, so it also says that the statuses are current."""
        (last, told), fault, census = self._last_heartbeat, self._watch.node_fault, self._watch.census
        if time.monotonic() >= last + self._beat_seconds or (fault, census) != told:
            lease = heartbeat(self._namespace, self._node, fault, await self._owners(), census)
            await self._client.apply(LEASES, lease, _FIELD_MANAGER)
            self._last_heartbeat = (time.monotonic(), (fault, census))

    def _attest(self, departed: list[str]) -> set[str]:
        """Returns the Pods that have had no process for two rounds.

        One is too few, since a kubelet that has yet to hear of the deletion restarts containers.
        """
        now = time.monotonic()
        self._quiet_since = {uid: self._quiet_since.get(uid, now) for uid in without_processes(departed)}
        return {uid for uid, since in self._quiet_since.items() if now >= since + _ROUND_SECONDS}

    async def _create(self, name: str, device: Device) -> Object:
        metadata = {"name": name, "labels": gpu_labels(self._node, device.product)}
        log.info("publishing %s: %s, %s", name, device.product, device.memory)
        return await self._client.apply(
            GPUS, {"metadata": metadata | {"ownerReferences": await self._owners()}}, _FIELD_MANAGER
        )

    async def _owners(self) -> list[Object]:
        node = await self._client.get(NODES, None, self._node)
        return [NODES.reference(self._node, node["metadata"]["uid"])] if node else []

    async def _describe(self, gpu: SharedGPU, device: Device, ended: set[str]) -> None:
        watched = self._watch.gpus.get(device.uuid)
        ours = device.facts(self._node) | {
            "health": watched.history.health.dump() if watched else None,
            "endedPods": [uid for uid in gpu.status.departed_pods if uid in ended],
        }
        if written := await apply_gpu_status(self._client, _FIELD_MANAGER, gpu, ours):
            self.cache.put(written)
