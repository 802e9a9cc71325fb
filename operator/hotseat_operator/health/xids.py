"""Keeps an Xid listener running, and passes on what it hears."""

import asyncio
import contextlib
import logging
import re
import subprocess
import sys
from collections.abc import AsyncIterator, Callable

from hotseat_operator.health.reading import UUID
from hotseat_shared.backoff import Backoff

log = logging.getLogger(__name__)

_RESTART_BACKOFF = Backoff(first=1.0, longest=300.0)


async def follow_xids(uuids: list[str], heard: Callable[[str, int], None]) -> None:
    """Calls `heard` for each Xid until it is cancelled. Without NVML it warns once, and only probes work."""
    failures, logged = 0, set[str]()
    while uuids:
        try:
            async with _listener(uuids) as output:
                while line := (await output.readline()).decode(errors="replace"):
                    if event := re.fullmatch(rf"({UUID}) (\d{{1,4}})\n", line):
                        heard(event[1], int(event[2]))
                    elif line not in logged:
                        logged.add(line)
                        log.warning("%s", line.rstrip())
        except OSError as error:
            log.warning("cannot start the Xid listener: %s", error)
        failures += 1
        await asyncio.sleep(_RESTART_BACKOFF.delay(failures))


@contextlib.asynccontextmanager
async def _listener(uuids: list[str]) -> AsyncIterator[asyncio.StreamReader]:
    """Runs a listener, and yields its output.

    It does not use an asyncio subprocess, which has to be waited for, because a hung driver can keep the
    listener from ever ending.
    """
    process = subprocess.Popen(
        [sys.executable, "-m", "hotseat_operator.health.xid_listener", *uuids],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    with contextlib.ExitStack() as stack:
        stack.callback(process.kill)
        output = asyncio.StreamReader()
        pipe, _ = await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(output), process.stdout
        )
        stack.callback(pipe.close)
        yield output
