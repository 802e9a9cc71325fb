"""A kubelet device plug-in that offers the stand-in GPUs as NVIDIA's does, and keeps the node's CDI specs.

usage: device_plugin.py NODE_FOLDER
"""

import json
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import cdi
import gpus
import grpc

RESOURCE = "nvidia.com/gpu"
SOCKET = Path("/var/lib/kubelet/device-plugins/standin.sock")
POLL_SECONDS = 0.2

messages, services = grpc.protos_and_services("device_plugin.proto")


class DevicePlugin(services.DevicePluginServicer):
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def node(self) -> dict[str, Any]:
        return json.loads((self.folder / "gpus" / "gpus.json").read_text())

    def GetDevicePluginOptions(self, request: Any, context: grpc.ServicerContext) -> Any:
        return messages.DevicePluginOptions()

    def ListAndWatch(self, request: Any, context: grpc.ServicerContext) -> Iterator[Any]:
        offered = None
        while context.is_active():
            node = self.node()
            if (now := (gpus.advertised(node), node["stack"])) != offered:
                minors = {_uuid(id): minor for id, minor in gpus.advertised(node).items()}
                cdi.write_specs(minors if node["stack"] in gpus.WITH_CDI else None, self.folder)
                yield messages.ListAndWatchResponse(
                    devices=[{"id": id, "health": "Healthy"} for id in gpus.advertised(node)]
                )
                offered = now
            time.sleep(POLL_SECONDS)

    def Allocate(self, request: Any, context: grpc.ServicerContext) -> Any:
        response, stack = messages.AllocateResponse(), self.node()["stack"]
        for container in request.container_requests:
            uuids = list(dict.fromkeys(map(_uuid, container.devices_ids)))
            response.container_responses.add(**_allocation(stack, uuids))
        return response


def _uuid(device_id: str) -> str:
    return device_id.partition("::")[0]


def _allocation(stack: str, uuids: list[str]) -> dict[str, Any]:
    """By the plug-in's device list strategy: `cdi-cri`, `volume-mounts` or `envvar`."""
    if stack in gpus.WITH_CDI:
        return {"cdi_devices": [{"name": f"{cdi.DEVICE_KIND}={uuid}"} for uuid in uuids]}
    if stack == "bottlerocket":
        root = "/var/run/nvidia-container-devices"
        mounts = [{"container_path": f"{root}/{uuid}", "host_path": "/dev/null"} for uuid in uuids]
        return {"envs": {"NVIDIA_VISIBLE_DEVICES": root}, "mounts": mounts}
    return {"envs": {"NVIDIA_VISIBLE_DEVICES": ",".join(uuids)}}


def serve(plugin: DevicePlugin) -> None:
    """Registers, and serves until kubelet removes the socket, as it does whenever it starts."""
    kubelet = SOCKET.with_name("kubelet.sock")
    while not kubelet.exists():
        time.sleep(POLL_SECONDS)
    server = grpc.server(ThreadPoolExecutor())
    services.add_DevicePluginServicer_to_server(plugin, server)
    server.add_insecure_port(f"unix:{SOCKET}")
    server.start()
    # Go's server refuses the authority that Python derives from a socket's path.
    with grpc.insecure_channel(f"unix:{kubelet}", [("grpc.default_authority", "localhost")]) as channel:
        request = messages.RegisterRequest(version="v1beta1", endpoint=SOCKET.name, resource_name=RESOURCE)
        services.RegistrationStub(channel).Register(request, wait_for_ready=True)
    while SOCKET.exists():
        time.sleep(POLL_SECONDS)
    server.stop(grace=None).wait()


if __name__ == "__main__":
    while True:
        serve(DevicePlugin(Path(sys.argv[1])))
