"""What the commands talk to: a `hotseat up`, or a cluster."""

import contextlib
import json
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from rich.console import Console

from hotseat_operator.api.gpu_health import CordonRequest
from hotseat_operator.api.views.overview import Overview
from hotseat_operator.cli.client.target_flags import TargetFlags, UpFlags
from hotseat_operator.cli.client.up_client import Missing, NoAnswer, UpClient
from hotseat_operator.cli.console import fail, note
from hotseat_operator.cli.keys import KEY_VARIABLE, client_key

_GATEWAY_ADVICE = "Name its own address with --url."


@dataclass(frozen=True)
class Target:
    name: str
    overview: Callable[[], Awaitable[Overview]]
    set_cordon: Callable[[str, CordonRequest], Awaitable[object]]
    # It takes a model's name, its namespace if one was given, and whether to follow.
    logs: Callable[[str, str | None, bool], AsyncIterator[bytes]]
    # It takes one of the gateway's paths and a query, and returns the body.
    get: Callable[[str, dict[str, str]], Awaitable[bytes]]


def names_a_cluster(kubeconfig: str | None, context: str | None) -> bool:
    return bool(kubeconfig or context) or Path(sys.argv[0]).name == "kubectl-hotseat"


@contextlib.asynccontextmanager
async def chosen(flags: TargetFlags, namespace: str | None = None) -> AsyncIterator[Target]:
    """Yields the target, and names it on standard error. If it cannot be reached, the command fails."""
    if flags.url and (flags.kubeconfig or flags.context):
        fail("--url names a `hotseat up`, and --kubeconfig or --context a cluster; give one of them")
    cluster = not flags.url and names_a_cluster(flags.kubeconfig, flags.context)
    async with _cluster(flags, namespace) if cluster else _up(flags) as target:
        with _talking_to(target.name):
            yield target


@contextlib.asynccontextmanager
async def only_up(flags: UpFlags, verb: str) -> AsyncIterator[UpClient]:
    """Works like `chosen`, for the commands that a cluster leaves to kubectl."""
    if not flags.url and names_a_cluster(None, None):
        fail(f"use `kubectl {verb}` for a cluster, or --url for a `hotseat up`")
    async with contextlib.aclosing(UpClient(flags.url, flags.api_key)) as up:
        with _talking_to(up.title):
            yield up


@contextlib.contextmanager
def _talking_to(name: str) -> Iterator[None]:
    Console(stderr=True).print(name, style="dim", markup=False, highlight=False, soft_wrap=True)
    try:
        yield
    except (NoAnswer, Missing) as error:
        fail(str(error))


@contextlib.asynccontextmanager
async def _up(flags: UpFlags) -> AsyncIterator[Target]:
    async with contextlib.aclosing(UpClient(flags.url, flags.api_key)) as up:
        yield Target(up.title, up.overview, up.set_cordon, up.logs, up.get)


@contextlib.asynccontextmanager
async def _cluster(flags: TargetFlags, namespace: str | None) -> AsyncIterator[Target]:
    # These are imported late, since the Kubernetes client takes a second to load.
    from hotseat_operator.kube.programs.gateway_proxy import ask_gateway
    from hotseat_operator.kube.programs.logs import find_model, model_log
    from hotseat_operator.kube.programs.overview import cluster_overview, set_cordon
    from hotseat_operator.kube.runtime.client import ApiError, Client

    try:
        async with await Client.from_kubeconfig(flags.kubeconfig, flags.context) as client:

            async def overview() -> Overview:
                try:
                    return await cluster_overview(client, namespace)
                except ApiError as error:
                    if error.status in (0, 429) or error.status >= 500:
                        raise NoAnswer(f"{error}.") from None
                    raise

            async def logs(name: str, namespace: str | None, follow: bool) -> AsyncIterator[bytes]:
                if not (model := await find_model(client, name, namespace)):
                    where = namespace or name.rpartition("/")[0] or client.namespace
                    raise Missing(f"model {name} is not found in namespace {where}; name another with -n")
                silent = True
                try:
                    async for line in model_log(client, model, follow=follow):
                        silent = False
                        yield line
                except ApiError as error:
                    fail(f"{error}.")
                if silent:
                    note(f"no Pod of model {name} has a log now; `hotseat status` shows its state")

            async def get(path: str, query: dict[str, str]) -> bytes:
                try:
                    status, body = await ask_gateway(client, path, query, client_key(flags.api_key))
                except ApiError as error:
                    fail(f"cannot reach the gateway: {error}. {_GATEWAY_ADVICE}")
                if status != 200:
                    fail(_gateway_fault(status, body))
                return body

            yield Target(f"cluster at {client.server}", overview, partial(set_cordon, client), logs, get)
    except ApiError as error:
        advice = {403: " `status --namespace` needs fewer rights.", 404: " Is the Hotseat chart installed?"}
        fail(f"{error}.{advice.get(error.status, '')}")


def _gateway_fault(status: int, body: bytes) -> str:
    with contextlib.suppress(ValueError):
        match json.loads(body):
            case {"error": {"code": "invalid_api_key"}}:
                return f"the gateway needs one of its keys; give it with --api-key or {KEY_VARIABLE}"
            case {"error": {"message": str(message)}}:
                return message
            case {"message": str(message)}:
                return f"cannot reach the gateway: {message}. {_GATEWAY_ADVICE}"
    return f"cannot reach the gateway: HTTP {status}. {_GATEWAY_ADVICE}"
