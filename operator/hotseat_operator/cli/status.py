"""`hotseat status`: asks `hotseat up` or a cluster, once or again and again."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable

import aiohttp
from pydantic import ValidationError
from rich.console import Console
from rich.live import Live

from hotseat_operator.api.overview import Overview
from hotseat_operator.cli.tables import overview_tables
from hotseat_operator.local.up import STATUS_PATH

Ask = Callable[[], Awaitable[Overview]]

_WATCH_SECONDS = 1.0


class Unreachable(Exception):
    pass


@contextlib.asynccontextmanager
async def asking_up(url: str) -> AsyncIterator[tuple[str, Ask]]:
    url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    async with aiohttp.ClientSession(
        timeout=aiohttp.ClientTimeout(total=10), raise_for_status=True
    ) as client:

        async def ask() -> Overview:
            try:
                async with client.get(url + STATUS_PATH) as answer:
                    return Overview.model_validate_json(await answer.read())
            except (aiohttp.ClientError, TimeoutError, ValidationError) as error:
                raise Unreachable(
                    f"no `hotseat up` answers at {url} ({type(error).__name__}). "
                    "Name it with --url, or a cluster with --kubeconfig or --context."
                ) from None

        yield f"hotseat up at {url}", ask


@contextlib.asynccontextmanager
async def asking_cluster(kubeconfig: str | None, context: str | None) -> AsyncIterator[tuple[str, Ask]]:
    # Imported late: the Kubernetes client takes a second.
    from hotseat_operator.kube.client import ApiError, Client
    from hotseat_operator.kube.overview import cluster_overview

    try:
        async with await Client.from_kubeconfig(kubeconfig, context) as client:
            yield f"cluster at {client.server}", lambda: cluster_overview(client)
    except ApiError as error:
        advice = " Is the Hotseat chart installed?" if error.status == 404 else ""
        raise Unreachable(f"{error}.{advice}") from None


async def status(
    target: contextlib.AbstractAsyncContextManager[tuple[str, Ask]], *, json: bool, watch: bool
) -> None:
    console = Console()
    async with target as (name, ask):
        Console(stderr=True).print(name, style="dim", markup=False, highlight=False, soft_wrap=True)
        overview = await ask()
        if watch and console.is_terminal and not json:
            with Live(overview_tables(overview), console=console, auto_refresh=False) as live:
                async for latest in _changes(ask, overview):
                    live.update(overview_tables(latest), refresh=True)
        if not console.is_terminal:
            console.width = 200
        async for latest in _changes(ask, overview):
            if json:
                print(latest.model_dump_json(by_alias=True, indent=None if watch else 2), flush=True)
            else:
                console.print(overview_tables(latest), *([""] if watch else []))
            if not watch:
                return


async def _changes(ask: Ask, overview: Overview) -> AsyncIterator[Overview]:
    while True:
        yield (shown := overview)
        while overview == shown:
            await asyncio.sleep(_WATCH_SECONDS)
            overview = await ask()
