"""`hotseat-engine` as a child process, which never outlives `hotseat up`."""

import asyncio
import contextlib
import functools
import os
import shutil
import socket
import sysconfig
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections.abc import AsyncIterator, Iterator

from hotseat_engine.contract import Sizing
from hotseat_operator.api.engine_flags import size_flags
from hotseat_operator.api.model_deployment import Spec
from hotseat_operator.policy.sizing import sizing_from
from hotseat_shared.lineage import die_with

HOST = "127.0.0.1"
_EXIT_SECONDS = 5.0
_promised: set[int] = set()


@contextlib.asynccontextmanager
async def engine(flags: list[str], environment: dict[str, str]) -> AsyncIterator[Process]:
    """Its output is in its pipes. On the way out it is ended and reaped."""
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


async def size(spec: Spec) -> Sizing:
    async with engine(size_flags(spec), {}) as process:
        output, complaint = await process.communicate()
        return sizing_from(output.decode(), complaint.decode(errors="replace"), await process.wait())


@contextlib.contextmanager
def free_ports(count: int) -> Iterator[list[int]]:
    """Ports that are free now, and are given to no other engine inside the `with`."""
    ports: list[int] = []
    while len(ports) < count:
        with socket.create_server((HOST, 0)) as probe:
            if (port := probe.getsockname()[1]) not in _promised:
                _promised.add(port)
                ports.append(port)
    try:
        yield ports
    finally:
        _promised.difference_update(ports)
