"""Carries the calls of rank 0's runner to the other ranks, which make the same calls in the same order."""

import os
from array import array
from typing import Any

import msgspec
import zmq

from hotseat_engine.ipc.messages import Resize, SetSleepLevel, StoredAdapter
from hotseat_engine.scheduler.batch import BlockCopy, DraftInput, ScheduledChunk, TowerLayer
from hotseat_engine.scheduler.sequence import block_table
from hotseat_engine.scheduler.text_queue import TextBatch


class Forward(msgspec.Struct, frozen=True, tag=True):
    chunks: list[ScheduledChunk]
    # How many of the first chunks get their token from rank 0's device.
    fed: int


class Draft(msgspec.Struct, frozen=True, tag=True):
    draft_inputs: list[DraftInput]


class RunTower(msgspec.Struct, frozen=True, tag=True):
    layer: TowerLayer


class ParkTile(msgspec.Struct, frozen=True, tag=True):
    pass


class DropFeatures(msgspec.Struct, frozen=True, tag=True):
    keys: list[bytes]


class CopyBlocks(msgspec.Struct, frozen=True, tag=True):
    copies: list[BlockCopy]


class LoadAdapter(msgspec.Struct, frozen=True, tag=True):
    adapter: StoredAdapter
    slot: int


class PoolTexts(msgspec.Struct, frozen=True, tag=True):
    batch: TextBatch
    # The range of the layers to run.
    start: int
    stop: int


Call = (
    PoolTexts
    | Forward
    | Draft
    | RunTower
    | ParkTile
    | DropFeatures
    | CopyBlocks
    | LoadAdapter
    | Resize
    | SetSleepLevel
)


class Broadcaster:
    """Rank 0's end. It owns a socket to each other rank, which only this user's processes can connect to."""

    def __init__(self, address: str, ranks: int) -> None:
        self._sockets = [_socket() for _ in range(1, ranks)]
        for rank, socket in enumerate(self._sockets, start=1):
            socket.setsockopt(zmq.IPC_FILTER_UID, os.geteuid())
            socket.bind(f"{address}-{rank}")

    def send(self, call: Call) -> None:
        data = msgspec.msgpack.encode(call, enc_hook=_table_as_bytes)
        for socket in self._sockets:
            socket.send(data)


class Receiver:
    """The end of one other rank."""

    def __init__(self, address: str, rank: int) -> None:
        self._socket = _socket()
        self._socket.connect(f"{address}-{rank}")
        self._decoder: msgspec.msgpack.Decoder[Call] = msgspec.msgpack.Decoder(Call, ext_hook=_table_of)

    def poll(self, seconds: float) -> bool:
        """Returns whether a call has come within this time."""
        return bool(self._socket.poll(int(seconds * 1000)))

    def receive(self) -> Call:
        return self._decoder.decode(self._socket.recv())


def _table_as_bytes(table: "array[int]") -> msgspec.msgpack.Ext:
    """Block tables are most of a step's call. As bytes, they need no Python object for each block."""
    return msgspec.msgpack.Ext(0, table.tobytes())


def _table_of(_code: int, data: memoryview) -> "array[int]":
    table = block_table()
    table.frombytes(data)
    return table


def _socket() -> zmq.Socket[Any]:
    socket: zmq.Socket[Any] = zmq.Context.instance().socket(zmq.PAIR)
    socket.hwm = 0
    return socket
