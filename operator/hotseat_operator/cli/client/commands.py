"""The flags of the commands that talk to a `hotseat up` or a cluster."""

import asyncio
from pathlib import Path
from typing import Annotated

import typer

from hotseat_operator.api.gpu_health import CordonRequest
from hotseat_operator.cli.console import DEFAULT_PORT, Format, Output, check_namespace, fail
from hotseat_operator.cli.keys import ClientKey
from hotseat_operator.cli.manifests import AnyFiles, Files, MoreFiles, note_cluster_fields, read_models

Url = Annotated[str | None, typer.Option(help=f"Of `hotseat up`. Default: port {DEFAULT_PORT} here.")]
InCluster = Annotated[str | None, typer.Option(help="Talk to a cluster instead.")]
Namespace = Annotated[str | None, typer.Option("--namespace", "-n", help="The model's namespace.")]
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


def apply(files: Files, more_files: MoreFiles = None, url: Url = None, api_key: ClientKey = None) -> None:
    """Add models to a running `hotseat up`, or change them. The others are left alone."""
    from hotseat_operator.cli.client import changes
    from hotseat_operator.cli.client.targets import only_up

    models = read_models([*files, *(more_files or [])], local=True)
    note_cluster_fields(models)
    asyncio.run(changes.apply(only_up(url, api_key, "apply"), models))


def delete(
    names: Annotated[list[str] | None, typer.Argument(metavar="[NAME]...", help="The models.")] = None,
    files: AnyFiles = None,
    namespace: Namespace = None,
    ignore_not_found: Annotated[
        bool, typer.Option("--ignore-not-found", help="A model that does not exist is no error.")
    ] = False,
    url: Url = None,
    api_key: ClientKey = None,
) -> None:
    """Remove models from a running `hotseat up`. Their open requests finish first."""
    from hotseat_operator.cli.client import changes
    from hotseat_operator.cli.client.targets import only_up

    check_namespace(namespace)
    if not (names or files):
        fail("give the name of a model, or -f FILE", status=2)
    if files and namespace:
        fail("a manifest names its own namespace; leave out --namespace", status=2)
    named: list[tuple[str, str | None]]
    if files:
        # A shell expands `-f *.yaml` so that only the first file has the flag.
        models = read_models([*files, *map(Path, names or [])], local=True)
        named = [(model.metadata.name, model.metadata.namespace) for model in models]
    else:
        named = [(name, namespace) for name in changes.without_kind(names or [])]
    asyncio.run(changes.delete(only_up(url, api_key, "delete"), named, may_be_gone=ignore_not_found))


def logs(
    name: Annotated[str, typer.Argument(help="The model.")],
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep showing new lines.")] = False,
    namespace: Namespace = None,
    url: Url = None,
    api_key: ClientKey = None,
    kubeconfig: InCluster = None,
    context: InCluster = None,
) -> None:
    """Show the log of all of one model's replicas."""
    from hotseat_operator.cli.client.changes import without_kind
    from hotseat_operator.cli.client.logs import show_logs
    from hotseat_operator.cli.client.targets import chosen

    check_namespace(namespace)
    (name,) = without_kind([name])
    asyncio.run(show_logs(chosen(url, api_key, kubeconfig, context), name, namespace, follow=follow))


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
