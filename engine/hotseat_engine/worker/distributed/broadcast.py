"""Keeps the ranks in step: rank 0 passes each call of its runner on, and the others make the same call."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any, NoReturn

import msgspec
import zmq
from torch import Tensor

from hotseat_engine.contract import Problem
from hotseat_engine.ipc.heartbeat import HeartbeatWriter, Phase
from hotseat_engine.ipc.messages import Resize, SetSleepLevel
from hotseat_engine.ipc.worker_setup import WorkerSetup
from hotseat_engine.memory.arena import OutOfMemory
from hotseat_engine.scheduler.batch import BlockCopy, DraftInput, ScheduledChunk
from hotseat_engine.worker.distributed.peers import Peers
from hotseat_engine.worker.runner import Runner
from hotseat_engine.worker.sampling.logits_processor import LogitsProcessor


class Run(msgspec.Struct, frozen=True, tag=True):
    chunks: list[ScheduledChunk]


class Draft(msgspec.Struct, frozen=True, tag=True):
    draft_inputs: list[DraftInput]


class Moves(msgspec.Struct, frozen=True, tag=True):
    moves: list[BlockCopy]


Call = Run | Draft | Moves | Resize | SetSleepLevel


class Leader(Runner):
    """Rank 0's runner. It alone picks tokens."""

    def __init__(self, setup: WorkerSetup, peers: Peers, address: str, heartbeat: HeartbeatWriter) -> None:
        self._followers = [_socket() for _ in range(1, peers.count)]
        for rank, socket in enumerate(self._followers, start=1):
            socket.setsockopt(zmq.IPC_FILTER_UID, os.geteuid())
            socket.bind(f"{address}-{rank}")
        super().__init__(setup, peers, heartbeat=heartbeat)

    def logits(
        self,
        chunks: list[ScheduledChunk],
        processors: Sequence[LogitsProcessor | None] = (),
        fed: Tensor | None = None,
    ) -> Tensor:
        self._relay(Run(chunks))
        return super().logits(chunks, processors, fed)

    def draft(self, draft_inputs: list[DraftInput]) -> list[list[int]]:
        self._relay(Draft(draft_inputs))
        return super().draft(draft_inputs)

    def move(self, moves: list[BlockCopy]) -> None:
        self._relay(Moves(moves))
        super().move(moves)

    def resize(self, grant: int) -> None:
        self._relay(Resize(grant))
        super().resize(grant)

    def set_sleep_level(self, level: int) -> Problem | None:
        self._relay(SetSleepLevel(level))
        return super().set_sleep_level(level)

    def _relay(self, call: Call) -> None:
        if self._followers:
            # Tables of blocks are arrays.
            data = msgspec.msgpack.encode(call, enc_hook=list)
            for socket in self._followers:
                socket.send(data)


def follow(setup: WorkerSetup, peers: Peers, address: str, heartbeat: HeartbeatWriter) -> NoReturn:
    """The life of every other rank. Its pulse counts only in the load: if it hangs later, so does rank 0."""
    socket = _socket()
    socket.connect(f"{address}-{peers.rank}")
    runner = Runner(setup, peers, heartbeat=heartbeat)
    heartbeat.enter(Phase.FIRST_STEPS)
    decoder: msgspec.msgpack.Decoder[Call] = msgspec.msgpack.Decoder(Call)
    while True:
        match decoder.decode(socket.recv()):
            case Run(chunks):
                runner.logits(chunks)
            case Draft(draft_inputs):
                runner.draft(draft_inputs)
            case Moves(moves):
                runner.move(moves)
            case Resize(grant):
                # Rank 0 has the same error, and chooses what to try next.
                with contextlib.suppress(OutOfMemory):
                    runner.resize(grant)
            case SetSleepLevel(level):
                runner.set_sleep_level(level)


def _socket() -> zmq.Socket[Any]:
    socket: zmq.Socket[Any] = zmq.Context.instance().socket(zmq.PAIR)
    socket.hwm = 0
    return socket
