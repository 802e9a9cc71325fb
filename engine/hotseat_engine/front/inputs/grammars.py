"""Makes one llguidance grammar of a request's structured output and tool calls, and has it checked."""

import asyncio
import contextlib
import os
import socket
import subprocess
import sys
from dataclasses import dataclass
from typing import Any

import msgspec

from hotseat_engine.front.inputs.grammar_check import SECONDS, Checked
from hotseat_engine.front.outputs.parsers.interface import ReplyFormat
from hotseat_engine.front.outputs.parsers.lark import MarkerId, with_fixed_spacing
from hotseat_engine.front.requests.request import StructuredOutput, ToolUse
from hotseat_engine.front.requests.standing import FairSemaphore
from hotseat_engine.front.requests.validation import invalid
from hotseat_shared.http.refusal import Refusal

# llguidance tokenizes the text that it forces, so forced text that spells a special token would become one.
_OPTIONS = '%llguidance {"no_forcing": true}'
_MAX_GRAMMAR_BYTES = 2**22
_CACHED_GRAMMARS = 64
_CONCURRENT_CHECKS = 8


@dataclass(frozen=True)
class Grammar:
    # The parameter that an error names.
    param: str
    # llguidance's JSON. A part may also be a `regex`, `choice` or `grammar`, which the check turns into Lark.
    encoded: bytes


def grammar_of(
    structured: StructuredOutput | None, tool_use: ToolUse | None, reply: ReplyFormat, marker_id: MarkerId
) -> Grammar | None:
    """The grammar of a whole reply, or None if the model is free to write anything."""
    required = tool_use is not None and tool_use.required
    functions = tool_use.functions if tool_use else []
    if not (structured or required or any(function.strict for function in functions)):
        return None
    answer = None if required else structured
    try:
        lark = reply.lark(tool_use, marker_id, structured=answer is not None)
    except RecursionError:
        raise invalid("tools", "a schema's references are nested too deeply; flatten them") from None
    parts: list[dict[str, Any]] = [{"lark_grammar": f"{_OPTIONS}\n{lark}"}]
    if answer:
        value = with_fixed_spacing(answer.value) if answer.kind == "json_schema" else answer.value
        parts.append({answer.kind: value, "name": "answer"})
    grammar = Grammar(answer.param if answer else "tools", msgspec.json.encode({"grammars": parts}))
    if len(grammar.encoded) > _MAX_GRAMMAR_BYTES:
        raise invalid(grammar.param, f"its grammar is longer than {_MAX_GRAMMAR_BYTES} bytes")
    return grammar


class GrammarChecker:
    """Has each new grammar compiled in a child process, so that a bad one costs a 400 and nothing else.

    It owns that process, whose code is `grammar_check.py`, and a cache of the latest results.
    """

    def __init__(self) -> None:
        # The process starts with the first grammar, because most replicas never see one.
        self._checker: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        # The least recently used comes first.
        self._cache: dict[bytes, Checked] = {}
        self._slots = FairSemaphore(_CONCURRENT_CHECKS)

    async def check(self, grammar: Grammar, vocabulary: int) -> str:
        """The grammar as a worker compiles it. `vocabulary` is the file that describes the model's tokens."""
        param, encoded = grammar.param, grammar.encoded
        async with contextlib.nullcontext() if encoded in self._cache else self._slots:
            result = self._cache.pop(encoded, None) or await self._ask(encoded, vocabulary)
        if result is None:
            raise invalid(param, f"its grammar is too complex: it did not compile within {SECONDS} s and 1Gi")
        self._cache[encoded] = result
        if len(self._cache) > _CACHED_GRAMMARS:
            del self._cache[next(iter(self._cache))]
        if result.error:
            raise invalid(param, f"its grammar cannot be used: {' '.join(result.error.split())[:500]}")
        return result.grammar

    async def _ask(self, grammar: bytes, vocabulary: int) -> Checked | None:
        """Returns None if the fork that compiles the grammar ran out of time or memory."""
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
