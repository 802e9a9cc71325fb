"""A real front in this process, with a gateway before it. A script answers in the place of its worker."""

import asyncio
import contextlib
import os
import signal
import socket
from dataclasses import dataclass

from hotseat_engine.front.http.server import Server
from hotseat_engine.front.prepare import prepare
from hotseat_engine.front.replica import Replica
from hotseat_engine.ipc.messages import Generate, Token
from hotseat_operator.api.model_deployment import ReplicaStatus
from hotseat_operator.gateway.directory import Directory
from hotseat_operator.gateway.keys import Key
from hotseat_operator.gateway.server import gateway
from tests.engine.worker.inprocess import options_of
from tests.operator.resources import model
from tests.processes import free_port

NAMES = ["m", "/models/m/"]


@dataclass
class Doors:
    replica: Replica
    engine: int
    gateway: int


@contextlib.contextmanager
def prepared_model(folder, *flags):
    prepared = prepare(options_of(folder, "--device=cpu:1Gi", *flags), [7], print)
    yield prepared
    os.close(prepared.setup.vocabulary_fd)


@contextlib.asynccontextmanager
async def doors(prepared, state_dir, *flags):
    """The gateway has the key and the origins that the flags give the engine."""
    options = options_of("m", f"--state-dir={state_dir}", *flags, "--served-model-name", *NAMES)
    replica = Replica(options)
    replica.prepared = prepared

    def worker(message):
        if isinstance(message, Generate):
            answer = [Token(message.request_id, 64, "length", 0)]
            asyncio.get_running_loop().call_soon(replica.journal.record, answer)

    replica.journal.connect(worker)
    listener, directory, served = (
        socket.create_server(("127.0.0.1", 0)),
        Directory(),
        model(servedNames=NAMES),
    )
    both = Doors(replica, listener.getsockname()[1], free_port())
    replicas = [ReplicaStatus(pod="m-0", gpus=[], state="Awake", url=f"http://127.0.0.1:{both.engine}")]
    directory.put(
        served.model_copy(update={"status": served.status.model_copy(update={"replicas": replicas})})
    )
    settings = {"origins": options.allowed_origins}
    for key in options.api_key or []:
        settings |= {"keys": lambda key=key: [Key.parse(key.encode())], "engine_key": key}
    server = Server(replica, listener)
    serving = asyncio.create_task(server.serve(sockets=[]))
    try:
        async with gateway(directory, "127.0.0.1", both.gateway, **settings):
            yield both
    finally:
        server.drain(signal.SIGTERM)
        await serving
