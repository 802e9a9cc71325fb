"""The API keys of `hotseat up`, as flags of that command and of the commands that talk to it."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import typer

from hotseat_operator.cli.console import fail

if TYPE_CHECKING:
    from hotseat_operator.gateway.accounts.key_lines import Key

KEY_VARIABLE = "HOTSEAT_API_KEY"

ServerKeys = Annotated[
    list[str] | None,
    typer.Option(
        help="Ask clients for this key, which may be followed by name=, namespaces=, rpm=, tpm= and "
        f"concurrency=; may be repeated. Default: the lines of ${KEY_VARIABLE}."
    ),
]
ClientKey = Annotated[str | None, typer.Option(envvar=KEY_VARIABLE, help="A key of that gateway.")]


@dataclass(frozen=True)
class ExampleKey:
    """The key of the request that `hotseat up` offers to try."""

    # What a shell expands to the key, which is itself never printed.
    expression: str
    namespaces: frozenset[str] | None


@dataclass(frozen=True)
class _Line:
    number: int
    text: str
    key: "Key"

    @property
    def token(self) -> str:
        """What a client sends, which is the line without its settings."""
        return _trimmed(self.text).split()[0] if self.has_settings else _trimmed(self.text)

    @property
    def has_settings(self) -> bool:
        return self.key.limited or self.key.name is not None


def server_keys(flags: list[str] | None) -> "tuple[list[Key], ExampleKey | None]":
    """Reads the keys, and removes their variable from the environment so that engines do not inherit it."""
    from hotseat_operator.gateway.accounts.key_lines import names_of

    variable, source = os.environ.pop(KEY_VARIABLE, None), "--api-key" if flags else KEY_VARIABLE
    values = [_lines(value, source) for value in flags or ([] if variable is None else [variable])]
    if not values:
        return [], None
    if not all(values):
        fail(f"{source} is empty; to serve without a key, leave it out")
    lines = [line for value in values for line in value]
    names = names_of(line.key for line in lines)
    if any(line.key.digest not in names for line in lines):
        fail(f"{source} gives one key two names; keep one of them")
    widest = _widest(lines)
    expression = f"${KEY_VARIABLE}" if flags or variable == widest.token else _picking(widest)
    return [line.key for line in lines], ExampleKey(expression, widest.key.namespaces)


def client_key(value: str | None) -> str | None:
    """The key to send. The value may be all that `hotseat up` was given, with several lines and limits."""
    lines = _lines(value or "", f"--api-key or {KEY_VARIABLE}")
    return _widest(lines).token if lines else None


def _lines(value: str, source: str) -> list[_Line]:
    """Among several lines, one that begins with # is a comment, as it is in a cluster's Secret."""
    from hotseat_operator.gateway.accounts.key_lines import Key

    filled = [(number, text) for number, text in enumerate(value.split("\n"), 1) if _trimmed(text)]
    try:
        return [
            _Line(number, text, Key.parse(os.fsencode(_trimmed(text))))
            for number, text in filled
            if len(filled) == 1 or not _trimmed(text).startswith("#")
        ]
    except ValueError as error:
        fail(f"{source} {error}")


def _trimmed(text: str) -> str:
    return text.removeprefix("\ufeff").strip()


def _widest(lines: list[_Line]) -> _Line:
    """The first key that has no limit, or else the first that reaches every namespace, or else the first."""
    from hotseat_operator.gateway.accounts.key_lines import UNLIMITED, names_of

    names = names_of(line.key for line in lines)
    confined = {line.key.digest for line in lines if line.key.namespaces is not None}
    rated = {names.get(line.key.digest) for line in lines if line.key.rates != UNLIMITED}

    def narrowness(line: _Line) -> tuple[bool, ...]:
        key = line.key
        return key.digest in confined, key.namespaces is None, names.get(key.digest) in rated

    return min(lines, key=narrowness)


def _picking(line: _Line) -> str:
    """A shell's expression for one key among the variable's lines."""
    steps = [f'printf %s "${KEY_VARIABLE}"', f"sed -n {line.number}p"]
    if not line.text.replace("\t", " ").isprintable():
        steps.append("LC_ALL=C tr -cd '[:print:]\\t'")
    if line.has_settings:
        steps.append("awk '{print $1}'")
    return f"$({' | '.join(steps)})"
