"""`-f`, for the commands that read manifests."""

from pathlib import Path
from typing import Annotated

import typer

from hotseat_operator.api.manifests import Judge, read_manifests
from hotseat_operator.api.model_deployment import ModelDeployment
from hotseat_operator.cli.console import fail, note

Files = Annotated[
    list[Path], typer.Option("--filename", "-f", help="A manifest, a folder of them, or - for stdin.")
]
MoreFiles = Annotated[list[Path] | None, typer.Argument(hidden=True, metavar="[FILE]...")]


def read_models(files: list[Path], judge_args: Judge | None = None) -> list[ModelDeployment]:
    manifests = read_manifests(files, judge_args)
    for message in manifests.notes:
        note(message)
    if manifests.errors:
        fail(*manifests.errors)
    return manifests.models
