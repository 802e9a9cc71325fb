"""What a function's JSON schema says about its arguments, for the formats that do not write them as JSON.

A schema comes from a client, so any part of it may be malformed. Such a part counts as saying nothing here,
and llguidance names the fault if a grammar needs that part.
"""

import ast
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from pydantic_core import from_json

from hotseat_engine.front.requests.request import Function, ToolUse

_DEFINITIONS = ("$defs", "definitions")
# These keywords constrain nothing.
_NOTES = frozenset({"$comment", "$schema", "default", "deprecated", "description", "examples", "title"})
_TYPES: dict[type, set[str]] = {
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}
# The keywords whose value is a schema or a list of them, and those whose value maps names to schemas.
_NESTED = frozenset({"additionalProperties", "allOf", "anyOf", "items", "oneOf", "prefixItems"})
_NAMED = frozenset({"properties", "patternProperties", *_DEFINITIONS})
_WORDS = {"true": True, "false": False, "none": None}
# Of a value's references and alternatives, only so many are looked at to learn its type.
_MOST_PARTS = 64
# Python's parser gets only a short text, since a long one could stall every stream.
_LONGEST_LITERAL = 2**14


@dataclass(frozen=True)
class Property:
    name: str
    schema: "Schema"
    required: bool


@dataclass(frozen=True)
class Schema:
    """One part of a function's schema, with the whole to which its references point."""

    node: Any
    root: dict[str, Any]
    # Whether a grammar holds the model to it.
    enforced: bool = False

    @classmethod
    def of(cls, function: Function, *, required: bool) -> Self:
        root = {"type": "object"} | (function.parameters or {"additionalProperties": False})
        return cls(root, root, required or function.strict)

    def at(self, node: Any) -> "Schema":
        return Schema(node, self.root, self.enforced)

    @cached_property
    def keywords(self) -> dict[str, Any]:
        """The keywords that constrain a value."""
        if not isinstance(self.node, dict):
            return {} if self.node is True else {"allOf": [self.node]}
        return {key: value for key, value in self.node.items() if key not in (*_NOTES, *_DEFINITIONS)}

    def has_only(self, *keywords: str) -> bool:
        return self.keywords.keys() <= set(keywords)

    @property
    def target(self) -> "Schema | None":
        """The schema to which its `$ref` points."""
        reference, node = self.keywords.get("$ref"), self.root
        if not isinstance(reference, str) or reference.split("/")[0] != "#":
            return None
        for step in reference.split("/")[1:]:
            if not isinstance(node.get(step), dict):
                return None
            node = node[step]
        return self.at(node)

    @property
    def alternatives(self) -> "list[Schema] | None":
        """The schemas of which a value must fit one, if it is nothing but a reference or a union."""
        if self.has_only("$ref") and (target := self.target):
            return [target]
        if self.has_only("anyOf") and isinstance(nodes := self.keywords.get("anyOf"), list) and nodes:
            return list(map(self.at, nodes))
        kinds = self.keywords.get("type")
        if isinstance(kinds, list) and kinds and "enum" not in self.keywords:
            return [
                self.at(self.keywords | {"type": kind}) for kind in kinds if isinstance(kind, str)
            ] or None
        return None

    @property
    def choices(self) -> list[Any] | None:
        """Its values, if it does nothing but list them."""
        keywords, kinds = self.keywords, _listed(self.keywords.get("type"))
        values = [keywords["const"]] if "const" in keywords else keywords.get("enum")
        if not isinstance(values, list) or not (
            self.has_only("type", "const") or self.has_only("type", "enum")
        ):
            return None
        fitting = [each for each in values if not kinds or any(kind in kinds for kind in _TYPES[type(each)])]
        return fitting or None

    def bounds(self, kind: str, least: str, most: str, *others: str) -> tuple[int, int | None] | None:
        """The bounds on its length, if it is of this type and has no further keywords than these."""
        low, high = self.keywords.get(least, 0), self.keywords.get(most)
        if self.keywords.get("type") != kind or not self.has_only("type", least, most, *others):
            return None
        sound = type(low) is int and low >= 0 and (high is None or (type(high) is int and high >= low))
        return (low, high) if sound else None

    @property
    def text_bounds(self) -> tuple[int, int | None] | None:
        """The bounds on its length, if it is any string of such a length."""
        return self.bounds("string", "minLength", "maxLength")

    @property
    def is_any_object(self) -> bool:
        return self.keywords in ({"type": "object"}, {"type": "object", "additionalProperties": True})

    @property
    def properties(self) -> list[Property] | None:
        """Its properties, if it is an object that needs no others and has no rule that spans several."""
        nodes, required = self.keywords.get("properties", {}), self.keywords.get("required", [])
        plain = (
            self.keywords.get("type") == "object"
            and self.has_only("type", "properties", "required", "additionalProperties")
            and not self.keywords.get("additionalProperties", "properties" not in self.keywords)
            and isinstance(nodes, dict)
            and isinstance(required, list)
            and all(isinstance(name, str) and name in nodes for name in required)
        )
        if not plain:
            return None
        needed = set(required)
        return [Property(name, self.at(node), name in needed) for name, node in nodes.items()]

    def member(self, name: str | None) -> "Schema":
        """The schema of an object's property or, for None, of an array's items."""
        found = []
        for part in self._parts():
            named = part.get("properties")
            if name is None:
                found.append(part.get("items"))
            else:
                found.append(
                    named[name]
                    if isinstance(named, dict) and name in named
                    else part.get("additionalProperties")
                )
        nodes = [node for node in found if isinstance(node, dict)]
        return self.at(nodes[0] if len(nodes) == 1 else {"anyOf": nodes} if nodes else True)

    @cached_property
    def types(self) -> set[str]:
        """The JSON types that it names, which are none if it says nothing about them."""
        types: set[str] = set()
        for part in self._parts():
            types.update(kind for kind in _listed(part.get("type")) if isinstance(kind, str))
            if "type" not in part:
                for value in [part["const"]] if "const" in part else _listed(part.get("enum")):
                    types |= _TYPES[type(value)]
            if part.get("nullable") is True:
                types.add("null")
        return types

    def typed(self, text: str) -> Any:
        """The value that an unquoted text means. It stays a string unless it spells another of the types."""
        wanted = (self.types or {"array", "object"}) - {"string"}
        for value in _readings(text.strip()):
            if "integer" in wanted and "number" not in wanted and type(value) is float and value.is_integer():
                return int(value)
            if wanted & _TYPES[type(value)]:
                return value
        return text

    def standalone(self) -> Any:
        """It as a schema of its own, without the notes, which would only make a grammar long."""
        node = _without_notes(self.node)
        if self.node is self.root or not isinstance(node, dict) or '"$ref"' not in json.dumps(node):
            return node
        return node | _without_notes({key: self.root[key] for key in _DEFINITIONS if key in self.root})

    @property
    def separable(self) -> bool:
        """Whether its parts can stand alone, because its references point only to its definitions."""
        text = json.dumps(self.root)
        return text.count('"$ref": ') == sum(text.count(f'"$ref": "#/{key}/') for key in _DEFINITIONS)

    def _parts(self) -> Iterator[dict[str, Any]]:
        """It, and every schema that it refers to or combines. A cycle of references is followed once."""
        pending, seen = [self.node], set[int]()
        while pending and len(seen) < _MOST_PARTS:
            if isinstance(node := pending.pop(), dict) and id(node) not in seen:
                seen.add(id(node))
                yield node
                pending += [
                    each
                    for key in ("allOf", "anyOf", "oneOf")
                    for each in _listed(node.get(key))[:_MOST_PARTS]
                ]
                if "$ref" in node and (target := self.at(node).target):
                    pending.append(target.node)


def schemas_of(use: ToolUse | None) -> dict[str, Schema]:
    """The functions that may be called, with the schemas of their arguments."""
    return {each.name: Schema.of(each, required=use.required) for each in use.functions} if use else {}


def held_by_grammar(functions: Mapping[str, Schema]) -> dict[str, Schema]:
    """The same functions, where one whose schema is not enforced takes any object."""
    anything = {"type": "object"}
    return {name: each if each.enforced else Schema(anything, anything) for name, each in functions.items()}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _readings(text: str) -> Iterator[Any]:
    """What the text means as JSON, and then in Python, in which templates show values to a model."""
    if text.lower() in _WORDS:
        yield _WORDS[text.lower()]
    short_container = text.startswith(("[", "{")) and len(text) <= _LONGEST_LITERAL
    for read in (json.loads, ast.literal_eval) if short_container else (json.loads,):
        try:
            # The way back through JSON refuses what JSON lacks, and pydantic's parser bounds the depth.
            yield from_json(json.dumps(read(text), allow_nan=False))
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            continue


def _without_notes(node: Any) -> Any:
    if isinstance(node, list):
        return list(map(_without_notes, node))
    if not isinstance(node, dict):
        return node
    kept = {key: value for key, value in node.items() if key not in _NOTES - {"$schema"}}
    for key, value in kept.items():
        if key in _NESTED:
            kept[key] = _without_notes(value)
        elif key in _NAMED and isinstance(value, dict):
            kept[key] = {name: _without_notes(each) for name, each in value.items()}
    return kept
