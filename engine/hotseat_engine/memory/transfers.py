"""Small copies between the host and a device, which do not wait for the device's queued work.

They go through pinned memory, since any other copy would wait. torch reuses a pinned buffer only once its
copy has ended.
"""

import time

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor


def upload(values: ArrayLike, device: torch.device, dtype: type = np.int64) -> Tensor:
    host = torch.from_numpy(np.asarray(values, dtype))
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host.to(device)


class Download:
    """A tensor on its way to the host. It arrives ahead of any work that is launched later."""

    def __init__(self, tensor: Tensor) -> None:
        self._host, self._event = tensor, None
        if tensor.is_cuda:
            self._host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
            self._host.copy_(tensor, non_blocking=True)
            self._event = torch.cuda.current_stream().record_event()

    def arrived(self) -> bool:
        return self._event is None or self._event.query()

    def wait(self) -> Tensor:
        if self._event is not None:
            self._event.synchronize()
        return self._host


class Stopwatch:
    """Times the work that is launched on a tensor's device from now until `stop`, which does not wait."""

    def __init__(self, tensor: Tensor) -> None:
        self._on_gpu = tensor.is_cuda
        self._events: list[torch.cuda.Event] = []
        self._times: list[float] = []
        self._mark()

    def stop(self) -> None:
        self._mark()

    @property
    def seconds(self) -> float:
        """It may be read once the device has been synchronized."""
        if self._on_gpu:
            return float(self._events[0].elapsed_time(self._events[1])) / 1000
        return self._times[1] - self._times[0]

    def _mark(self) -> None:
        if self._on_gpu:
            event = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
            self._events.append(torch.cuda.current_stream().record_event(event))
        else:
            self._times.append(time.perf_counter())
