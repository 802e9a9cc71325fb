"""The flags of the commands that talk to a `hotseat up` or a cluster."""

import asyncio
from pathlib import Path
from typing import Annotated

import typer

from hotseat_operator.api.gpu_health import CordonRequest
from hotseat_operator.cli.client.target_flags import TargetFlags, UpFlags, with_target_flags
from hotseat_operator.cli.console import Format, Output, check_namespace, fail
from hotseat_operator.cli.manifests import AnyFiles, Files, MoreFiles, note_cluster_fields, read_models

Namespace = Annotated[str | None, typer.Option("--namespace", "-n", help="The model's namespace.")]
Gpu = Annotated[str, typer.Argument(help="Its name, as `hotseat status` shows it, or its UUID.")]


@with_target_flags
def status(
    flags: TargetFlags,
    output: Output = Format.TEXT,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Keep showing changes.")] = False,
    namespace: Annotated[
        str | None, typer.Option("--namespace", "-n", help="Only its models, and their GPUs. Default: all.")
    ] = None,
) -> None:
    """Show who holds each GPU and who waits, and each model's state."""
    from hotseat_operator.cli.client.status import status
    from hotseat_operator.cli.client.targets import chosen

    check_namespace(namespace)
    target = chosen(flags, namespace)
    asyncio.run(status(target, namespace, json=output == Format.JSON, watch=watch))


@with_target_flags
def apply(flags: UpFlags, files: Files, more_files: MoreFiles = None) -> None:
    """Add models to a running `hotseat up`, or change them. The others are left alone."""
    from hotseat_operator.cli.client import changes
    from hotseat_operator.cli.client.targets import only_up

    models = read_models([*files, *(more_files or [])], local=True)
    note_cluster_fields(models)
    asyncio.run(changes.apply(only_up(flags, "apply"), models))


@with_target_flags
def delete(
    flags: UpFlags,
    names: Annotated[list[str] | None, typer.Argument(metavar="[NAME]...", help="The models.")] = None,
    files: AnyFiles = None,
    namespace: Namespace = None,
    ignore_not_found: Annotated[
        bool, typer.Option("--ignore-not-found", help="A model that does not exist is no error.")
    ] = False,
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
    asyncio.run(changes.delete(only_up(flags, "delete"), named, may_be_gone=ignore_not_found))


@with_target_flags
def logs(
    flags: TargetFlags,
    name: Annotated[str, typer.Argument(help="The model.")],
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep showing new lines.")] = False,
    namespace: Namespace = None,
) -> None:
    """Show the log of all of one model's replicas."""
    from hotseat_operator.cli.client.changes import without_kind
    from hotseat_operator.cli.client.logs import show_logs
    from hotseat_operator.cli.client.targets import chosen

    check_namespace(namespace)
    (name,) = without_kind([name])
    asyncio.run(show_logs(chosen(flags), name, namespace, follow=follow))


@with_target_flags
def cordon(flags: TargetFlags, gpu: Gpu) -> None:
    """Take a GPU out of service, and move its models off."""
    from hotseat_operator.cli.client.cordon import set_cordon
    from hotseat_operator.cli.client.targets import chosen

    asyncio.run(set_cordon(chosen(flags), gpu, CordonRequest(unschedulable=True)))


@with_target_flags
def uncordon(
    flags: TargetFlags,
    gpu: Gpu,
    was_reset: Annotated[
        bool, typer.Option("--was-reset", help="You have reset it after a hard fault.")
    ] = False,
) -> None:
    """Put a GPU back in service, unless it still has a fault."""
    from hotseat_operator.cli.client.cordon import set_cordon
    from hotseat_operator.cli.client.targets import chosen

    request = CordonRequest.model_validate({"unschedulable": False, "wasReset": was_reset})
    asyncio.run(set_cordon(chosen(flags), gpu, request))
