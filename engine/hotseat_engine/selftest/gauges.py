"""Measures how long work takes on a device, and how much memory is in use."""

import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch

REPEATS = 5


def timed(work: Callable[[], object], *, on_gpu: bool) -> float:
    start = time.perf_counter()
    work()
    if on_gpu:
        torch.cuda.synchronize()
    return time.perf_counter() - start


def median_time(work: Callable[[], object], *, on_gpu: bool) -> float:
    return statistics.median(timed(work, on_gpu=on_gpu) for _ in range(REPEATS))


def memory_used(*, on_gpu: bool) -> int:
    """The bytes in use on the whole GPU or, on the CPU, in this process."""
    if on_gpu:
        free, total = torch.cuda.mem_get_info()
        return total - free
    return anonymous_memory()


def anonymous_memory() -> int:
    """This process's RssAnon."""
    (kibibytes,) = re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024
