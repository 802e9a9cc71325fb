"""Runs the front's HTTP port, its control port and its replica, until a signal has drained it."""

import asyncio
import contextlib
import logging
import math
import os
import socket
import sys
from collections.abc import Generator
from functools import partial
from signal import SIG_IGN, SIGHUP, SIGINT, SIGTERM, getsignal

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from hotseat_engine.checkpoint.sources import partial_files
from hotseat_engine.config.options import Options
from hotseat_engine.errors import Unservable
from hotseat_engine.front.http.app import application
from hotseat_engine.front.replica import Replica
from hotseat_shared.http.sockets import BACKLOG, MAX_HEADER_BYTES, Sockets, allow_many_connections
from hotseat_shared.output import flush_output, unblock_output

log = logging.getLogger(__name__)

# After each write to a client, the event loop waits this long for a thread that has taken the GIL. Python's
# own 5 ms would add up to a second for 200 streams.
_SWITCH_SECONDS = 0.0002


class Server(uvicorn.Server):
    """uvicorn, with a drain: after a signal, open requests get `--drain-timeout` to finish."""

    def __init__(self, replica: Replica, listener: socket.socket) -> None:
        self._replica = replica
        self._listener = listener
        self._sockets = Sockets()
        self._draining = asyncio.Event()
        config = uvicorn.Config(
            application(replica, self._sockets),
            log_config=None,
            access_log=False,
            lifespan="off",
            proxy_headers=False,
            ws="none",
            h11_max_incomplete_event_size=MAX_HEADER_BYTES,
            # Clients close idle connections sooner, so the server never closes one under a new request.
            timeout_keep_alive=120,
            timeout_graceful_shutdown=math.ceil(replica.options.drain_timeout) + 2,
        )
        super().__init__(config)

    async def main_loop(self) -> None:
        """Replaces uvicorn's loop, which wakes ten times a second to look for a signal."""
        protocol = partial(H11Protocol, self.config, self.server_state, {})
        async with self._sockets.accepting([self._listener], protocol):
            await self._draining.wait()

    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        """Replaces uvicorn's handling, which raises the signal again before the worker has been reaped."""
        # Under nohup, SIGHUP stays ignored.
        hangup = () if getsignal(SIGHUP) == SIG_IGN else (SIGHUP,)
        for signal in (SIGINT, SIGTERM, *hangup):
            asyncio.get_running_loop().add_signal_handler(signal, self.drain, signal)
        yield

    def drain(self, signal: int) -> None:
        log.info("draining %d requests", len(self._replica.journal.entries))
        self.handle_exit(signal, None)
        self._draining.set()
        self._replica.begin_drain()
        asyncio.get_running_loop().call_later(self._replica.options.drain_timeout, self._replica.give_up)


def serve(options: Options) -> None:
    """Never returns. It ends the process, because a download's thread cannot be cancelled."""
    unblock_output()
    allow_many_connections()
    sys.setswitchinterval(_SWITCH_SECONDS)
    replica = Replica(options)
    with asyncio.Runner() as runner:
        status = runner.run(_run(replica))
        partial_files.remove_own()
        replica.tracer.close()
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
                await Server(replica, listener).serve(sockets=[])
                running.cancel()
        except* Unservable as errors:
            print(f"hotseat-engine: error: {_first(errors)}", file=sys.stderr)
            status = 1
        except* Exception as errors:
            # A model's status quotes the log's end, and a group's traceback ends with a rule.
            log.exception("the front has failed")
            print(f"hotseat-engine: error: the front has failed: {_first(errors)!r}", file=sys.stderr)
            status = 1
    return status


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def _listen(host: str, port: int) -> socket.socket:
    both = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=BACKLOG, dualstack_ipv6=both)
    except OSError as error:
        raise Unservable("PortUnusable", f"cannot listen on {host} port {port}: {error.strerror}") from error
