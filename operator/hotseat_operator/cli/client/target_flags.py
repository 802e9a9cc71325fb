"""The flags that name what a command talks to. `targets.py` connects to it."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from hotseat_operator.cli.console import DEFAULT_PORT
from hotseat_operator.cli.keys import ClientKey

_Url = Annotated[str | None, typer.Option(help=f"Of `hotseat up`. Default: port {DEFAULT_PORT} here.")]
_InCluster = Annotated[str | None, typer.Option(help="Talk to a cluster instead.")]


@dataclass(frozen=True)
class UpFlags:
    url: _Url = None
    api_key: ClientKey = None


@dataclass(frozen=True)
class TargetFlags(UpFlags):
    kubeconfig: _InCluster = None
    context: _InCluster = None


def with_target_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Typer has no groups of flags, so it is shown the fields of the command's first parameter instead."""
    group, *own = inspect.signature(command).parameters.values()
    shared = inspect.signature(group.annotation).parameters

    @functools.wraps(command)
    def run(**values: Any) -> None:
        flags = group.annotation(**{name: values.pop(name) for name in shared})
        command(flags, **values)

    run.__signature__ = inspect.Signature([*own, *shared.values()])  # type: ignore[attr-defined]
    return run
