"""How much memory this machine has, and how much of it a process could still take."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

# The lines of a cgroup's `memory.stat` that count pages which cannot be dropped, in version 2 and in 1.
_KEPT = {"anon", "shmem"}, {"total_rss", "total_shmem"}


def physical_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def available_memory(root: Path = Path("/")) -> int:
    """What this process and its children could still take, of the machine and under their cgroups' limits."""
    kibibytes = (root / "proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0]
    return max(min([int(kibibytes) * 1024, *_left_in_cgroups(root)]), 0)


def default_cpu_memory() -> int:
    """The size of a CPU device that was given none: half of the available memory, in whole mebibytes."""
    return available_memory() // 2**21 * 2**20


def _left_in_cgroups(root: Path) -> Iterator[int]:
    """Yields what is left under the limit of this process's cgroup, and of each above it that has one."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, group in (line.split(":", 2) for line in lines):
        if not controllers:
            mount, limit, kept = "sys/fs/cgroup", "memory.max", _KEPT[0]
        elif "memory" in controllers.split(","):
            mount, limit, kept = "sys/fs/cgroup/memory", "memory.limit_in_bytes", _KEPT[1]
        else:
            continue
        path = Path(group.lstrip("/"))
        for folder in (root / mount / each for each in (path, *path.parents)):
            with contextlib.suppress(OSError, ValueError):
                counts = map(str.split, (folder / "memory.stat").read_text().splitlines())
                yield int((folder / limit).read_text()) - sum(int(n) for name, n in counts if name in kept)
