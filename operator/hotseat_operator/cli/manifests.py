"""`-f`, for the commands that read manifests."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from hotseat_operator.api.manifests import Judge, read_manifests
from hotseat_operator.api.model_deployment import ModelDeployment
from hotseat_operator.cli.console import fail, note

_FILES = typer.Option("--filename", "-f", help="A manifest, a folder of them, or - for stdin.")
Files = Annotated[list[Path], _FILES]
AnyFiles = Annotated[list[Path] | None, _FILES]
MoreFiles = Annotated[list[Path] | None, typer.Argument(hidden=True, metavar="[FILE]...")]


def read_models(
    files: list[Path], judge_args: Judge | None = None, *, local: bool = False
) -> list[ModelDeployment]:
    manifests = read_manifests(files, judge_args, local=local)
    for message in manifests.notes:
        note(message)
    if manifests.errors:
        fail(*manifests.errors)
    return manifests.models


def note_cluster_fields(models: Iterable[ModelDeployment]) -> None:
    """Warns of the fields that `hotseat up` ignores."""
    for model in models:
        spec = model.spec
        if spec.pod_template or spec.hf_token_secret_ref or spec.source_secret_ref:
            note(
                f"{model.key}: podTemplate, hfTokenSecretRef and sourceSecretRef need a cluster; "
                "engines get the environment of `hotseat up`"
            )
