"""Keeps the ranks in step: rank 0 passes each call of its runner on, and the others make the same call."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any, NoReturn

import msgspec
import zmq
from torch import Tensor

from hotseat_engine.contract import Problem
from hotseat_engine.ipc.heartbeat import Heart, Phase
from hotseat_engine.ipc.messages import Resize, Shelve
from hotseat_engine.ipc.worker_setup import Setup
from hotseat_engine.memory.arena import OutOfMemory
from hotseat_engine.scheduler.batch import Move, Piece, Stretch
from hotseat_engine.worker.distributed.peers import Peers
from hotseat_engine.worker.runner import Runner
from hotseat_engine.worker.sampling.logits_processor import Guide


class Run(msgspec.Struct, frozen=True, tag=True):
    pieces: list[Piece]


class Draft(msgspec.Struct, frozen=True, tag=True):
    stretches: list[Stretch]


class Moves(msgspec.Struct, frozen=True, tag=True):
    moves: list[Move]


Call = Run | Draft | Moves | Resize | Shelve


class Leader(Runner):
    """Rank 0's runner. It alone picks tokens."""

    def __init__(self, setup: Setup, peers: Peers, address: str, heart: Heart) -> None:
        self._followers = [_socket() for _ in range(1, peers.count)]
        for rank, socket in enumerate(self._followers, start=1):
            socket.setsockopt(zmq.IPC_FILTER_UID, os.geteuid())
            socket.bind(f"{address}-{rank}")
        super().__init__(setup, peers, heart=heart)

    def logits(
        self, pieces: list[Piece], guides: Sequence[Guide | None] = (), fed: Tensor | None = None
    ) -> Tensor:
        self._relay(Run(pieces))
        return super().logits(pieces, guides, fed)

    def draft(self, stretches: list[Stretch]) -> list[list[int]]:
        self._relay(Draft(stretches))
        return super().draft(stretches)

    def move(self, moves: list[Move]) -> None:
        self._relay(Moves(moves))
        super().move(moves)

    def resize(self, grant: int) -> None:
        self._relay(Resize(grant))
        super().resize(grant)

    def shelve(self, level: int) -> Problem | None:
        self._relay(Shelve(level))
        return super().shelve(level)

    def _relay(self, call: Call) -> None:
        if self._followers:
            # Tables of blocks are arrays.
            data = msgspec.msgpack.encode(call, enc_hook=list)
            for socket in self._followers:
                socket.send(data)


def follow(setup: Setup, peers: Peers, address: str, heart: Heart) -> NoReturn:
    """The life of every other rank. Its pulse counts only in the load: if it hangs later, so does rank 0."""
    socket = _socket()
    socket.connect(f"{address}-{peers.rank}")
    runner = Runner(setup, peers, heart=heart)
    heart.enter(Phase.FIRST_STEPS)
    decoder: msgspec.msgpack.Decoder[Call] = msgspec.msgpack.Decoder(Call)
    while True:
        match decoder.decode(socket.recv()):
            case Run(pieces):
                runner.logits(pieces)
            case Draft(stretches):
                runner.draft(stretches)
            case Moves(moves):
                runner.move(moves)
            case Resize(grant):
                # Rank 0 has the same error, and chooses what to try next.
                with contextlib.suppress(OutOfMemory):
                    runner.resize(grant)
            case Shelve(level):
                runner.shelve(level)


def _socket() -> zmq.Socket[Any]:
    socket: zmq.Socket[Any] = zmq.Context.instance().socket(zmq.PAIR)
    socket.hwm = 0
    return socket
