"""Which Pods still have processes on this node. It needs the node's PID namespace."""

import contextlib
from pathlib import Path


def without_processes(uids: list[str], proc: Path = Path("/proc")) -> list[str]:
    """kubelet names a Pod's cgroup after its UID, with underscores for dashes under systemd."""
    cgroups = set()
    for listing in proc.glob("[0-9]*/cgroup") if uids else ():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            cgroups.add(listing.read_text().replace("_", "-"))
    return [uid for uid in uids if not any(f"pod{uid}" in cgroup for cgroup in cgroups)]
