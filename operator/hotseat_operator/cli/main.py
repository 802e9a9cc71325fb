"""The commands and their flags. Each imports what it needs when it runs, so that the others start quickly."""

import gc
import importlib.metadata
import json
from pathlib import Path
from typing import Annotated

import typer
import yaml

from hotseat_operator.cli import in_cluster
from hotseat_operator.cli.bench import command as bench
from hotseat_operator.cli.client import commands as client
from hotseat_operator.cli.client.usage import usage
from hotseat_operator.cli.console import Format, Output
from hotseat_operator.cli.doctor import doctor
from hotseat_operator.cli.garbage import collect_seldom
from hotseat_operator.cli.manifests import Files, MoreFiles, read_models
from hotseat_operator.cli.simulate.command import simulate
from hotseat_operator.cli.simulate.flags import NoConflicts
from hotseat_operator.cli.unknown_flags import CheckingGroup
from hotseat_operator.cli.up.command import up

app = typer.Typer(
    cls=CheckingGroup,
    help="Many language models take turns on few GPUs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.add_typer(bench.app, name="bench")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"hotseat {importlib.metadata.version('hotseat')}")
        raise typer.Exit


@app.callback()
def _before(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print it and exit.")
    ] = False,
) -> None:
    """Takes the flags that come before any command."""


def health(
    file: Annotated[
        Path | None, typer.Argument(help="Saved output, or - for stdin. Default: ask nvidia-smi.")
    ] = None,
    output: Output = Format.TEXT,
) -> None:
    """Judge this machine's GPUs, or saved nvidia-smi output or a kernel log.

    Exits with 0 for no fault, 1 for a fault of a GPU or the node, and 2 for text that is not such output.
    """
    from hotseat_operator.cli.health import health

    raise typer.Exit(health(file, as_json=output == Format.JSON))


def validate(files: Files, more_files: MoreFiles = None, output: Output = Format.TEXT) -> None:
    """Check manifests, and print them with their defaults filled in."""
    from hotseat_operator.cli.engine_args import judge_args

    models = read_models([*files, *(more_files or [])], judge_args)
    manifests = [model.with_defaults() for model in models]
    if output == Format.JSON:
        print(json.dumps({"apiVersion": "v1", "kind": "List", "items": manifests}, indent=2))
    else:
        print(yaml.safe_dump_all(manifests, sort_keys=False), end="")


for command in (
    up,
    client.apply,
    client.delete,
    client.status,
    client.logs,
    client.cordon,
    client.uncordon,
    usage,
    health,
    validate,
    doctor,
):
    app.command()(command)
app.command(cls=NoConflicts)(simulate)
for process in (in_cluster.operator, in_cluster.agent, in_cluster.gateway, in_cluster.hook):
    app.command(rich_help_panel="In-cluster processes")(process)


def main() -> None:
    collect_seldom()
    try:
        app()
    finally:
        gc.freeze()
