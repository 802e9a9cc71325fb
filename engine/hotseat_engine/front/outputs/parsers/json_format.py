"""How a model writes tool calls and reasoning, as learnt from its chat template and its tokens."""

import json
from dataclasses import dataclass
from typing import Any

from hotseat_engine.front.tokenizer import Tokenizer
from hotseat_shared.refusal import Refusal


@dataclass(frozen=True)
class CallFormat:
    """Every format has a call as a JSON object, with a name and arguments."""

    # What comes before a call. The first is the one that a forced call gets.
    openers: tuple[str, ...]
    # The text before the first call, between two, and after the last, given that opener.
    before: str
    between: str
    after: str
    arguments: str = "arguments"
    # A reply that begins with such an object is a call too.
    bare: bool = False

    def written(self, calls: list[dict[str, Any]]) -> str:
        objects = [
            {"name": call["function"]["name"], self.arguments: call["function"]["arguments"]}
            for call in calls
        ]
        return (
            self.before
            + self.between.join(json.dumps(each, ensure_ascii=False) for each in objects)
            + self.after
        )


_TAGGED = CallFormat(("<tool_call>",), "<tool_call>\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>")
_GRANITE_3 = CallFormat(("<|tool_call|>", "<tool_call>"), "<|tool_call|>[", ", ", "]")
_LLAMA_3 = CallFormat(("<|python_tag|>",), "", "; ", "", arguments="parameters", bare=True)
_MISTRAL = CallFormat(("[TOOL_CALLS]",), "[TOOL_CALLS][", ", ", "]")
CLOSER = "</tool_call>"
# By vLLM's names, for --tool-call-parser.
FORMATS = {
    "hermes": _TAGGED,
    "granite4": _TAGGED,
    "granite": _GRANITE_3,
    "llama3_json": _LLAMA_3,
    "mistral": _MISTRAL,
}

_THINK = ("<think>", "</think>")
_GRANITE_THOUGHTS = ("Here is my thought process:", "Here is my response:")
_PROBE = "hotseat_probe"


@dataclass(frozen=True)
class Dialect:
    calls: CallFormat
    # What opens and closes its reasoning, if it reasons.
    thoughts: tuple[str, str] | None
    # Whether its template shows the model the tools, and its earlier calls.
    shows_tools: bool
    shows_calls: bool

    @classmethod
    def of(cls, tokenizer: Tokenizer, tool_parser: str | None, reasoning_parser: str | None) -> "Dialect":
        def rendered(more: list[dict[str, Any]], **settings: Any) -> str:
            try:
                return tokenizer.render([{"role": "user", "content": "a"}, *more], settings)
            except Refusal:
                return ""

        function = {"name": _PROBE, "description": "a", "parameters": {"type": "object", "properties": {}}}
        call = {"id": "a" * 9, "type": "function", "function": {"name": _PROBE, "arguments": {}}}
        with_tools = rendered([], tools=[{"type": "function", "function": function}])
        with_call = rendered([{"role": "assistant", "content": "", "tool_calls": [call]}])
        calls = FORMATS[tool_parser] if tool_parser else _format_of(tokenizer, with_tools + with_call)
        template, thoughts = tokenizer.template_text, None
        if _GRANITE_THOUGHTS[0] in template:
            thoughts = _GRANITE_THOUGHTS
        elif reasoning_parser or _THINK[1] in template or tokenizer.single(_THINK[1]) is not None:
            thoughts = _THINK
        return cls(calls, thoughts, _PROBE in with_tools, _PROBE in with_call)

    def shown(self, messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """The messages, with whatever the template would drop written into their text."""
        if not self.shows_calls:
            messages = [
                each | {"content": each["content"] + self.calls.written(each["tool_calls"])}
                if "tool_calls" in each
                else each
                for each in messages
            ]
        if not tools or self.shows_tools:
            return messages
        listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = self.calls.written([{"function": {"name": "NAME", "arguments": {"PARAMETER": "VALUE"}}}])
        notice = f"You can call these functions:\n{listing}\n\nTo call one, answer like this:\n{example}"
        if messages[0]["role"] == "system":
            return [messages[0] | {"content": f"{messages[0]['content']}\n\n{notice}"}, *messages[1:]]
        return [{"role": "system", "content": notice}, *messages]


def _format_of(tokenizer: Tokenizer, rendered: str) -> CallFormat:
    if _TAGGED.openers[0] in rendered:
        return _TAGGED
    own = (each for each in (_GRANITE_3, _LLAMA_3, _MISTRAL) if tokenizer.single(each.openers[0]) is not None)
    return next(own, _TAGGED)
