"""Arguments that are written as elements with unquoted text, as Qwen's and GLM's are.

Only the function's schema tells the number 2 from the string "2".
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from hotseat_engine.front.outputs.parsers.cursor import Cursor, Reading
from hotseat_engine.front.outputs.parsers.interface import CallSink
from hotseat_engine.front.outputs.parsers.lark import LarkWriter, as_json
from hotseat_engine.front.outputs.parsers.schema import Property, Schema

# Emits the text of one value, and returns whether the value is complete.
TextReader = Callable[[Cursor, Callable[[str], None]], Reading[bool]]


@dataclass(frozen=True)
class Elements:
    """How a format spells one argument: `before`, its name, `between`, its value, and `after`."""

    before: str
    between: str
    after: str
    # A grammar allows no unquoted text that spells one of these.
    tags: tuple[str, ...]

    def written(self, arguments: Mapping[str, Any]) -> str:
        return "".join(
            f"{self.before}{name}{self.between}{_unquoted(value)}{self.after}"
            for name, value in arguments.items()
        )

    def read_value(
        self, cursor: Cursor, sink: CallSink, schema: Schema, read_text: TextReader
    ) -> Reading[None]:
        """A string is streamed. Any other value waits for its end, which decides its type."""
        quoted = schema.enforced and not self._is_unquoted(schema)
        if schema.types == {"string"} and not quoted:
            sink.arguments('"')
            if (yield from read_text(cursor, lambda text: sink.arguments(as_json(text)[1:-1]))):
                sink.arguments('"')
            return
        pieces: list[str] = []
        if (yield from read_text(cursor, pieces.append)) or cursor.stopped:
            text = "".join(pieces)
            sink.arguments(text if quoted and _is_json(text) else as_json(schema.typed(text)))

    def lark(self, writer: LarkWriter, schema: Schema) -> str | None:
        """The grammar of a call's arguments, or None if elements cannot express the schema."""
        if schema.is_any_object:
            name = writer.ended(r"/[^<>\n]+/", self.between)
            return f"({writer.literal(self.before)} {name} {self._text_lark(writer, (0, None))})*"
        properties = schema.properties if schema.separable else None
        if properties is None or any(
            ">" in each.name or each.name != each.name.strip() for each in properties
        ):
            return None
        return " ".join(self._element_lark(writer, each) for each in properties)

    def _element_lark(self, writer: LarkWriter, parameter: Property) -> str:
        head = writer.literal(self.before + parameter.name + self.between)
        return f"({head} {self._value_lark(writer, parameter.schema)}){'' if parameter.required else '?'}"

    def _value_lark(self, writer: LarkWriter, schema: Schema) -> str:
        if not schema.keywords:
            return self._text_lark(writer, (0, None))
        if not self._is_unquoted(schema):
            return f"{writer.json(schema.standalone())} {writer.literal(self.after)}"
        values = []
        for leaf in _leaves(schema):
            if bounds := leaf.text_bounds:
                values.append(self._text_lark(writer, bounds))
            else:
                values += [
                    writer.literal(_unquoted(choice) + self.after) for choice in leaf.choices or [None]
                ]
        return writer.any_of(values)

    def _text_lark(self, writer: LarkWriter, bounds: tuple[int, int | None]) -> str:
        return writer.ended(writer.text(self.tags, bounds), self.after)

    def _is_unquoted(self, schema: Schema) -> bool:
        """Whether a grammar can hold it as unquoted text. If not, it is held as JSON, with quotes."""

        def is_text(leaf: Schema) -> bool:
            if choices := leaf.choices:
                return not any(tag in _unquoted(choice) for choice in choices for tag in self.tags)
            return leaf.text_bounds is not None or leaf.keywords.get("type") == "null"

        return schema.types <= {"string", "null"} and all(map(is_text, _leaves(schema)))


def _is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (ValueError, RecursionError):
        return False
    return True


def _unquoted(value: Any) -> str:
    return value if isinstance(value, str) else as_json(value)


def _leaves(schema: Schema, depth: int = 3) -> list[Schema]:
    """The schemas behind its references and unions."""
    alternatives = schema.alternatives if depth else None
    if not alternatives or len(alternatives) > 8:
        return [schema]
    return [leaf for each in alternatives for leaf in _leaves(each, depth - 1)]
