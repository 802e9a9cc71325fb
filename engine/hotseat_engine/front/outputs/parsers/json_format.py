"""Recognizes, from a model's chat template and tokens, how it writes JSON tool calls and reasoning."""

import json
from dataclasses import dataclass
from typing import Any, Self

from hotseat_engine.front.outputs.parsers.json_parser import JsonReplyFormat
from hotseat_engine.front.outputs.parsers.json_syntax import (
    GRANITE_3,
    HERMES,
    LLAMA_3,
    MISTRAL,
    SYNTAXES,
    CallSyntax,
)
from hotseat_engine.front.requests.request import Function, ToolUse
from hotseat_engine.front.tokenizer import Tokenizer
from hotseat_shared.refusal import Refusal

_THINK = ("<think>", "</think>")
_GRANITE_REASONING = ("Here is my thought process:", "Here is my response:")
# A function that is rendered to see whether the template shows it.
_PROBE = Function("hotseat_probe", "a", {"type": "object", "properties": {}})


@dataclass(frozen=True)
class JsonChatFormat:
    """The `ChatFormat` of a model whose calls are JSON objects, and whose reasoning lies between markers."""

    calls: CallSyntax
    # The markers that open and close its reasoning, if it reasons.
    reasoning: tuple[str, str] | None
    # Whether its template shows the model the tools, and whether it shows the model's earlier calls.
    shows_tools: bool
    shows_calls: bool

    @classmethod
    def of(cls, tokenizer: Tokenizer, tool_parser: str | None, reasoning_parser: str | None) -> Self:
        """The parsers are the values of vLLM's flags, which override what the template suggests."""

        def rendered(more: list[dict[str, Any]], **variables: Any) -> str:
            try:
                return tokenizer.render([{"role": "user", "content": "a"}, *more], variables)
            except Refusal:
                return ""

        call = {"id": "a" * 9, "type": "function", "function": {"name": _PROBE.name, "arguments": {}}}
        with_tools = rendered([], tools=[_as_tool(_PROBE)])
        with_call = rendered([{"role": "assistant", "content": "", "tool_calls": [call]}])
        calls = SYNTAXES[tool_parser] if tool_parser else _syntax_of(tokenizer, with_tools + with_call)
        template, reasoning = tokenizer.template_text, None
        if _GRANITE_REASONING[0] in template:
            reasoning = _GRANITE_REASONING
        elif reasoning_parser or _THINK[1] in template or tokenizer.marker_id(_THINK[1]) is not None:
            reasoning = _THINK
        return cls(calls, reasoning, _PROBE.name in with_tools, _PROBE.name in with_call)

    def for_template(
        self, messages: list[dict[str, Any]], tools: list[Function]
    ) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        """Writes into the messages' text whatever the template would drop."""
        if not self.shows_calls:
            messages = [
                message | {"content": message["content"] + self.calls.written(message["tool_calls"])}
                if "tool_calls" in message
                else message
                for message in messages
            ]
        if not tools:
            return messages, {}
        if self.shows_tools:
            return messages, {"tools": list(map(_as_tool, tools))}
        listing = "\n".join(json.dumps(_as_tool(tool)["function"], ensure_ascii=False) for tool in tools)
        example = self.calls.written([{"function": {"name": "NAME", "arguments": {"PARAMETER": "VALUE"}}}])
        notice = f"You can call these functions:\n{listing}\n\nTo call one, answer like this:\n{example}"
        if messages[0]["role"] == "system":
            return [messages[0] | {"content": f"{messages[0]['content']}\n\n{notice}"}, *messages[1:]], {}
        return [{"role": "system", "content": notice}, *messages], {}

    def reply_format(self, prompt: str, tool_use: ToolUse | None) -> JsonReplyFormat:
        # A template may end the prompt by opening the reasoning, or by closing it so that there is none.
        reasoning, end = self.reasoning, prompt.rstrip()
        return JsonReplyFormat(
            reasoning=None if reasoning and end.endswith(reasoning[1]) else reasoning,
            thinking=bool(reasoning and end.endswith(reasoning[0])),
            calls=self.calls if tool_use else None,
            names=frozenset(function.name for function in tool_use.functions) if tool_use else frozenset(),
            single_call=bool(tool_use and tool_use.single),
        )


def _as_tool(function: Function) -> dict[str, Any]:
    """The function in the form that Hugging Face chat templates take."""
    fields = {"name": function.name, "description": function.description, "parameters": function.parameters}
    stated = {name: value for name, value in fields.items() if value is not None}
    return {"type": "function", "function": stated}


def _syntax_of(tokenizer: Tokenizer, rendered: str) -> CallSyntax:
    """Hermes's if the template uses it, or else one whose opener is in the vocabulary, or else Hermes's."""
    if HERMES.openers[0] in rendered:
        return HERMES
    for syntax in (GRANITE_3, LLAMA_3, MISTRAL):
        if tokenizer.marker_id(syntax.openers[0]) is not None:
            return syntax
    return HERMES
