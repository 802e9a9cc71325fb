"""A real front in this process, with a gateway before it. A script answers in the place of its worker."""

import asyncio
import contextlib
import os
import signal
import socket
from dataclasses import dataclass, field

import aiohttp
import numpy as np

from hotseat_engine.front.http.server import Server
from hotseat_engine.front.prepare import prepare
from hotseat_engine.front.replica import Replica
from hotseat_engine.ipc.messages import Generate, Pool, Pooled, Token
from hotseat_operator.api.model_deployment import ReplicaStatus
from hotseat_operator.gateway.accounts.key_lines import Key
from hotseat_operator.gateway.directory import Directory
from hotseat_operator.gateway.server import gateway
from tests.engine.worker.inprocess import options_of
from tests.operator.resources import model
from tests.processes import free_port

NAMES = ["m", "/models/m/"]


@dataclass
class Doors:
    """The two ways to reach one replica: `engine` is its own port, and `gateway` is the gateway's."""

    replica: Replica
    engine: int
    gateway: int
    server: Server
    directory: Directory
    # What a pooling model's worker has been asked, and how many texts of a request it answers.
    pools: list[Pool] = field(default_factory=list)
    most_rows: int | None = None

    def publish(self, *ports, task=None):
        """Tells the gateway of the replicas on these ports, the first of which it will prefer."""
        replicas = [
            ReplicaStatus(pod=f"m-{port}", gpus=[], state=state, url=f"http://127.0.0.1:{port}")
            for port, state in zip(ports, ("Awake", "Asleep"), strict=False)
        ]
        served = model(servedNames=NAMES)
        status = served.status.model_copy(update={"replicas": replicas, "task": task})
        self.directory.put(served.model_copy(update={"status": status}))

    def answer(self, message):
        if isinstance(message, Generate):
            answer = [Token(message.request_id, 64, "length", 0)]
            asyncio.get_running_loop().call_soon(self.replica.journal.record, answer)
        elif isinstance(message, Pool):
            self.pools.append(message)
            self._step(message.request_id, np.frombuffer(message.texts.lengths, np.int32)[: self.most_rows])

    def _step(self, request, lengths):
        """Answers 1,000 texts in each turn of the event loop."""
        if len(lengths):
            spec, soon = self.replica.prepared.setup.spec, asyncio.get_running_loop().call_soon
            rows = rows_for(lengths[:1000], spec.pooler.width(spec.hidden_size))
            soon(self.replica.journal.record_pooled, [Pooled(request, len(rows), rows.tobytes(), 0)])
            soon(self._step, request, lengths[1000:])

    async def post(self, path, port=None, **body):
        """The status and the JSON, from the gateway unless a port is given."""
        url = f"http://127.0.0.1:{port or self.gateway}{path}"
        async with aiohttp.request("POST", url, json=body) as answer:
            return answer.status, await answer.json()

    async def refusal(self, path, **body):
        """The error of a 400, which is the same from the engine and from the gateway."""
        answers = [await self.post(path, port, **body) for port in (self.engine, self.gateway)]
        assert answers[0] == answers[1]
        assert answers[0][0] == 400, answers[0]
        return answers[0][1]["error"]


def rows_for(lengths, width):
    """The scripted result for texts of these lengths. A score's logit is the length less 10."""
    rows = np.add.outer(lengths, np.arange(width) - 10).astype(np.float32)
    return rows / np.linalg.norm(rows, axis=1, keepdims=True) if width > 1 else rows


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

    listener = socket.create_server(("127.0.0.1", 0))
    server, directory = Server(replica, listener), Directory()
    both = Doors(replica, listener.getsockname()[1], free_port(), server, directory)
    replica.journal.connect(both.answer)
    both.publish(both.engine)
    settings = {"origins": options.allowed_origins}
    for key in options.api_key or []:
        settings |= {"keys": lambda key=key: [Key.parse(key.encode())], "engine_key": key}
    serving = asyncio.create_task(server.serve(sockets=[]))
    try:
        async with gateway(directory, "127.0.0.1", both.gateway, **settings):
            yield both
    finally:
        server.drain(signal.SIGTERM)
        await serving
