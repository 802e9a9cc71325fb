"""The flags of the commands that talk to a `hotseat up` or a cluster."""

import asyncio
from typing import Annotated

import typer

from hotseat_operator.api.gpu_health import CordonRequest
from hotseat_operator.cli.console import DEFAULT_PORT, Format, Output, check_namespace
from hotseat_operator.cli.keys import ClientKey

Url = Annotated[str | None, typer.Option(help=f"Of `hotseat up`. Default: port {DEFAULT_PORT} here.")]
InCluster = Annotated[str | None, typer.Option(help="Talk to a cluster instead.")]
Gpu = Annotated[str, typer.Argument(help="Its name, as `hotseat status` shows it, or its UUID.")]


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
    from hotseat_operator.cli.client.status import status
    from hotseat_operator.cli.client.targets import chosen

    check_namespace(namespace)
    target = chosen(url, api_key, kubeconfig, context, namespace)
    asyncio.run(status(target, namespace, json=output == Format.JSON, watch=watch))


def cordon(
    gpu: Gpu,
    url: Url = None,
    api_key: ClientKey = None,
    kubeconfig: InCluster = None,
    context: InCluster = None,
) -> None:
    """Take a GPU out of service, and move its models off."""
    from hotseat_operator.cli.client.cordon import set_cordon
    from hotseat_operator.cli.client.targets import chosen

    asyncio.run(set_cordon(chosen(url, api_key, kubeconfig, context), gpu, CordonRequest(unschedulable=True)))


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
    from hotseat_operator.cli.client.cordon import set_cordon
    from hotseat_operator.cli.client.targets import chosen

    request = CordonRequest.model_validate({"unschedulable": False, "wasReset": was_reset})
    asyncio.run(set_cordon(chosen(url, api_key, kubeconfig, context), gpu, request))
