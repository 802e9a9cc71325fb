"""What a worker is doing, kept in a file in memory that its front can read even after it has died.

A message would not do: the last one is lost with the process that had yet to send it.
"""

import itertools
import os
from typing import Literal

import msgspec

# An idle worker beats this often, and its front looks as often.
BEAT_SECONDS = 0.25
Doing = Literal["loading", "idle", "resizing", "stepping"]


class Pulse(msgspec.Struct, frozen=True, array_like=True):
    # Rises with every beat.
    count: int = 0
    doing: Doing = "loading"
    # The step's requests, how many prompt tokens it computes, and its longest sequence.
    requests: list[int] = []
    prefill_tokens: int = 0
    longest: int = 0


class Heart:
    """The worker's end."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._beats = itertools.count(1)

    def beat(
        self, doing: Doing, requests: list[int] | None = None, prefill_tokens: int = 0, longest: int = 0
    ) -> None:
        write_pulse(
            self._descriptor, Pulse(next(self._beats), doing, requests or [], prefill_tokens, longest)
        )


def write_pulse(descriptor: int, pulse: Pulse) -> None:
    data = msgspec.msgpack.encode(pulse)
    os.pwrite(descriptor, len(data).to_bytes(4) + data, 0)


def read_pulse(descriptor: int) -> Pulse | None:
    """None if it was caught in the middle of a write."""
    data = os.pread(descriptor, os.fstat(descriptor).st_size, 0)
    try:
        return msgspec.msgpack.decode(data[4 : 4 + int.from_bytes(data[:4])], type=Pulse)
    except msgspec.DecodeError:
        return None
