"""What `status`, `cordon` and `uncordon` talk to: a `hotseat up`, or a cluster."""

import contextlib
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import aiohttp
from rich.console import Console

from hotseat_operator.api.gpu_health import CordonRequest
from hotseat_operator.api.overview import GPUS_PATH, STATUS_PATH, Overview
from hotseat_operator.cli.console import DEFAULT_PORT, fail
from hotseat_operator.cli.keys import KEY_VARIABLE, client_key


class NoAnswer(Exception):
    """The target did not answer. Asking again later may help."""


@dataclass(frozen=True)
class Target:
    name: str
    overview: Callable[[], Awaitable[Overview]]
    set_cordon: Callable[[str, CordonRequest], Awaitable[object]]


def names_a_cluster(kubeconfig: str | None, context: str | None) -> bool:
    return bool(kubeconfig or context) or Path(sys.argv[0]).name == "kubectl-hotseat"


@contextlib.asynccontextmanager
async def chosen(
    url: str | None,
    key: str | None,
    kubeconfig: str | None,
    context: str | None,
    namespace: str | None = None,
) -> AsyncIterator[Target]:
    """Yields the target, and names it on standard error. If it cannot be reached, the command fails."""
    if url and (kubeconfig or context):
        fail("--url names a `hotseat up`, and --kubeconfig or --context a cluster; give one of them")
    cluster = not url and names_a_cluster(kubeconfig, context)
    address = url or f"127.0.0.1:{DEFAULT_PORT}"
    async with _cluster(kubeconfig, context, namespace) if cluster else _up(address, key) as target:
        Console(stderr=True).print(target.name, style="dim", markup=False, highlight=False, soft_wrap=True)
        try:
            yield target
        except NoAnswer as error:
            fail(str(error))


@contextlib.asynccontextmanager
async def _up(url: str, key: str | None) -> AsyncIterator[Target]:
    url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    headers = {"Authorization": f"Bearer {token}"} if (token := client_key(key)) else None
    async with aiohttp.ClientSession(headers=headers, timeout=aiohttp.ClientTimeout(total=10)) as client:

        async def call(method: str, path: str, body: object = None) -> Overview:
            try:
                async with client.request(method, url + path, json=body) as answer:
                    if answer.status == 401:
                        fail(f"{url} needs one of its keys; give it with --api-key or {KEY_VARIABLE}")
                    if body and not answer.ok:
                        fail((await answer.json())["error"]["message"])
                    answer.raise_for_status()
                    return Overview.model_validate_json(await answer.read())
            except (aiohttp.ClientError, TimeoutError, ValueError) as error:
                raise NoAnswer(
                    f"no `hotseat up` answers at {url} ({type(error).__name__}). "
                    "Name it with --url, or a cluster with --kubeconfig or --context."
                ) from None

        yield Target(
            f"hotseat up at {url}",
            partial(call, "GET", STATUS_PATH),
            lambda gpu, request: call("PATCH", f"{GPUS_PATH}/{gpu}", request.dump()),
        )


@contextlib.asynccontextmanager
async def _cluster(
    kubeconfig: str | None, context: str | None, namespace: str | None
) -> AsyncIterator[Target]:
    # These are imported late, since the Kubernetes client takes a second to load.
    from hotseat_operator.kube.programs.overview import cluster_overview, set_cordon
    from hotseat_operator.kube.runtime.client import ApiError, Client

    try:
        async with await Client.from_kubeconfig(kubeconfig, context) as client:

            async def overview() -> Overview:
                try:
                    return await cluster_overview(client, namespace)
                except ApiError as error:
                    if error.status in (0, 429) or error.status >= 500:
                        raise NoAnswer(f"{error}.") from None
                    raise

            yield Target(f"cluster at {client.server}", overview, partial(set_cordon, client))
    except ApiError as error:
        advice = {403: " `status --namespace` needs fewer rights.", 404: " Is the Hotseat chart installed?"}
        fail(f"{error}.{advice.get(error.status, '')}")
