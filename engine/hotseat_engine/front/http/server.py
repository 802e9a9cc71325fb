"""Runs the front's HTTP port, its control port and its replica, until a signal has drained it."""

import asyncio
import contextlib
import logging
import math
import os
import socket
import sys
from collections.abc import Generator
from signal import SIG_IGN, SIGHUP, SIGINT, SIGTERM, getsignal

import uvicorn

from hotseat_engine.checkpoint import partial_files
from hotseat_engine.config.options import Options
from hotseat_engine.errors import Unservable
from hotseat_engine.front.http.app import application
from hotseat_engine.front.replica import Replica
from hotseat_shared.host import allow_many_connections
from hotseat_shared.output import flush_output, unblock_output

log = logging.getLogger(__name__)


class _Server(uvicorn.Server):
    """uvicorn, with a drain: after a signal, open requests get `--drain-timeout` to finish."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        config = uvicorn.Config(
            application(replica),
            log_config=None,
            access_log=False,
            lifespan="off",
            proxy_headers=False,
            # Clients close idle connections sooner, so the server never closes one under a new request.
            timeout_keep_alive=120,
            timeout_graceful_shutdown=math.ceil(replica.options.drain_timeout) + 2,
        )
        super().__init__(config)

    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        """Replaces uvicorn's handling, which raises the signal again before the worker has been reaped."""
        # Under nohup, SIGHUP stays ignored.
        hangup = () if getsignal(SIGHUP) == SIG_IGN else (SIGHUP,)
        for signal in (SIGINT, SIGTERM, *hangup):
            asyncio.get_running_loop().add_signal_handler(signal, self._drain, signal)
        yield

    def _drain(self, signal: int) -> None:
        log.info("draining %d requests", len(self._replica.journal.entries))
        self.handle_exit(signal, None)
        asyncio.get_running_loop().call_later(self._replica.options.drain_timeout, self._replica.give_up)


def serve(options: Options) -> None:
    """Never returns. It ends the process, because a download's thread cannot be cancelled."""
    unblock_output()
    allow_many_connections()
    replica = Replica(options)
    with asyncio.Runner() as runner:
        status = runner.run(_run(replica))
        partial_files.remove_own()
        flush_output()
        os._exit(status)


async def _run(replica: Replica) -> int:
    options = replica.options
    listener = _listen(options.host, options.port)
    status = 0
    async with contextlib.AsyncExitStack() as stack:
        if options.control_port is not None:
            # The import is here so that a standalone engine does not import aiohttp.
            from hotseat_engine.front.grants.control_port import control_port

            await stack.enter_async_context(
                control_port(replica, _listen(options.host, options.control_port))
            )
        log.info("listening on %s port %d", options.host or "every address,", options.port)
        try:
            async with asyncio.TaskGroup() as tasks:
                running = tasks.create_task(replica.run())
                await _Server(replica).serve([listener])
                running.cancel()
        except* Unservable as errors:
            print(f"hotseat-engine: error: {_first(errors)}", file=sys.stderr)
            status = 1
    return status


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def _listen(host: str, port: int) -> socket.socket:
    both = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048, dualstack_ipv6=both)
    except OSError as error:
        raise Unservable("PortUnusable", f"cannot listen on {host} port {port}: {error.strerror}") from error
    # Accepted connections inherit this; asyncio sets it only on sockets made with an explicit protocol.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
