"""Writes the grammar of a reply, in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Callable, Collection, Iterable
from typing import Any

from hotseat_engine.front.requests.validation import invalid

# Gives the id of a marker such as `<think>`, if the vocabulary has it as a token of its own.
MarkerId = Callable[[str], int | None]

# References can multiply a schema, so the writing stops at this length. A rule counts each time it is used.
_MOST_CHARACTERS = 2**23
# JSON gets fixed spacing, because a small model writes free white space until it runs out of tokens.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def as_json(value: object) -> str:
    """The value as JSON, which for a string is also its literal in Lark."""
    return json.dumps(value, ensure_ascii=False)


def with_fixed_spacing(schema: Any) -> Any:
    return {"x-guidance": _SPACING} | (schema if isinstance(schema, dict) else {"allOf": [schema]})


class LarkWriter:
    """Owns the rules of one grammar. Each method returns an expression, and adds the rules that it needs.

    Equal rules are written once, so that hundreds of functions with like parameters make a small grammar.
    """

    def __init__(self, marker_id: MarkerId, markers: Collection[str]) -> None:
        self._lines = [r"TEXT: /(.|\n)*/"]
        self._names: dict[tuple[str, str], str] = {}
        self._characters = 0
        self._tokens = {marker: token for marker in markers if (token := marker_id(marker)) is not None}
        self._any_token = re.compile(f"({'|'.join(map(re.escape, self._tokens)) or '(?!)'})")

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def rule(self, body: str) -> str:
        return self.recursive(body, lambda: body)

    def any_of(self, bodies: Iterable[str]) -> str:
        return self.rule(" | ".join(dict.fromkeys(bodies)))

    def recursive(self, key: str, body: Callable[[], str]) -> str:
        """A rule whose body may ask for the same key again, and so refer to the rule itself."""
        return self._define("rule_{}", key, body)

    def terminal(self, body: str) -> str:
        return self._define("TERMINAL_{}", body, lambda: body)

    def literal(self, text: str) -> str:
        """A marker that is a token of its own goes by its id, since llguidance never matches it as text."""
        # The split puts the markers at the odd positions.
        parts = enumerate(self._any_token.split(text))
        return " ".join(
            f"<[{self._tokens[part]}]>" if at % 2 else as_json(part) for at, part in parts if part
        )

    def json(self, schema: Any) -> str:
        return self.rule(f"%json {as_json(with_fixed_spacing(schema))}")

    def text(self, without: Iterable[str], bounds: tuple[int, int | None] = (0, None)) -> str:
        """Text that spells none of these strings, and whose length is within the bounds."""
        low, high = bounds
        length = "TEXT" if bounds == (0, None) else rf"/(.|\n){{{low},{'' if high is None else high}}}/"
        return self.terminal(f"{length} & ~(TEXT ({' | '.join(map(as_json, without))}) TEXT)")

    def through(self, marker: str, text: str = "TEXT") -> str:
        """The text, up to and with the first such marker."""
        if marker in self._tokens:
            return f"{text} {self.literal(marker)}"
        body = f"{text} {as_json(marker)}"
        return self._define("until_{}[lazy]", body, lambda: body).removesuffix("[lazy]")

    def ended(self, text: str, end: str) -> str:
        """A terminal from `text`, and then `end`. They are one terminal, unless `end` has a token in it.

        Otherwise the lexer would take the start of `end` for more of the text.
        """
        if self._any_token.search(end):
            return f"{text} {self.literal(end)}"
        return self.terminal(f"{text} {as_json(end)}")

    def _define(self, head: str, key: str, body: Callable[[], str]) -> str:
        self._characters += len(key)
        if self._characters > _MOST_CHARACTERS:
            raise invalid("tools", "their schemas make too long a grammar; send fewer, or smaller ones")
        if (head, key) not in self._names:
            name = self._names[head, key] = head.format(len(self._names))
            line = f"{name}: {body()}"
            self._lines.append(line)
        return self._names[head, key]
