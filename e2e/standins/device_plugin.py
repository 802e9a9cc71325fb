"""A kubelet device plug-in that offers the stand-in GPUs as nvidia.com/gpu, and keeps their CDI spec.

usage: device_plugin.py GPUS_JSON NVIDIA_SMI
"""

import json
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import cdi
import grpc

SOCKET = Path("/var/lib/kubelet/device-plugins/standin.sock")
POLL_SECONDS = 0.2

messages, services = grpc.protos_and_services("device_plugin.proto")


class DevicePlugin(services.DevicePluginServicer):
    def __init__(self, file: Path, nvidia_smi: Path) -> None:
        self.file = file
        self.nvidia_smi = nvidia_smi

    def node(self) -> dict[str, Any]:
        return json.loads(self.file.read_text())

    def GetDevicePluginOptions(self, request: Any, context: grpc.ServicerContext) -> Any:
        return messages.DevicePluginOptions()

    def ListAndWatch(self, request: Any, context: grpc.ServicerContext) -> Iterator[Any]:
        offered = None
        while context.is_active():
            minors = {gpu["uuid"]: gpu["minor"] for gpu in self.node()["gpus"]}
            if minors != offered:
                cdi.write_spec(minors, self.file.parent, self.nvidia_smi)
                yield messages.ListAndWatchResponse(
                    devices=[{"id": id, "health": "Healthy"} for id in minors]
                )
                offered = minors
            time.sleep(POLL_SECONDS)

    def Allocate(self, request: Any, context: grpc.ServicerContext) -> Any:
        response = messages.AllocateResponse()
        for container in request.container_requests:
            uuids = container.devices_ids
            response.container_responses.add(
                envs={"NVIDIA_VISIBLE_DEVICES": ",".join(uuids)},
                cdi_devices=[{"name": f"{cdi.KIND}={uuid}"} for uuid in uuids if self.node()["cdi"]],
            )
        return response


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
        request = messages.RegisterRequest(version="v1beta1", endpoint=SOCKET.name, resource_name=cdi.KIND)
        services.RegistrationStub(channel).Register(request, wait_for_ready=True)
    while SOCKET.exists():
        time.sleep(POLL_SECONDS)
    server.stop(grace=None).wait()


if __name__ == "__main__":
    while True:
        serve(DevicePlugin(Path(sys.argv[1]), Path(sys.argv[2])))
