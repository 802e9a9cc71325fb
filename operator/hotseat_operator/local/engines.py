"""`hotseat-engine` as a child process, which never outlives `hotseat up`."""

import asyncio
import contextlib
import functools
import os
import shutil
import socket
import sysconfig
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator

from hotseat_engine.contract import Sizing
from hotseat_operator.api.engine_flags import size_flags
from hotseat_operator.api.model_deployment import Spec
from hotseat_operator.policy.lifecycle.sizing import sizing_from
from hotseat_shared.linux.lineage import die_with

HOST = "127.0.0.1"
_EXIT_SECONDS = 5.0
# The ports of the engines that run or are about to.
_reserved_ports: set[int] = set()


@contextlib.asynccontextmanager
async def engine(flags: list[str], environment: dict[str, str]) -> AsyncIterator[Process]:
    """Runs the command with its output in pipes. On the way out, it is ended and reaped."""
    search = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    process = await asyncio.create_subprocess_exec(
        shutil.which("hotseat-engine", path=search) or "hotseat-engine",
        *flags,
        env=os.environ | environment,
        stdin=DEVNULL,
        stdout=PIPE if flags[0] == "size" else DEVNULL,
        stderr=PIPE,
        limit=2**24,
        start_new_session=True,
        preexec_fn=functools.partial(die_with, os.getpid()),
    )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError, TimeoutError):
            process.terminate()
            await asyncio.wait_for(process.wait(), _EXIT_SECONDS)
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        # A worker that is stuck in a sick GPU's driver keeps the pipes open, and so would keep this waiting.
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(process.wait(), _EXIT_SECONDS)


class SharedSizings:
    """Runs `hotseat-engine size`. Models that have the same flags share one run, unless it fails."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, ...], Sizing] = {}
        self._locks: defaultdict[tuple[str, ...], asyncio.Lock] = defaultdict(asyncio.Lock)

    async def size(self, spec: Spec) -> Sizing:
        flags = tuple(size_flags(spec))
        async with self._locks[flags]:
            if flags not in self._known or self._known[flags].problem:
                async with engine(list(flags), {}) as process:
                    output, complaint = await process.communicate()
                    status = await process.wait()
                self._known[flags] = sizing_from(output.decode(), complaint.decode(errors="replace"), status)
            return self._known[flags]


@contextlib.contextmanager
def free_ports(count: int) -> Iterator[list[int]]:
    """Yields ports that are free now, and are given to no other engine inside the `with`."""
    ports: list[int] = []
    while len(ports) < count:
        with socket.create_server((HOST, 0)) as probe:
            if (port := probe.getsockname()[1]) not in _reserved_ports:
                _reserved_ports.add(port)
                ports.append(port)
    try:
        yield ports
    finally:
        _reserved_ports.difference_update(ports)
