"""Runs nvidia-smi, which on a sick machine may fail, print anything, or hang where no signal reaches it."""

import asyncio
import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Iterable
from dataclasses import replace

from hotseat_operator.health.formats import paste
from hotseat_operator.health.formats.lines import NOT_INSTALLED
from hotseat_operator.health.reading import Field, Reading, Sighting, merged
from hotseat_shared.linux.memory_file import memory_file

_POLL_SECONDS = 0.02
_MOST_BYTES = 16 * 2**20


class _NoAnswer(Exception):
    pass


class Prober:
    """Owns the one nvidia-smi process that may run at a time, so that none pile up behind a hung driver.

    `probe` is the entry point, and `formats.paste` parses what the process prints.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._process: subprocess.Popen[bytes] | None = None

    async def probe(self, known: Iterable[Reading] = ()) -> Sighting:
        """Reads all GPUs. It asks for the `known` ones by UUID if a lost GPU stops the listing."""
        sighting = await self._read()
        if sighting.node_fault != paste.CUT_SHORT:
            return sighting
        listed = await self._ask("-L")
        lost = [gpu for gpu in (*sighting.gpus, *listed.gpus) if gpu.all(Field.LOST)]
        others = [gpu for gpu in listed.gpus if gpu.uuid] or list(known)
        # Before driver 580, each run stops at the first lost GPU that it meets.
        while others := [gpu for gpu in others if gpu.uuid and not any(map(gpu.is_same_gpu, lost))]:
            rest = await self._read("-i", ",".join(gpu.uuid or "" for gpu in others))
            if rest.node_fault is None:
                # In a report of only some GPUs, a GPU's position is not its index.
                unnumbered = [replace(gpu, index=None) for gpu in rest.gpus]
                return Sighting(merged([*others, *unnumbered, *lost]))
            more = [gpu for gpu in rest.gpus if gpu.all(Field.LOST) and any(map(gpu.is_same_gpu, others))]
            if not more:
                break
            lost += more
        return Sighting(merged([*sighting.gpus, *lost]), sighting.node_fault)

    async def _read(self, *which: str) -> Sighting:
        """Merges the XML, which has the UUIDs and memory state, with the table, which may show `ERR!`."""
        report = await self._ask("-q", "-x", *which)
        if report.node_fault and self._is_running():
            return report
        table = await self._ask(*which)
        return Sighting(merged([*table.gpus, *report.gpus]), report.node_fault, report.whole and not which)

    async def _ask(self, *arguments: str) -> Sighting:
        try:
            text = paste.decode(await self._run(arguments))
        except _NoAnswer as error:
            return Sighting(node_fault=str(error))
        # Parsing runs in a thread, because `hotseat up` relays tokens on this event loop.
        sighting = await asyncio.to_thread(paste.parse, text)
        if sighting and (sighting.gpus or sighting.node_fault):
            return sighting
        return Sighting(node_fault=f"nvidia-smi said: {' '.join(text[:400].split())[:200] or 'nothing'}")

    async def _run(self, arguments: tuple[str, ...]) -> bytes:
        """Returns stdout and stderr together. The exit status is ignored: it can be 0 despite `ERR!`."""
        hung = _NoAnswer(f"nvidia-smi did not answer within {self._timeout:g} s")
        if self._is_running():
            raise hung
        # The output goes to a file, because a process that cannot be killed would keep a pipe open.
        with os.fdopen(memory_file("nvidia-smi"), "rb") as output:
            try:
                self._process = process = subprocess.Popen(
                    ["nvidia-smi", *arguments],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
            except OSError as error:
                absent = isinstance(error, FileNotFoundError)
                raise _NoAnswer(NOT_INSTALLED if absent else f"cannot run nvidia-smi: {error}") from None
            deadline = time.monotonic() + self._timeout
            try:
                while self._is_running():
                    if os.fstat(output.fileno()).st_size > _MOST_BYTES:
                        raise _NoAnswer("nvidia-smi printed without end")
                    if time.monotonic() > deadline:
                        raise hung
                    await asyncio.sleep(_POLL_SECONDS)
            finally:
                if self._is_running():
                    with contextlib.suppress(OSError):
                        os.killpg(process.pid, signal.SIGKILL)
            return os.pread(output.fileno(), _MOST_BYTES, 0)

    def _is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None
