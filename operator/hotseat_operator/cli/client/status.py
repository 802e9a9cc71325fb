"""`hotseat status`: asks `hotseat up` or a cluster, once or again and again."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from hotseat_operator.api.views.overview import Overview
from hotseat_operator.cli.client.targets import Target
from hotseat_operator.cli.client.up_client import NoAnswer
from hotseat_operator.cli.console import note
from hotseat_operator.cli.tables import overview_tables

_WATCH_SECONDS = 1.0
# A watch sleeps for this many times as long as its last query took, to spare a large cluster's API server.
_IDLE_RATIO = 4


async def status(
    chosen: AbstractAsyncContextManager[Target], namespace: str | None, *, json: bool, watch: bool
) -> None:
    console = Console()
    async with chosen as target:
        if watch and console.is_terminal and not json:
            with Live(console=console, auto_refresh=False) as live:
                async for overview, failure in _changes(target, namespace):
                    stale = [Text(f"This is out of date: {failure}", style="red")] if failure else []
                    live.update(Group(*stale, overview_tables(overview)), refresh=True)
        if not console.is_terminal:
            console.width = 200
        async for overview, failure in _changes(target, namespace):
            if failure:
                note(f"still watching: {failure}")
            elif json:
                print(overview.model_dump_json(by_alias=True, indent=None if watch else 2), flush=True)
            else:
                console.print(overview_tables(overview), *([""] if watch else []))
            if not watch:
                return


async def _changes(target: Target, namespace: str | None) -> AsyncIterator[tuple[Overview, str | None]]:
    """Yields each new overview, with the reason if it is out of date. Only the first query has to succeed."""
    shown: tuple[Overview, str | None] | None = None
    while True:
        rest = _WATCH_SECONDS
        try:
            began, overview = time.monotonic(), await target.overview()
            rest = max(rest, _IDLE_RATIO * (time.monotonic() - began))
            latest: tuple[Overview, str | None] = (
                overview.within({namespace}) if namespace else overview,
                None,
            )
        except NoAnswer as error:
            if shown is None:
                raise
            latest = shown[0], shown[1] or str(error)
        if latest != shown:
            yield (shown := latest)
        await asyncio.sleep(rest)
