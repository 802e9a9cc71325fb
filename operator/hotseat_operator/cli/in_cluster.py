"""The commands that the chart runs: `operator`, `agent`, `gateway`, and `hook` for its Jobs."""

import asyncio
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from hotseat_operator.cli.console import DEFAULT_PORT, Format, fail
from hotseat_operator.cli.doctor import show
from hotseat_operator.cli.garbage import collect_often
from hotseat_operator.cli.server_flags import AllowedOrigins, Health, TracesEndpoint, health_settings
from hotseat_shared import logs
from hotseat_shared.output import unblock_output

SettingsJson = Annotated[str, typer.Option(help="JSON, which the chart makes from its values.")]
LogFormat = Annotated[Format, typer.Option(envvar=logs.FORMAT_VARIABLE)]


class Hook(StrEnum):
    UNINSTALL = "uninstall"
    TEST = "test"


def operator(settings: SettingsJson, log_format: LogFormat = Format.TEXT) -> None:
    """Reconcile ModelDeployments and arbitrate the GPUs."""
    from hotseat_operator.kube.objects.settings import Settings
    from hotseat_operator.kube.programs.operator import run_operator

    _log_as_a_server(log_format)
    asyncio.run(run_operator(Settings.model_validate_json(settings)))


def agent(
    node: Annotated[str, typer.Option(envvar="NODE_NAME")],
    namespace: Annotated[str, typer.Option(help="Hotseat's own, where its heartbeat goes.")],
    health: Health = None,
    cpu_device: Annotated[
        list[str] | None, typer.Option(help="Publish a CPU device of this size, not GPUs.")
    ] = None,
    log_format: LogFormat = Format.TEXT,
) -> None:
    """Publish this node's devices as SharedGPUs, and watch their health."""
    from hotseat_operator.kube.programs.agent import run_agent
    from hotseat_shared.sizes import parse_size

    _log_as_a_server(log_format)
    sizes = [parse_size(size) for size in cpu_device or []]
    asyncio.run(run_agent(node, namespace, sizes, health_settings(health)))


def gateway(
    port: int = DEFAULT_PORT,
    metrics_port: Annotated[int, typer.Option(help="Serves /metrics alone, with no key.")] = 8081,
    api_key_dir: Annotated[Path | None, typer.Option(help="Each line of each file here is a key.")] = None,
    database_url_file: Annotated[
        Path | None, typer.Option(help="Holds the PostgreSQL URL of the store.")
    ] = None,
    watch_namespace: Annotated[list[str] | None, typer.Option(help="Default: all.")] = None,
    allowed_origins: AllowedOrigins = None,
    otlp_traces_endpoint: TracesEndpoint = None,
    log_format: LogFormat = Format.TEXT,
) -> None:
    """Serve every model in the cluster at one OpenAI endpoint."""
    from hotseat_operator.kube.programs.gateway import run_gateway

    _log_as_a_server(log_format)
    asyncio.run(
        run_gateway(
            port,
            metrics_port,
            api_key_dir,
            watch_namespace or [],
            allowed_origins or [],
            database_url_file,
            otlp_traces_endpoint,
        )
    )


def hook(which: Hook, settings: SettingsJson) -> None:
    """Stop the engines before an uninstall, or check an installation."""
    from hotseat_operator.kube.objects.settings import Settings
    from hotseat_operator.kube.programs import hooks
    from hotseat_operator.kube.runtime.client import Client

    async def run(chosen: Settings) -> None:
        async with Client.in_cluster() as client:
            if which == Hook.UNINSTALL:
                await hooks.stop_engines(client, chosen)
                return
            checks, passed = await hooks.check(client, chosen)
        show(checks)
        if not passed:
            fail(*(check.message for check in checks if check.result == "failed"))
        print("An operator leads, the pool has a GPU, and the gateway answers.")

    logs.configure()
    asyncio.run(run(Settings.model_validate_json(settings)))


def _log_as_a_server(log_format: Format) -> None:
    collect_often()
    unblock_output()
    logs.configure(log_format)
