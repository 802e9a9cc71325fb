"""The step loop: take orders, schedule, run, report."""

from typing import Any

import msgspec
import zmq

from hotseat_engine.contract import Problem, format_size
from hotseat_engine.core.messages import (
    Abort,
    Generate,
    Load,
    Loaded,
    Resize,
    Resized,
    Stepped,
    ToFront,
    ToWorker,
)
from hotseat_engine.core.scheduler import Scheduler
from hotseat_engine.memory.arena import OutOfMemory
from hotseat_engine.worker.runner import Runner


class Loop:
    def __init__(self, socket: zmq.Socket[Any]) -> None:
        self._socket = socket
        self._decoder: msgspec.msgpack.Decoder[ToWorker] = msgspec.msgpack.Decoder(ToWorker)
        self._setup = setup = msgspec.msgpack.decode(socket.recv(), type=Load).setup
        self._runner = Runner(setup)
        self._grant = self._runner.footprint.minimum
        self._scheduler = Scheduler(
            block_size=setup.footprint.block_size,
            max_num_seqs=setup.footprint.max_num_seqs,
            max_batch_tokens=setup.max_batch_tokens,
            prefix_caching=setup.prefix_caching,
        )
        self._send(Loaded(self._runner.footprint, self._runner.problem))

    def run(self) -> None:
        while True:
            while self._socket.poll(0):
                self._obey()
            batch = self._scheduler.schedule()
            picked = self._runner.run([piece for _, piece in batch]) if batch else []
            self._send(Stepped(self._scheduler.record(batch, picked), self._scheduler.stats()))
            if not batch:
                self._obey()

    def _obey(self) -> None:
        match self._decoder.decode(self._socket.recv()):
            case Generate() as order:
                self._scheduler.add(order)
            case Abort(request):
                self._scheduler.remove(request)
            case Resize(grant):
                self._send(self._resize(grant))

    def _resize(self, grant: int) -> Resized:
        # The scheduler lets go of blocks before they are unmapped, and learns of them after they are mapped.
        self._scheduler.resize(min(self._blocks(grant), self._scheduler.pool.size))
        problem = None
        try:
            self._runner.resize(grant)
            self._grant = grant
        except OutOfMemory as error:
            message = f"could not fill a grant of {format_size(grant)}: {error}"
            problem = Problem("OutOfMemory", message, transient=True)
        self._scheduler.resize(self._blocks(self._grant))
        return Resized(self._grant, problem)

    def _blocks(self, grant: int) -> int:
        blocks = self._runner.footprint.blocks(grant)
        return blocks if self._setup.max_blocks is None else min(blocks, 1 + self._setup.max_blocks)

    def _send(self, message: ToFront) -> None:
        self._socket.send(msgspec.msgpack.encode(message))
