"""The output items of a response. Each kind of block has a class, which writes its item and its events."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from pydantic_core import from_json

from hotseat_engine.front.apis.blocks import Block, arguments_of, packed
from hotseat_engine.front.apis.interface import ResponseInfo
from hotseat_engine.front.apis.openai.encoder import described_logprob
from hotseat_engine.front.apis.responses.toolbox import INPUT, ClientTool

Json = dict[str, Any]
# The type of an event without "response.", and the fields that are its own.
ItemEvent = tuple[str, Json]


class Item(ABC):
    """One output item. A stream has the events of `opened`, of `grown` for each piece, and of `closed`."""

    id_prefix: str

    def __init__(self, block: Block, info: ResponseInfo) -> None:
        # The id holds the response's, so that a store can find the item.
        self.id = f"{self.id_prefix}_{info.id}{block.index:04x}"
        self._block = block
        self._info = info

    def json(self, *, done: bool) -> Json:
        """The item when it is added, or when it is done."""
        status = "in_progress" if not done else "incomplete" if self._block.cut_off else "completed"
        return {"id": self.id, "status": status, **self._fields(done)}

    def opened(self) -> Iterator[ItemEvent]:
        return iter(())

    def grown(self) -> Iterator[ItemEvent]:
        return iter(())

    def closed(self) -> Iterator[ItemEvent]:
        return iter(())

    @abstractmethod
    def _fields(self, done: bool) -> Json: ...


class _PartItem(Item):
    """An item whose content is one part of text."""

    part_type: str

    def opened(self) -> Iterator[ItemEvent]:
        yield "content_part.added", {"content_index": 0, "part": self._part()}

    def grown(self) -> Iterator[ItemEvent]:
        fields = {"content_index": 0, "delta": self._block.pieces[-1]}
        yield f"{self.part_type}.delta", fields | self._scores(only_new=True)

    def closed(self) -> Iterator[ItemEvent]:
        yield f"{self.part_type}.done", {"content_index": 0, "text": self._block.text} | self._scores()
        yield "content_part.done", {"content_index": 0, "part": self._part()}

    def _part(self) -> Json:
        return {"type": self.part_type, "text": self._block.text}

    def _scores(self, *, only_new: bool = False) -> Json:
        return {}


class MessageOutput(_PartItem):
    id_prefix, part_type = "msg", "output_text"
    # How many of the block's log probabilities the deltas have had.
    _scored = 0

    def _fields(self, done: bool) -> Json:
        return {"type": "message", "role": "assistant", "content": [self._part()] if done else []}

    def _part(self) -> Json:
        return super()._part() | {"annotations": []} | self._scores()

    def _scores(self, *, only_new: bool = False) -> Json:
        logprobs = self._block.logprobs
        start, self._scored = self._scored if only_new else 0, len(logprobs)
        return {"logprobs": [described_logprob(each, self._info.tokenizer) for each in logprobs[start:]]}


class ReasoningOutput(_PartItem):
    id_prefix, part_type = "rs", "reasoning_text"

    def __init__(self, block: Block, info: ResponseInfo, *, encrypted: bool) -> None:
        """Many clients send back only a reasoning item's `encrypted_content`, for which they ask."""
        super().__init__(block, info)
        self._encrypted = encrypted

    def _fields(self, done: bool) -> Json:
        opaque = {"encrypted_content": packed(self._block.text)} if done and self._encrypted else {}
        return {"type": "reasoning", "summary": [], "content": [self._part()] if done else [], **opaque}


class _CallItem(Item):
    def __init__(self, block: Block, info: ResponseInfo, tool: ClientTool) -> None:
        super().__init__(block, info)
        self._call = {"type": tool.item_type, "call_id": f"call_{info.call_id(0, block.index)}"}
        self._name = {"name": tool.name} | ({"namespace": tool.namespace} if tool.namespace else {})


class FunctionCall(_CallItem):
    id_prefix = "fc"

    def grown(self) -> Iterator[ItemEvent]:
        yield "function_call_arguments.delta", {"delta": self._block.pieces[-1]}

    def closed(self) -> Iterator[ItemEvent]:
        yield "function_call_arguments.done", {"name": self._name["name"], "arguments": self._block.text}

    def _fields(self, done: bool) -> Json:
        return self._call | self._name | {"arguments": self._block.text}


class CustomCall(_CallItem):
    """The model writes the input as a string among JSON arguments, and the client gets that string."""

    id_prefix = "ctc"
    # The input that the deltas have had, and the number of pieces at which it is read again.
    _sent = ""
    _due = 0

    def grown(self) -> Iterator[ItemEvent]:
        # Each reading parses all the arguments, so it comes less often as they grow.
        if (pieces := len(self._block.pieces)) >= self._due:
            self._due = pieces + pieces // 32
            yield from self._delta(self._input_so_far() or "")

    def closed(self) -> Iterator[ItemEvent]:
        yield from self._delta(whole := self._input())
        yield "custom_tool_call_input.done", {"input": whole}

    def _fields(self, done: bool) -> Json:
        return self._call | self._name | {"input": self._input()}

    def _delta(self, text: str) -> Iterator[ItemEvent]:
        if text != self._sent and text.startswith(self._sent):
            yield "custom_tool_call_input.delta", {"delta": text.removeprefix(self._sent)}
            self._sent = text

    def _input(self) -> str:
        """A model may misname its one string. Anything else goes as it is, for the tool to judge."""
        if (text := self._input_so_far()) is not None:
            return text
        values = list(arguments_of(self._block).values())
        return values[0] if len(values) == 1 and isinstance(values[0], str) else self._block.text

    def _input_so_far(self) -> str | None:
        try:
            arguments = from_json(self._block.text, allow_partial="trailing-strings")
        except ValueError:
            return None
        text = arguments.get(INPUT) if isinstance(arguments, dict) else None
        return text if isinstance(text, str) else None


class ToolSearchCall(_CallItem):
    id_prefix = "tsc"

    def _fields(self, done: bool) -> Json:
        return self._call | {"execution": "client", "arguments": arguments_of(self._block)}


CALLS: dict[str, type[_CallItem]] = {
    "function_call": FunctionCall,
    "custom_tool_call": CustomCall,
    "tool_search_call": ToolSearchCall,
}
