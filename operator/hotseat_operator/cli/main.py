"""The commands and their flags. Each imports what it needs when it runs, so that the others start quickly."""

import asyncio
import gc
import importlib.metadata
import json
import logging
import os
from pathlib import Path
from typing import Annotated

import typer
import yaml
from rich.console import Console

from hotseat_operator.api.gpu_health import CordonRequest
from hotseat_operator.api.manifests import Judge, read_manifests
from hotseat_operator.api.model_deployment import ModelDeployment
from hotseat_operator.cli import bench, in_cluster
from hotseat_operator.cli.console import DEFAULT_PORT, Format, Output, check_namespace, fail, note
from hotseat_operator.cli.doctor import doctor
from hotseat_operator.cli.health_flags import Health, health_settings
from hotseat_operator.cli.keys import ClientKey, ServerKeys, server_keys
from hotseat_operator.cli.origins import AllowedOrigins
from hotseat_operator.cli.simulate import simulate
from hotseat_operator.cli.simulate_flags import NoConflicts
from hotseat_operator.cli.unknown_flags import CheckingGroup
from hotseat_shared import logs
from hotseat_shared.output import unblock_output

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


Files = Annotated[
    list[Path], typer.Option("--filename", "-f", help="A manifest, a folder of them, or - for stdin.")
]
MoreFiles = Annotated[list[Path] | None, typer.Argument(hidden=True, metavar="[FILE]...")]
Url = Annotated[str | None, typer.Option(help=f"Of `hotseat up`. Default: port {DEFAULT_PORT} here.")]
InCluster = Annotated[str | None, typer.Option(help="Talk to a cluster instead.")]
Gpu = Annotated[str, typer.Argument(help="Its name, as `hotseat status` shows it, or its UUID.")]


@app.command()
def up(
    files: Files,
    more_files: MoreFiles = None,
    device: Annotated[
        list[str] | None,
        typer.Option(
            help="cuda:N, a GPU's UUID or cpu:SIZE. Default: every visible GPU, else half of free memory."
        ),
    ] = None,
    host: str = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535)] = DEFAULT_PORT,
    api_key: ServerKeys = None,
    allowed_origins: AllowedOrigins = None,
    state_dir: Annotated[Path | None, typer.Option(help="Default: ~/.local/state/hotseat/up.")] = None,
    health: Health = None,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Show the engines' whole logs.")] = False,
) -> None:
    """Run ModelDeployments on this machine, behind one OpenAI endpoint."""
    from hotseat_operator.cli.progress import Progress
    from hotseat_operator.local import up as local
    from hotseat_operator.local.errors import CannotStart
    from hotseat_operator.local.state_dir import default_state_dir

    models, settings = _models([*files, *(more_files or [])]), health_settings(health)
    for model in models:
        if model.spec.pod_template or model.spec.hf_token_secret_ref:
            note(
                f"{model.key}: podTemplate and hfTokenSecretRef need a cluster; engines get this environment"
            )
    keys, example_key = server_keys(api_key)
    # Whether the output is a terminal can be told only before a pipe takes its place.
    console = Console(force_terminal=Console().is_terminal)
    unblock_output()
    reachable = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    url = f"http://[{reachable}]:{port}" if ":" in reachable else f"http://{reachable}:{port}"
    try:
        with console.status("starting") as spinner:
            # It reads its engines' logs, and shows them as text.
            os.environ.pop(logs.FORMAT_VARIABLE, None)
            logs.configure(level=logging.INFO if verbose else logging.WARNING, text="%(message)s")
            show = Progress(console, spinner, url, example_key).show
            folder = state_dir or default_state_dir()
            origins = allowed_origins or []
            asyncio.run(local.up(models, device or [], host, port, keys, folder, settings, show, origins))
    except CannotStart as error:
        fail(str(error))


@app.command()
def status(
    output: Output = Format.TEXT,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Keep showing changes.")] = False,
    namespace: Annotated[
        str | None, typer.Option("--namespace", "-n", help="Only its models, and their GPUs. Default: all.")
    ] = None,
    url: Url = None,
    api_key: ClientKey = None,
    kubeconfig: InCluster = None,
    context: InCluster = None,
) -> None:
    """Show who holds each GPU and who waits, and each model's state."""
    from hotseat_operator.cli.status import status
    from hotseat_operator.cli.targets import chosen

    check_namespace(namespace)
    target = chosen(url, api_key, kubeconfig, context, namespace)
    asyncio.run(status(target, namespace, json=output == Format.JSON, watch=watch))


@app.command()
def cordon(
    gpu: Gpu,
    url: Url = None,
    api_key: ClientKey = None,
    kubeconfig: InCluster = None,
    context: InCluster = None,
) -> None:
    """Take a GPU out of service, and move its models off."""
    from hotseat_operator.cli.cordon import set_cordon
    from hotseat_operator.cli.targets import chosen

    asyncio.run(set_cordon(chosen(url, api_key, kubeconfig, context), gpu, CordonRequest(unschedulable=True)))


@app.command()
def uncordon(
    gpu: Gpu,
    was_reset: Annotated[
        bool, typer.Option("--was-reset", help="You have reset it after a hard fault.")
    ] = False,
    url: Url = None,
    api_key: ClientKey = None,
    kubeconfig: InCluster = None,
    context: InCluster = None,
) -> None:
    """Put a GPU back in service, unless it still has a fault."""
    from hotseat_operator.cli.cordon import set_cordon
    from hotseat_operator.cli.targets import chosen

    request = CordonRequest.model_validate({"unschedulable": False, "wasReset": was_reset})
    asyncio.run(set_cordon(chosen(url, api_key, kubeconfig, context), gpu, request))


@app.command()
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


@app.command()
def validate(files: Files, more_files: MoreFiles = None, output: Output = Format.TEXT) -> None:
    """Check manifests, and print them with their defaults filled in."""
    from hotseat_operator.cli.engine_args import judge_args

    models = _models([*files, *(more_files or [])], judge_args)
    manifests = [model.with_defaults() for model in models]
    if output == Format.JSON:
        print(json.dumps({"apiVersion": "v1", "kind": "List", "items": manifests}, indent=2))
    else:
        print(yaml.safe_dump_all(manifests, sort_keys=False), end="")


app.command()(doctor)
app.command(cls=NoConflicts)(simulate)
for command in (in_cluster.operator, in_cluster.agent, in_cluster.gateway, in_cluster.hook):
    app.command(rich_help_panel="In-cluster processes")(command)


def main() -> None:
    # Modules are never garbage, and scanning them again and again would take a quarter of a start.
    gc.freeze()
    gc.set_threshold(20_000)
    try:
        app()
    finally:
        gc.freeze()


def _models(files: list[Path], judge_args: Judge | None = None) -> list[ModelDeployment]:
    manifests = read_manifests(files, judge_args)
    for message in manifests.notes:
        note(message)
    if manifests.errors:
        fail(*manifests.errors)
    return manifests.models
