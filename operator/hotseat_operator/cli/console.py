"""What all commands share: the output flag, notes on standard error, and failing with a message."""

import enum
import re
import sys
from typing import Annotated, NoReturn

import typer

from hotseat_operator.api.fields import DNS_LABEL

DEFAULT_PORT = 8080


class Format(enum.StrEnum):
    TEXT = "text"
    JSON = "json"


Output = Annotated[Format, typer.Option("--output", "-o")]


def note(message: str) -> None:
    print(f"hotseat: {message}", file=sys.stderr)


def fail(*messages: str, status: int = 1) -> NoReturn:
    for message in messages:
        note(f"error: {message}")
    raise typer.Exit(status)


def check_namespace(namespace: str | None) -> None:
    if namespace is not None and not re.fullmatch(DNS_LABEL, namespace):
        fail(f"--namespace {namespace!r} must be lower-case letters, digits and -")
