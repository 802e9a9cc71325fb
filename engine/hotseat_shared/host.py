"""What a process may take of the machine that it runs on: memory and open files."""

import resource
from pathlib import Path


def default_cpu_memory() -> int:
    """The size of a CPU device that was given none: half of the available memory."""
    kibibytes = Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0]
    return int(kibibytes) // 2048 * 2**20


def allow_many_connections() -> None:
    """Raises the limit on open files. The usual 1,024 would refuse clients long before our own limits do."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
