"""`hotseat doctor`: checks this machine or a cluster, and says what to change."""

import asyncio
import json
import re
from typing import Annotated

import typer

from hotseat_operator.api.views.checks import Check
from hotseat_operator.cli.console import Format, Output, check_namespace, fail, note

_MARKS = {"ok": "ok", "warning": "warn", "failed": "FAIL"}


def doctor(
    kubeconfig: Annotated[str | None, typer.Option(help="Check a cluster instead of this machine.")] = None,
    context: Annotated[str | None, typer.Option(help="Check a cluster instead of this machine.")] = None,
    namespace: Annotated[
        str | None,
        typer.Option("--namespace", "-n", help="Hotseat's. Default: where it is installed, else hotseat."),
    ] = None,
    node_selector: Annotated[
        str | None,
        typer.Option(
            metavar="LABEL=VALUE,...",
            help="Before an install: the pool. Default: nvidia.com/gpu.present=true.",
        ),
    ] = None,
    image: Annotated[
        str | None,
        typer.Option(help="Before an install: any image with a shell and glibc, for the probe Pods."),
    ] = None,
    output: Output = Format.TEXT,
) -> None:
    """Check this machine, or a cluster before or after the install, and say what to change.

    Exits with 1 if a check fails. In a cluster it runs a short Pod on each GPU node.
    """
    from hotseat_operator.cli.client.targets import names_a_cluster

    check_namespace(namespace)
    if names_a_cluster(kubeconfig, context):
        checks = asyncio.run(_check_cluster(kubeconfig, context, namespace, _labels(node_selector), image))
    elif namespace or node_selector or image:
        fail(
            "--namespace, --node-selector and --image need a cluster; name one with --kubeconfig or --context"
        )
    else:
        from hotseat_operator.local.doctor import check_machine

        checks = check_machine()
    passed = all(check.result != "failed" for check in checks)
    if output == Format.JSON:
        print(json.dumps({"passed": passed, "checks": [check.dump() for check in checks]}, indent=2))
    else:
        show(checks)
    raise typer.Exit(0 if passed else 1)


def show(checks: list[Check]) -> None:
    width = max(len(check.name) for check in checks)
    for check in checks:
        print(f"{_MARKS[check.result]:<4}  {check.name:<{width}}  {check.message}", flush=True)


async def _check_cluster(
    kubeconfig: str | None,
    context: str | None,
    namespace: str | None,
    selector: dict[str, str] | None,
    image: str | None,
) -> list[Check]:
    # These imports are late because the Kubernetes client takes a second to import.
    from hotseat_operator.kube.doctor.checks import check_before_install, check_installation
    from hotseat_operator.kube.doctor.installation import default_settings, installed_settings
    from hotseat_operator.kube.runtime.client import ApiError, Client

    try:
        async with await Client.from_kubeconfig(kubeconfig, context) as client:
            note(f"checking the cluster at {client.server}")
            if settings := await installed_settings(client, namespace):
                if selector is not None or image:
                    note("Hotseat is installed, so its own values count, and not --node-selector or --image")
                found = Check.ok("install", f"Hotseat is in namespace {settings.namespace}")
                return [found, *await check_installation(client, settings)]
            settings = await default_settings(client, namespace, selector, image)
            found = Check.ok(
                "install", "Hotseat is not installed, so these checks are for the chart's defaults"
            )
            return [found, *await check_before_install(client, settings)]
    except ApiError as error:
        fail(f"{error}.{' Run it with the rights that the install needs.' if error.status == 403 else ''}")


def _labels(selector: str | None) -> dict[str, str] | None:
    if selector is None:
        return None
    pairs = [
        re.fullmatch(r"\s*([\w./-]+)==?([\w.-]*)\s*", term) for term in selector.split(",") if term.strip()
    ]
    if not all(pairs):
        fail(f"--node-selector {selector!r} must be like nvidia.com/gpu.present=true,team=blue")
    return {pair[1]: pair[2] for pair in pairs if pair}
