"""Nodes that exist only in the API server. This plays their kubelets and agents."""

import asyncio
import ipaddress
import json
import ssl
from pathlib import Path

import aiohttp
import msgspec

from e2e.standins.light_engines import FOOTPRINT, GiB, LightEngine
from hotseat_engine.contract import DIGEST_VARIABLE, PROTOCOL, ModelSize, Sizing
from hotseat_operator.api.shared_gpu import gpu_labels, gpu_name
from hotseat_operator.health.devices import Census
from hotseat_operator.kube.objects import labels
from hotseat_operator.kube.objects.heartbeats import heartbeat
from hotseat_operator.kube.runtime.client import GPUS, LEASES, NODES, PODS, Kind, lease_time

ADDRESSES = ipaddress.ip_network("10.245.0.0/16")
SELECTOR = {"hollow": "yes"}
GPUS_EACH = 8
_READY = [{"type": "Ready", "status": "True"}, {"type": "PodScheduled", "status": "True"}]
_SIZING = msgspec.json.encode(
    Sizing(PROTOCOL, ModelSize("llama", "bfloat16", None, FOOTPRINT, FOOTPRINT))
).decode()


def api_session(pki: Path, server: str) -> aiohttp.ClientSession:
    trust = ssl.create_default_context(cafile=pki / "ca.crt")
    trust.load_cert_chain(pki / "admin.crt", pki / "admin.key")
    connector = aiohttp.TCPConnector(ssl=trust, limit=12)
    return aiohttp.ClientSession(
        server, connector=connector, timeout=aiohttp.ClientTimeout(), read_bufsize=2**20
    )


async def apply(api: aiohttp.ClientSession, kind: Kind, body: dict, part: str = "") -> None:
    data = json.dumps({"apiVersion": kind.api_version, "kind": kind.name} | body)
    headers, query = (
        {"Content-Type": "application/apply-patch+yaml"},
        {"fieldManager": "hollow", "force": "true"},
    )
    async with api.patch(kind.path_of(body) + part, data=data, headers=headers, params=query) as answer:
        assert answer.ok, await answer.text()


async def events(api: aiohttp.ClientSession, path: str):
    async with api.get(path, params={"watch": "1"}, raise_for_status=True) as answer:
        async for line in answer.content:
            yield json.loads(line)


def _uuid(node: str, slot: int) -> str:
    return f"GPU-{slot:08x}-{node.encode().hex()}"


class HollowNodes:
    def __init__(self, api: aiohttp.ClientSession, count: int, namespace: str) -> None:
        self.engines: dict[str, LightEngine] = {}
        self._api = api
        self._names = [f"hollow-{index}" for index in range(count)]
        self._namespace = namespace
        self._addresses = ADDRESSES.hosts()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for name in self._names:
                tasks.create_task(self._be_node(name))
            started = set()
            async for event in events(self._api, PODS.path(None)):
                pod, uid = event["object"], event["object"]["metadata"]["uid"]
                if pod["spec"].get("nodeName") not in self._names or event["type"] == "DELETED":
                    continue
                if pod["metadata"].get("deletionGracePeriodSeconds"):
                    tasks.create_task(self._end(pod))
                elif uid not in started:
                    started.add(uid)
                    tasks.create_task(self._set_status(pod, self._status(pod)))

    async def _be_node(self, name: str) -> None:
        room = {"cpu": "128", "memory": "8Ti", "pods": "250", "nvidia.com/gpu": str(GPUS_EACH)}
        await apply(self._api, NODES, {"metadata": {"name": name, "labels": SELECTOR}})
        status = {"capacity": room, "allocatable": room, "conditions": _READY[:1]}
        await apply(self._api, NODES, {"metadata": {"name": name}, "status": status}, "/status")
        for slot in range(GPUS_EACH):
            metadata = {"name": gpu_name(name, _uuid(name, slot)), "labels": gpu_labels(name, "hollow")}
            facts = {"node": name, "index": slot, "uuid": _uuid(name, slot), "capacityBytes": 79 * GiB}
            await apply(self._api, GPUS, {"metadata": metadata})
            await apply(self._api, GPUS, {"metadata": metadata, "status": facts}, "/status")
        while True:
            alive = {
                "metadata": {"namespace": "kube-node-lease", "name": name},
                "spec": {"renewTime": lease_time()},
            }
            await apply(self._api, LEASES, alive)
            await apply(self._api, LEASES, heartbeat(self._namespace, name, None, [], Census(GPUS_EACH, 0)))
            await asyncio.sleep(8)

    def _status(self, pod: dict) -> dict:
        def ended(container: str, message: str) -> list[dict]:
            state = {"terminated": {"exitCode": 0, "message": message}}
            return [
                {
                    "name": container,
                    "state": state,
                    "ready": False,
                    "restartCount": 0,
                    "image": "-",
                    "imageID": "",
                }
            ]

        role, running = labels.label(pod, labels.ROLE), {"phase": "Running", "conditions": _READY}
        if role == "sizing":
            return {"phase": "Succeeded", "containerStatuses": ended("engine", _SIZING)}
        if role == "reservation":
            slot = int(pod["metadata"]["name"].split("-")[2])
            return running | {"initContainerStatuses": ended("ask", _uuid(pod["spec"]["nodeName"], slot))}
        if role != "engine":
            return running
        address, env = str(next(self._addresses)), pod["spec"]["containers"][0]["env"]
        digest = next(each["value"] for each in env if each["name"] == DIGEST_VARIABLE)
        self.engines[address] = LightEngine(labels.gpus(pod)[0], digest)
        return running | {"podIP": address}

    async def _set_status(self, pod: dict, status: dict) -> None:
        headers = {"Content-Type": "application/merge-patch+json"}
        data = json.dumps({"status": status})
        async with self._api.patch(f"{PODS.path_of(pod)}/status", data=data, headers=headers) as answer:
            assert answer.ok or answer.status == 404, await answer.text()

    async def _end(self, pod: dict) -> None:
        self.engines.pop(pod["status"].get("podIP"), None)
        if pod["status"]["phase"] != "Succeeded":
            await self._set_status(pod, {"phase": "Succeeded"})
        async with self._api.delete(PODS.path_of(pod), json={"gracePeriodSeconds": 0}) as answer:
            await answer.read()
