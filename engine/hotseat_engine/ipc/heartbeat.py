"""What a worker is doing, kept in a file in memory that its front can read even after it has died.

A message would not do, because a process that dies loses the messages that it has not sent yet.
"""

import enum
import os
from typing import Literal

import msgspec
from msgspec.structs import replace

# A worker whose requests wait beats this often, and its front reads the heartbeat as often.
BEAT_SECONDS = 0.25
Activity = Literal["loading", "idle", "resizing", "stepping"]


class Phase(enum.StrEnum):
    """The phases of a load, in order. Each waits for the device, so that a fault shows where it happened.

    `READING` and `WRITTEN` are those of the process that writes the weight image, before there is a worker.
    """

    STARTING = "starting"
    READING = "reading the weights"
    WRITTEN = "waiting for the other ranks to read"
    CONNECTING = "connecting the ranks"
    PINNING = "pinning host memory"
    COPYING = "copying the weights to the device"
    KERNELS = "checking the kernels"
    GRAPHS = "capturing CUDA graphs"
    REHEARSING = "rehearsing the largest steps"
    MEASURING = "measuring its footprint"
    FIRST_STEPS = "running its first steps"


class Heartbeat(msgspec.Struct, frozen=True, array_like=True):
    # The count rises with every beat, and starts again when the load has ended.
    count: int = 0
    activity: Activity = "loading"
    # The step's requests, how many prompt tokens it computes, and its longest sequence.
    requests: list[int] = []
    prefill_tokens: int = 0
    longest: int = 0
    # The phase of the load, or None once the worker has loaded.
    phase: Phase | None = Phase.STARTING
    # For a pooling model: for each of the step's requests, the index at which its texts in the step end.
    text_ends: list[int] = []

    @property
    def where(self) -> str:
        """Describes what the worker was doing, for a crash report."""
        if self.activity == "stepping":
            shape = (
                f"{len(self.requests)} sequences up to {self.longest} long, {self.prefill_tokens} to prefill"
            )
            return f"in a step of {shape}"
        return f"while {self.activity}" + (f" ({self.phase})" if self.phase else "")


class HeartbeatWriter:
    """Writes one rank's heartbeat, which the front's watchdog reads. Without a file, it writes nothing."""

    def __init__(self, descriptor: int | None = None) -> None:
        self._descriptor = descriptor
        self._last = Heartbeat()

    def beat(
        self,
        activity: Activity,
        requests: list[int] | None = None,
        prefill_tokens: int = 0,
        longest: int = 0,
        text_ends: list[int] | None = None,
    ) -> None:
        count = 1 if self._last.phase else self._last.count + 1
        self._write(
            Heartbeat(count, activity, requests or [], prefill_tokens, longest, None, text_ends or [])
        )

    def enter(self, phase: Phase) -> None:
        self._write(Heartbeat(self._last.count + 1, phase=phase))

    def tick(self) -> None:
        """Reports progress within the same activity, so that slow work is not taken for a hang."""
        self._write(replace(self._last, count=self._last.count + 1))

    def _write(self, heartbeat: Heartbeat) -> None:
        self._last = heartbeat
        if self._descriptor is not None:
            write_heartbeat(self._descriptor, heartbeat)


def write_heartbeat(descriptor: int, heartbeat: Heartbeat) -> None:
    data = msgspec.msgpack.encode(heartbeat)
    os.pwrite(descriptor, len(data).to_bytes(4) + data, 0)


def read_heartbeat(descriptor: int) -> Heartbeat | None:
    """Returns None if the read fell in the middle of a write."""
    data = os.pread(descriptor, os.fstat(descriptor).st_size, 0)
    try:
        return msgspec.msgpack.decode(data[4 : 4 + int.from_bytes(data[:4])], type=Heartbeat)
    except msgspec.DecodeError:
        return None
