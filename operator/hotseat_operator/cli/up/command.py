"""The flags of `hotseat up`."""

import asyncio
import logging
import os
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from hotseat_operator.cli.console import DEFAULT_PORT, fail
from hotseat_operator.cli.garbage import collect_often
from hotseat_operator.cli.keys import ServerKeys, server_keys
from hotseat_operator.cli.manifests import AnyFiles, note_cluster_fields
from hotseat_operator.cli.server_flags import AllowedOrigins, Health, TracesEndpoint, health_settings
from hotseat_shared import logs
from hotseat_shared.output import unblock_output
from hotseat_shared.tracing import ENDPOINT_VARIABLE


def up(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="[MODEL]...", help="A name on the hub, or a folder. It needs no manifest."),
    ] = None,
    files: AnyFiles = None,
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
    otlp_traces_endpoint: TracesEndpoint = None,
    state_dir: Annotated[Path | None, typer.Option(help="Default: ~/.local/state/hotseat/up.")] = None,
    health: Health = None,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Show the engines' whole logs.")] = False,
) -> None:
    """Run models on this machine, behind one OpenAI endpoint."""
    from hotseat_operator.cli.up.models import models_to_run
    from hotseat_operator.cli.up.progress import Progress
    from hotseat_operator.local import up as local
    from hotseat_operator.local.errors import CannotStart
    from hotseat_operator.local.state_dir import default_state_dir

    models, settings = models_to_run(arguments or [], files or []), health_settings(health)
    note_cluster_fields(models)
    keys, example_key = server_keys(api_key)
    if otlp_traces_endpoint:
        # The gateway and the engines read it there.
        os.environ[ENDPOINT_VARIABLE] = otlp_traces_endpoint
    # Whether the output is a terminal can be told only before a pipe takes its place.
    console = Console(force_terminal=Console().is_terminal)
    unblock_output()
    collect_often()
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
