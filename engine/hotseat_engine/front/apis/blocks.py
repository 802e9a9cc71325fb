"""Groups a choice's events into blocks, for the APIs whose reply is a list of reasoning, text and calls."""

import base64
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic_core import from_json

from hotseat_engine.front.outputs.events import (
    Event,
    Finish,
    Logprob,
    Reasoning,
    Text,
    ToolArguments,
    ToolCall,
)

# It marks the reasoning that this engine has packed, and says in which format.
_PACKED = "hotseat1:"


@dataclass
class Block:
    index: int
    kind: Literal["reasoning", "text", "call"]
    # A call's function. The text of a call is its arguments.
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    # The reason for which the reply ended in the middle of it, if it did.
    cut_off: str | None = None

    @property
    def text(self) -> str:
        return "".join(self.pieces)


# What has happened to a block. One that has grown has one more piece.
Change = tuple[Literal["opened", "grown", "closed"], Block]


class Blocks:
    """Owns the blocks of one reply. Only the last is open, and the finish closes it.

    The changes follow from the events other than log probabilities, so a resumed stream has the same ones.
    """

    def __init__(self) -> None:
        self.all: list[Block] = []
        self.finish = Finish("length")
        # Those of the tokens whose text is still held back.
        self._logprobs: list[Logprob] = []

    def push(self, events: Iterable[Event]) -> Iterator[Change]:
        for event in events:
            if type(event) is Logprob:
                self._logprobs.append(event)
            elif type(event) is Text:
                yield from self._write("text", event.text)
            elif type(event) is Reasoning:
                yield from self._write("reasoning", event.text)
            elif type(event) is ToolCall:
                yield from self._open(Block(len(self.all), "call", event.name))
            elif type(event) is ToolArguments and self.all[-1].kind == "call":
                yield from self._write("call", event.text)
            elif type(event) is Finish:
                yield from self._finish(event)

    def read(self, events: Iterable[Event]) -> list[Block]:
        """The blocks of a whole reply."""
        for _ in self.push(events):
            pass
        return self.all

    def _write(self, kind: Literal["reasoning", "text", "call"], text: str) -> Iterator[Change]:
        if not text:
            return
        if not self.all or self.all[-1].kind != kind:
            yield from self._open(Block(len(self.all), kind))
        block = self.all[-1]
        block.pieces.append(text)
        if kind == "text":
            block.logprobs += self._logprobs
        self._logprobs = []
        yield "grown", block

    def _open(self, block: Block) -> Iterator[Change]:
        if self.all:
            yield "closed", self.all[-1]
        self.all.append(block)
        yield "opened", block

    def _finish(self, finish: Finish) -> Iterator[Change]:
        self.finish = finish
        # Agents take a reply with neither text nor a call for a fault, or for a reason to ask again.
        if not self.all or (finish.reason == "stop" and self.all[-1].kind == "reasoning"):
            yield from self._open(Block(len(self.all), "text"))
        last = self.all[-1]
        if finish.reason == "length" or (last.kind == "call" and finish.reason != "tool_calls"):
            last.cut_off = finish.reason
        yield "closed", last


def arguments_of(call: Block) -> dict[str, Any]:
    """A call's arguments as an object. One that has met the limit on tokens has those that are whole.

    Arguments that the model has garbled give none, since a tool that gets a part of them might do harm.
    """
    if call.cut_off == "stop":
        return {}
    try:
        arguments = from_json(call.text, allow_partial=bool(call.cut_off), allow_inf_nan=False)
    except ValueError:
        return {}
    return arguments if isinstance(arguments, dict) else {}


def packed(reasoning: str) -> str:
    """Reasoning for a field that a client sends back without reading it. It is encoded, and not secret."""
    return _PACKED + base64.b64encode(reasoning.encode()).decode()


def unpacked(opaque: str) -> str:
    """The reasoning that `packed` has written. Another service's cannot be read, and gives none."""
    try:
        return base64.b64decode(opaque.removeprefix(_PACKED)).decode() if opaque.startswith(_PACKED) else ""
    except ValueError:
        return ""
