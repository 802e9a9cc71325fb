"""The control port: the arbiter dials it, sends grants, and gets a report whenever something changes."""

import asyncio
import contextlib
import logging
import os
import secrets
from collections.abc import AsyncIterator, Callable
from socket import socket
from typing import Protocol

import msgspec
from aiohttp import WSMsgType, web
from msgspec.structs import replace

from hotseat_engine.contract import (
    CONTROL_PATH,
    DIGEST_VARIABLE,
    HEARTBEAT_SECONDS,
    Adapters,
    Demand,
    Order,
    Report,
    token_digest,
)
from hotseat_engine.front.grants.arbiter import ArbiterGrants
from hotseat_engine.front.grants.source import GrantSource

log = logging.getLogger(__name__)

# Counts and progress are reported at most this often. Whatever a swap depends on is reported at once.
_THROTTLE_SECONDS = 0.25
_decoder: msgspec.json.Decoder[Order] = msgspec.json.Decoder(Order)


class AdapterList(Protocol):
    def obey(self, order: Adapters) -> None: ...

    def expect_no_list(self) -> None: ...


class Reporter(Protocol):
    """What the control port needs of the `Replica`."""

    @property
    def grants(self) -> GrantSource: ...

    @property
    def adapters(self) -> AdapterList: ...

    def report(self) -> Report: ...

    async def until(self, condition: Callable[[], bool]) -> None: ...


@contextlib.asynccontextmanager
async def control_port(replica: Reporter, listener: socket) -> AsyncIterator[None]:
    """Serves the arbiter's WebSocket on `listener`, for as long as the context lasts."""
    grants = replica.grants
    assert isinstance(grants, ArbiterGrants)

    async def converse(request: web.Request) -> web.WebSocketResponse:
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if not secrets.compare_digest(
            token_digest(token).encode(), os.environ.get(DIGEST_VARIABLE, "").encode()
        ):
            raise web.HTTPForbidden(text="only this replica's operator may use the control port")
        channel = web.WebSocketResponse(heartbeat=HEARTBEAT_SECONDS, compress=False)
        await channel.prepare(request)
        reporting = asyncio.create_task(_push_reports(replica, channel))
        try:
            async for message in channel:
                if message.type in (WSMsgType.TEXT, WSMsgType.BINARY):
                    _obey(grants, replica.adapters, message.data)
        finally:
            reporting.cancel()
        return channel

    app = web.Application()
    app.router.add_get(CONTROL_PATH, converse)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.01)
    await runner.setup()
    await web.SockSite(runner, listener).start()
    try:
        yield
    finally:
        await runner.cleanup()


def _obey(grants: ArbiterGrants, adapters: AdapterList, message: str | bytes) -> None:
    try:
        order = _decoder.decode(message)
    except msgspec.DecodeError as error:
        log.warning("ignored an order that this version cannot read: %s", error)
        return
    if isinstance(order, Adapters):
        adapters.obey(order)
    else:
        adapters.expect_no_list()
        grants.obey(order)


async def _push_reports(replica: Reporter, channel: web.WebSocketResponse) -> None:
    with contextlib.suppress(ConnectionError):
        told = None
        while True:
            sent = replica.report()
            news, told = None if sent.adapters == told else sent.adapters, sent.adapters
            await channel.send_bytes(msgspec.json.encode(replace(sent, adapters=news)))
            await _until_outdated(replica, sent)


async def _until_outdated(replica: Reporter, sent: Report) -> None:
    """Waits for an urgent change, or for any change once the throttle's time has passed."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_THROTTLE_SECONDS):
            await replica.until(lambda: _urgent_part(replica.report()) != _urgent_part(sent))
            return
    await replica.until(lambda: _without_wait(replica.report()) != _without_wait(sent))


def _urgent_part(report: Report) -> Report:
    """The report without its progress text and adapters, and with only the kinds of its demand."""
    demand = report.demand
    lines = min(demand.lines, 1)
    kinds = Demand(min(demand.interactive, 1) + lines, load=demand.load, lines=lines, due=min(demand.due, 1))
    return replace(report, progress="", adapters=None, demand=kinds)


def _without_wait(report: Report) -> Report:
    """A wait grows by itself, so a longer one is no reason to send a report."""
    return replace(report, demand=replace(report.demand, waited=0.0))
