"""Has each new grammar checked in a child process, so that a bad one costs a 400 and nothing else."""

import asyncio
import contextlib
import os
import socket
import subprocess
import sys

import msgspec

from hotseat_engine.front.inputs.constraints import Form
from hotseat_engine.front.inputs.grammar_check import SECONDS, Checked
from hotseat_engine.front.requests.validation import bad
from hotseat_shared.refusal import Refusal

_REMEMBERED = 64
_AT_ONCE = 8


class Grammars:
    def __init__(self) -> None:
        # Started for the first grammar, since most replicas never see one.
        self._checker: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._known: dict[bytes, Checked] = {}
        self._room = asyncio.Semaphore(_AT_ONCE)

    async def checked(self, form: Form, vocabulary: int) -> str:
        """What a worker can compile. `vocabulary` is the file that describes the model's tokens."""
        asked = msgspec.json.encode(form.part)
        async with contextlib.nullcontext() if asked in self._known else self._room:
            # The last used is the last to be forgotten.
            result = self._known.pop(asked, None) or await self._ask(asked, vocabulary)
        if result is None:
            raise bad(
                form.param, f"its grammar is too complex: it did not compile within {SECONDS} s and 1Gi"
            )
        self._known[asked] = result
        if len(self._known) > _REMEMBERED:
            del self._known[next(iter(self._known))]
        if result.error:
            raise bad(form.param, f"its grammar cannot be used: {' '.join(result.error.split())[:500]}")
        return result.grammar

    async def _ask(self, grammar: bytes, vocabulary: int) -> Checked | None:
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                process, channel = self._running(vocabulary)
                socket.send_fds(channel, [b"x"], [theirs.fileno()])
            reader, writer = await asyncio.open_unix_connection(sock=ours)
            with contextlib.closing(writer), contextlib.suppress(ConnectionError, msgspec.DecodeError):
                writer.write(grammar)
                writer.write_eof()
                return msgspec.json.decode(await reader.read(), type=Checked)
        if process.poll() is not None:
            raise Refusal(503, "the process that checks grammars has ended, and starts again")
        return None

    def _running(self, vocabulary: int) -> tuple[subprocess.Popen[bytes], socket.socket]:
        if self._checker is None or self._checker[0].poll() is not None:
            ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            with theirs:
                inherited = [theirs.fileno(), vocabulary]
                module = [sys.executable, "-P", "-m", "hotseat_engine.front.inputs.grammar_check"]
                process = subprocess.Popen(
                    [*module, *map(str, [*inherited, os.getpid()])],
                    stdin=subprocess.DEVNULL,
                    pass_fds=inherited,
                    start_new_session=True,
                )
            self._checker = process, ours
        return self._checker
