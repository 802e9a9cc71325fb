"""The syntaxes in which a tool call is a JSON object with a name, and the grammar of a reply in one."""

import json
import re
from dataclasses import dataclass
from typing import Any

from hotseat_engine.front.outputs.parsers.interface import MarkerId
from hotseat_engine.front.requests.request import ToolUse

CALL_CLOSER = "</tool_call>"


@dataclass(frozen=True)
class CallSyntax:
    """The text that surrounds the JSON objects of a reply's calls."""

    # The markers that may open a call. A grammar forces the first.
    openers: tuple[str, ...]
    # The text before the first call (with that opener), between two calls, and after the last.
    before: str
    between: str
    after: str
    # The key under which the object has the arguments.
    arguments: str = "arguments"
    # Whether a reply that begins with such an object is a call even without an opener.
    bare: bool = False

    def written(self, calls: list[dict[str, Any]]) -> str:
        """The calls of a chat message, as the model would have written them."""
        objects = [
            {"name": call["function"]["name"], self.arguments: call["function"]["arguments"]}
            for call in calls
        ]
        return self.before + self.between.join(map(_json, objects)) + self.after


HERMES = CallSyntax(("<tool_call>",), "<tool_call>\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>")
GRANITE_3 = CallSyntax(("<|tool_call|>", "<tool_call>"), "<|tool_call|>[", ", ", "]")
LLAMA_3 = CallSyntax(("<|python_tag|>",), "", "; ", "", arguments="parameters", bare=True)
MISTRAL = CallSyntax(("[TOOL_CALLS]",), "[TOOL_CALLS][", ", ", "]")
# The keys are vLLM's values of --tool-call-parser.
SYNTAXES = {
    "hermes": HERMES,
    "granite4": HERMES,
    "granite": GRANITE_3,
    "llama3_json": LLAMA_3,
    "mistral": MISTRAL,
}


class LarkWriter:
    """Writes the parts of a reply's grammar. Each method returns expressions, and adds the rules they need.

    A marker that is a token of its own is written by its id, because llguidance never matches it as text.
    """

    def __init__(self, marker_id: MarkerId) -> None:
        self.rules = [r"TEXT: /(.|\n)*/"]
        self._marker_id = marker_id

    def calls(self, tool_use: ToolUse, syntax: CallSyntax) -> str:
        """One call, or several where they are allowed."""
        heads = [f'{{"name": {_json(each.name)}, "{syntax.arguments}": ' for each in tool_use.functions]
        self.rules.append(
            "call: " + " | ".join(f'{_json(head)} @arguments_{at} "}}"' for at, head in enumerate(heads))
        )
        more = "" if tool_use.single or syntax.bare else f"({self._literal(syntax.between, syntax)} call)*"
        opened = self._literal(syntax.before.removeprefix(syntax.openers[0]), syntax)
        self.rules.append(f"calls: {opened} call {more} {self._literal(syntax.after, syntax)}")
        return "calls" if syntax.bare else f"{self._marker(syntax.openers[0])} calls"

    def text_or(self, calls: str, syntax: CallSyntax) -> list[str]:
        """Free text, calls, or both. The text may not spell an opener, which would be parsed as a call."""
        self.rules.append(f"FREE: TEXT & ~(TEXT ({' | '.join(map(_json, syntax.openers))}) TEXT)")
        if syntax.bare:
            self.rules.append(r"PROSE: FREE & /\s*[^{\s](.|\n)*/")
            return ["PROSE", calls]
        return ["FREE", *(f"{self._text_until(opener, 'FREE')} calls" for opener in syntax.openers)]

    def reasoning(self, opener: str, closer: str, *, opened: bool) -> str:
        """Optional reasoning, or the rest of the reasoning that the prompt has `opened`."""
        rest = rf"{self._text_until(closer)} /\s{{1,2}}/?"
        return rest if opened else f"({self._marker(opener)} {rest})?"

    def _text_until(self, marker: str, text: str = "TEXT") -> str:
        if self._marker_id(marker) is not None:
            return f"{text} {self._marker(marker)}"
        self.rules.append(f"until_{len(self.rules)}[lazy]: {text} {_json(marker)}")
        return f"until_{len(self.rules) - 1}"

    def _literal(self, text: str, syntax: CallSyntax) -> str:
        # The split puts the markers at the odd positions.
        parts = re.split(f"({re.escape(syntax.openers[0])}|{CALL_CLOSER})", text)
        return " ".join(
            self._marker(part) if at % 2 else _json(part) for at, part in enumerate(parts) if part
        )

    def _marker(self, text: str) -> str:
        token = self._marker_id(text)
        return _json(text) if token is None else f"<[{token}]>"


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
