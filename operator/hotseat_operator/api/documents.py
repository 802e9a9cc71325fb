"""Reads YAML and JSON documents as kubectl does, within limits that keep a bad file from exhausting us."""

import contextlib
import json
from dataclasses import dataclass
from typing import Any, BinaryIO

import yaml

from hotseat_shared.sizes import format_size

# The size holds for a file as it is, and also with its aliases written out.
MOST_BYTES = 8 * 2**20
MOST_DEPTH = 100
MOST_VALUES = 300_000
MOST_ALIASED_VALUES = 200_000
_TOO_DEEP = f"it is nested more than {MOST_DEPTH} deep"


class Unreadable(Exception):
    """Its message is one line for the user."""


@dataclass(frozen=True)
class _Extent:
    """What a node amounts to, with its aliases written out."""

    values: int
    characters: int
    depth: int


class _Loader(yaml.SafeLoader):
    """Reads as kubectl does: dates are text, 2.0 is a whole number, and of a repeated key the last counts.

    It measures each node as it is read, so an alias is refused before anything has expanded it.
    """

    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        self.notes: list[str] = []
        self._extents: dict[yaml.Node, _Extent] = {}
        self._depth = 0
        self._values_left = MOST_ALIASED_VALUES
        self._bytes_left = MOST_BYTES - len(content)

    def compose_document(self) -> yaml.Node | None:
        self._extents.clear()
        return super().compose_document()

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        line = f"line {event.start_mark.line + 1}"
        if isinstance(event, yaml.CollectionStartEvent) and self._depth >= MOST_DEPTH:
            raise Unreadable(f"{line}: {_TOO_DEEP}")
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if isinstance(event, yaml.AliasEvent):
            self._expand(node, f"{line}: with the alias *{event.anchor:.40}")
        else:
            self._extents[node] = self._measure(node)
        return node

    def _measure(self, node: yaml.Node) -> _Extent:
        if isinstance(node, yaml.ScalarNode):
            return _Extent(1, len(node.value), 0)
        pairs = isinstance(node, yaml.MappingNode)
        children = [child for pair in node.value for child in pair] if pairs else node.value
        inner = [self._extents[child] for child in children]
        return _Extent(
            1 + sum(extent.values for extent in inner),
            sum(extent.characters for extent in inner),
            1 + max((extent.depth for extent in inner), default=0),
        )

    def _expand(self, node: yaml.Node, where: str) -> None:
        if (extent := self._extents.get(node)) is None:
            raise Unreadable(f"{where}, its anchor holds itself and never ends")
        self._values_left -= extent.values
        self._bytes_left -= extent.characters
        if self._depth + extent.depth > MOST_DEPTH:
            raise Unreadable(f"{where}, {_TOO_DEEP}")
        if self._values_left < 0:
            raise Unreadable(f"{where}, aliases expand to more than {MOST_ALIASED_VALUES:,} values")
        if self._bytes_left < 0:
            raise Unreadable(f"{where}, it expands to more than {format_size(MOST_BYTES)}")

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        # A tag can call any node a mapping, which PyYAML then refuses.
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    self.notes.append(
                        f"line {key.start_mark.line + 1}: {key.value} is set again, and this one counts"
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_date(self, node: yaml.ScalarNode) -> str:
        return str(self.construct_scalar(node))

    def construct_number(self, node: yaml.ScalarNode) -> float:
        number = self.construct_yaml_float(node)
        return int(number) if number.is_integer() else number


_Loader.add_constructor("tag:yaml.org,2002:timestamp", _Loader.construct_date)
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.construct_number)


def read_documents(file: BinaryIO) -> tuple[list[Any], list[str]]:
    """Returns a file's documents, and notes on what its author may not have meant. Raises `Unreadable`."""
    if len(content := file.read(MOST_BYTES + 1)) > MOST_BYTES:
        raise Unreadable(f"it is larger than {format_size(MOST_BYTES)}; split it into several files")
    _check_count(content)
    try:
        loader, documents = _Loader(content), []
        while loader.check_data():  # type: ignore[no-untyped-call]
            documents.append(loader.get_data())
        return documents, loader.notes
    # PyYAML raises the last two for a value that does not suit its type, such as `!!bool maybe`.
    except (yaml.YAMLError, ValueError, LookupError) as error:
        # JSON may be indented with tabs, which YAML refuses.
        if isinstance(error, yaml.scanner.ScannerError):
            with contextlib.suppress(ValueError):
                return [_json(content)], []
        raise Unreadable(_yaml_fault(error)) from None


def _check_count(content: bytes) -> None:
    """libyaml counts the values in a small part of the time that `_Loader` takes to read them."""
    values = depth = 0
    # `_Loader` reports bad syntax and too great a depth, with the line.
    with contextlib.suppress(yaml.YAMLError):
        for event in yaml.parse(content, yaml.CSafeLoader):
            values += isinstance(event, yaml.NodeEvent)
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if values > MOST_VALUES:
                raise Unreadable(f"it has more than {MOST_VALUES:,} values; split it into several files")
            if depth > MOST_DEPTH:
                return


def _json(content: bytes) -> Any:
    try:
        document = json.loads(content)
    except RecursionError:
        raise Unreadable(_TOO_DEEP) from None
    level = [document]
    for _ in range(MOST_DEPTH):
        groups = (each.values() if isinstance(each, dict) else each for each in level if _nests(each))
        level = [value for group in groups for value in group]
    if any(map(_nests, level)):
        raise Unreadable(_TOO_DEEP)
    return document


def _nests(value: object) -> bool:
    return isinstance(value, dict | list)


def _yaml_fault(error: Exception) -> str:
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        tab = "; indent with spaces, not tabs" if "\\t" in str(error.problem) else ""
        return f"line {error.problem_mark.line + 1}: not valid YAML: {error.problem}{tab}"
    return f"not valid YAML in UTF-8 or UTF-16: {' '.join(str(error).split())}"
