"""The control port: the arbiter dials it, sends orders, and hears a report whenever something changes."""

import asyncio
import contextlib
import logging
import os
import secrets
from collections.abc import AsyncIterator
from socket import socket

import msgspec
from aiohttp import WSMsgType, web
from msgspec.structs import replace

from hotseat_engine.contract import (
    CONTROL_PATH,
    DIGEST_VARIABLE,
    HEARTBEAT_SECONDS,
    Demand,
    Order,
    Report,
    token_digest,
)
from hotseat_engine.front.replica import Replica

log = logging.getLogger(__name__)

# Counts and progress are reported at most this often. What a swap depends on goes at once.
_CALM_SECONDS = 0.25
_decoder: msgspec.json.Decoder[Order] = msgspec.json.Decoder(Order)


@contextlib.asynccontextmanager
async def control_port(replica: Replica, listener: socket) -> AsyncIterator[None]:
    async def converse(request: web.Request) -> web.WebSocketResponse:
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if not secrets.compare_digest(
            token_digest(token).encode(), os.environ.get(DIGEST_VARIABLE, "").encode()
        ):
            raise web.HTTPForbidden(text="only this replica's operator may use the control port")
        channel = web.WebSocketResponse(heartbeat=HEARTBEAT_SECONDS, compress=False)
        await channel.prepare(request)
        reporting = asyncio.create_task(_report(replica, channel))
        try:
            async for message in channel:
                if message.type in (WSMsgType.TEXT, WSMsgType.BINARY):
                    _obey(replica, message.data)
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


def _obey(replica: Replica, message: str | bytes) -> None:
    try:
        order = _decoder.decode(message)
    except msgspec.DecodeError as error:
        log.warning("ignored an order that this version cannot read: %s", error)
    else:
        replica.obey(order)


async def _report(replica: Replica, channel: web.WebSocketResponse) -> None:
    loop = asyncio.get_running_loop()
    with contextlib.suppress(ConnectionError):
        while True:
            sent = replica.report()
            await channel.send_bytes(msgspec.json.encode(sent))
            await _news(replica, sent, loop.time() + _CALM_SECONDS)


async def _news(replica: Replica, sent: Report, calm_until: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout_at(calm_until):
            await replica.until(lambda: _urgent_part(replica.report()) != _urgent_part(sent))
            return
    await replica.until(lambda: _ageless(replica.report()) != _ageless(sent))


def _urgent_part(report: Report) -> Report:
    return replace(
        report, progress="", demand=Demand(min(report.demand.requests, 1), load=report.demand.load)
    )


def _ageless(report: Report) -> Report:
    return replace(report, demand=replace(report.demand, waited=0.0))
