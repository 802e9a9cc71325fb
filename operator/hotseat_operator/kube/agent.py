"""`hotseat agent`: publishes this node's devices as SharedGPUs, and attests that deleted Pods have ended."""

import asyncio
import contextlib
import logging
import signal

from hotseat_engine.contract import format_size
from hotseat_operator.api.conditions import Condition, find
from hotseat_operator.api.shared_gpu import NODE_LABEL, SharedGPU, gpu_labels, gpu_name, label_value
from hotseat_operator.health.devices import Device, ProbeFailed, cpu_device, list_gpus
from hotseat_operator.health.pods import without_processes
from hotseat_operator.kube.client import GPUS, NODES, ApiError, Client, Object
from hotseat_operator.kube.gpu_status import write_share

log = logging.getLogger(__name__)

_PROBE_SECONDS = 10.0
_PUBLISH_SECONDS = 2.0
_MANAGER = "hotseat-agent"
_OWN_FIELDS = ("node", "index", "uuid", "busId", "product", "deviceKind", "memory", "capacityBytes")


async def run_agent(node: str, cpu_sizes: list[int]) -> None:
    async with Client.in_cluster() as client:
        agent = Agent(client, node, cpu_sizes)
        running = asyncio.ensure_future(asyncio.gather(agent.probe(), agent.publish()))
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, running.cancel)
        with contextlib.suppress(asyncio.CancelledError):
            await running


class Agent:
    def __init__(self, client: Client, node: str, cpu_sizes: list[int]) -> None:
        self._client = client
        self._node = node
        self._on_cpu = bool(cpu_sizes)
        # None until nvidia-smi has answered.
        self._devices = [cpu_device(node, index, size) for index, size in enumerate(cpu_sizes)] or None
        # Those that had no process in the round before.
        self._quiet_pods: set[str] = set()

    async def probe(self) -> None:
        """A probe that fails says nothing of the GPUs, so what was known of them stands."""
        complaint = ""
        while not self._on_cpu:
            try:
                self._devices, complaint = await list_gpus(), ""
            except (ProbeFailed, OSError) as error:
                if complaint != (complaint := str(error)):
                    log.error(
                        "cannot list this node's GPUs; check the chart's gpu.injection values: %s", error
                    )
            await asyncio.sleep(_PROBE_SECONDS)

    async def publish(self) -> None:
        while True:
            try:
                await self._publish()
            except ApiError as error:
                log.warning("cannot publish, and will try again: %s", error)
            await asyncio.sleep(_PUBLISH_SECONDS)

    async def _publish(self) -> None:
        listing = await self._client.list(GPUS, labels=f"{NODE_LABEL}={label_value(self._node)}")
        bodies = {body["metadata"]["name"]: body for body in listing["items"]}
        devices = {gpu_name(self._node, device.uuid): device for device in self._devices or []}
        for name in devices.keys() - bodies.keys():
            bodies[name] = await self._create(name, devices[name])
        gpus = {name: SharedGPU.model_validate(body) for name, body in bodies.items()}
        ended = self._attest([uid for gpu in gpus.values() for uid in gpu.status.departed_pods])
        for name, gpu in gpus.items():
            if gpu.status.node not in ("", self._node):
                continue
            if name not in devices and gpu.status.device_kind == "cpu":
                await self._client.delete(GPUS, bodies[name])
            else:
                await self._describe(
                    gpu, devices.get(name), [uid for uid in gpu.status.departed_pods if uid in ended]
                )

    def _attest(self, departed: list[str]) -> set[str]:
        """Two rounds must agree: a kubelet that has yet to hear of the deletion restarts containers."""
        before, self._quiet_pods = self._quiet_pods, set(without_processes(departed))
        return before & self._quiet_pods

    async def _create(self, name: str, device: Device) -> Object:
        node = await self._client.get(NODES, None, self._node)
        owners = [NODES.reference(self._node, node["metadata"]["uid"])] if node else []
        metadata = {"name": name, "labels": gpu_labels(self._node, device.product), "ownerReferences": owners}
        log.info("publishing %s: %s, %s", name, device.product, format_size(device.memory))
        return await self._client.apply(GPUS, {"metadata": metadata}, _MANAGER)

    async def _describe(self, gpu: SharedGPU, device: Device | None, ended: list[str]) -> None:
        written, before = gpu.status.dump(), find(gpu.status.conditions, "Healthy")
        facts = self._facts(device) if device else {field: written.get(field) for field in _OWN_FIELDS}
        if device:
            healthy, remedy = Condition.of("Healthy", True, "Present", "the node lists it"), None
        elif self._devices is None and before:
            healthy, remedy = before, gpu.status.remedy
        else:
            healthy = Condition.of("Healthy", False, "Missing", "the node does not list it")
            remedy = "Run nvidia-smi on the node. If the GPU was taken out for good, delete this SharedGPU."
        await write_share(
            self._client, _MANAGER, gpu, facts | {"remedy": remedy, "endedPods": ended}, healthy
        )

    def _facts(self, device: Device) -> Object:
        values = (self._node, device.index, device.uuid, device.bus_id, device.product, device.kind)
        return dict(zip(_OWN_FIELDS, (*values, format_size(device.memory), device.capacity), strict=True))
