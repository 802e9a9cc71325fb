"""The ranks of one replica, as each of them sees the others. They meet in a file that they all inherit."""

import os
from datetime import timedelta
from typing import Any, TypeVar

import msgspec
import torch
import torch.distributed as dist

T = TypeVar("T")

# The front's watchdog ends a collective that hangs, so no time-out is ever meant to pass.
TIMEOUT = timedelta(days=1)
_VALUE_BYTES = 4096


class Peers:
    """Exchanges small values between the ranks, outside the model. It uses gloo, whatever the devices."""

    def __init__(self, rank: int = 0, count: int = 1) -> None:
        self.rank = rank
        self.count = count

    @classmethod
    def meet(cls, rank: int, count: int, rendezvous_fd: int) -> "Peers":
        """Waits for all ranks to meet in an unnamed file.

        A TCP store would listen on every address, and a named file could be left behind.
        """
        if count > 1:
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
            store = dist.FileStore(f"/proc/self/fd/{rendezvous_fd}", count)  # type: ignore[attr-defined]
            dist.init_process_group("gloo", store=store, rank=rank, world_size=count, timeout=TIMEOUT)
        return cls(rank, count)

    def gather(self, value: T, kind: Any) -> list[T]:
        """Returns each rank's value, which is small and of type `kind`, once every rank has got here."""
        if self.count == 1:
            return [value]
        data = msgspec.json.encode(value).ljust(_VALUE_BYTES)
        if len(data) > _VALUE_BYTES:
            raise ValueError(f"a message of {len(data)} bytes is too long for the other ranks")
        sent = torch.frombuffer(bytearray(data * self.count), dtype=torch.uint8)
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent)
        return [msgspec.json.decode(each.numpy().tobytes(), type=kind) for each in received.chunk(self.count)]

    def first(self, value: T | None, kind: Any) -> T | None:
        """Returns the value of the lowest rank that has one."""
        return next((each for each in self.gather(value, kind | None) if each is not None), None)


ALONE = Peers()
