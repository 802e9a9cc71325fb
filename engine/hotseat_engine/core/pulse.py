"""What a worker is doing, kept in a file in memory that its front can read even after it has died.

A message would not do: the last one is lost with the process that had yet to send it.
"""

import os
from typing import Literal

import msgspec

# An idle worker beats this often, and its front looks as often.
BEAT_SECONDS = 0.25


class Pulse(msgspec.Struct, frozen=True, array_like=True):
    # Rises with every beat.
    count: int = 0
    doing: Literal["loading", "idle", "resizing", "stepping"] = "loading"
    # The step's requests, how many prompt tokens it computes, and its longest sequence.
    requests: list[int] = []
    prefill_tokens: int = 0
    longest: int = 0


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
