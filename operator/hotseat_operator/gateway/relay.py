"""Passes a request to a replica of its model, and to another if that one is lost."""

import asyncio
import contextlib
import errno
import time
from collections import Counter
from dataclasses import dataclass, field

import aiohttp
from aiohttp import web

from hotseat_engine.contract import (
    ADAPTER_FAILED,
    DRAINING,
    MARKS_HEADER,
    RESUME_FIELD,
    TRY_ELSEWHERE,
    WEIGHTS_HEADER,
    AdapterState,
)
from hotseat_operator.api.conditions import find, holds
from hotseat_operator.gateway.body import Body
from hotseat_operator.gateway.directory import Addressee, Directory
from hotseat_operator.gateway.keys import REACH
from hotseat_operator.gateway.lines import Lines
from hotseat_operator.gateway.record import RECORD, Recorder
from hotseat_operator.gateway.stream import Stream
from hotseat_operator.policy.cordon import NO_GPU_IN_SERVICE
from hotseat_operator.policy.lifecycle.adapters import adapter_status
from hotseat_operator.policy.lifecycle.status import RESTARTING, speed
from hotseat_shared.bodies import BodyReader
from hotseat_shared.events import KEEP_ALIVE_SECONDS
from hotseat_shared.limits import Limits
from hotseat_shared.logs import REQUEST_ID_HEADER
from hotseat_shared.refusal import SHOULD_RETRY_HEADER, Refusal
from hotseat_shared.routes import MODEL_ROUTES, ModelRoute, check_task
from hotseat_shared.sockets import Sockets

MAX_OPEN_REQUESTS = 16384
_RETRY_SECONDS = 0.25
# A request is given up after this many lost replicas with no token between, since it may be the cause.
_LOSSES = 8
# A whole response may take any time. A stream has keep-alives, so silence means that its replica is lost.
_WHOLE = aiohttp.ClientTimeout()
_STREAMED = aiohttp.ClientTimeout(sock_read=6 * KEEP_ALIVE_SECONDS)
# With these reasons a model or an adapter cannot run until somebody changes it, its files or the pool.
_LASTING = frozenset(
    """
    CorruptWeights DoesNotFit InvalidArguments InvalidModel InvalidPodTemplate ModelGated ModelNotFound
    NoMatchingGPU NotInstalled ProtocolMismatch RevisionNotFound ScaledToZero ServiceNameTaken TooFewGPUs
    Uninstalled Unsupported UnsupportedArchitecture UnsupportedGPU UnsupportedQuantization VolumeOutOfReach
    AdapterNotFound AdapterTooLarge EngineTooOld InvalidAdapter UnsupportedAdapter VolumeNotFound
    """.split()  # noqa: SIM905
)


@dataclass
class _Exchange:
    """One request, and what has happened to it on the replicas that it has tried."""

    request: web.Request
    route: ModelRoute
    body: Body
    stream: Stream | None
    # It is used only if a replica answers in lines.
    lines: Lines
    # The time since which it has been without a replica.
    since: float = field(default_factory=time.monotonic)
    losses: int = 0
    had_replica: bool = False

    @property
    def progress(self) -> int:
        """The tokens or the lines that the client has had."""
        return self.stream.tokens if self.stream else self.lines.count

    def note_departure(self) -> None:
        self.had_replica, self.since = True, time.monotonic()

    def note_loss(self, *, progressed: bool) -> None:
        self.note_departure()
        self.losses = 1 if progressed else self.losses + 1
        if self.losses >= _LOSSES:
            raise Refusal(
                502, f"{_LOSSES} replicas in a row were lost with this request", code="replica_lost"
            )


class Relay:
    """The handler of every model route. It owns the count of open requests, in all and for each replica.

    `handle` reads a request, `_answer` picks replicas, and `_pass_on` talks to one. Read `stream.py` next.
    """

    def __init__(
        self,
        directory: Directory,
        client: aiohttp.ClientSession,
        sockets: Sockets,
        recorder: Recorder,
        *,
        keyed: bool,
        engine_key: str | None,
    ) -> None:
        """If the gateway is `keyed`, a client's key is meant for the gateway, and no engine sees it.

        Engines then get the `engine_key`, if there is one. `sockets` counts the client's connections.
        """
        self._keyed = keyed
        self._engine_key = engine_key
        self._directory = directory
        self._client = client
        self._recorder = recorder
        self._sockets = sockets
        self._limits = Limits(MAX_OPEN_REQUESTS, sockets.max_requests)
        self._bodies = BodyReader()
        self._handlers: set[asyncio.Task[object]] = set()
        # The number of requests that each replica has from this gateway, by its URL.
        self._open: Counter[str] = Counter()

    def abort(self) -> None:
        """Ends every open request at once."""
        for task in self._handlers:
            task.cancel()

    async def handle(self, request: web.Request) -> web.StreamResponse:
        if task := asyncio.current_task():
            self._handlers.add(task)
            task.add_done_callback(self._handlers.discard)
        with self._limits.admitted(request.content_length or 0) as count:
            parts, encoding = request.content.iter_any(), request.headers.get("Content-Encoding", "")
            # The body is kept until the request ends, because another replica may need it.
            body = Body.parse(await self._bodies.read(parts, encoding, count))
            route = MODEL_ROUTES[request.path]
            stream = Stream(request) if route.streams and body.stream else None
            exchange = _Exchange(request, route, body, stream, Lines(request))
            if exchange.stream is None:
                with exchange.lines.broken_by_errors():
                    return await self._answer(exchange)
                return exchange.lines.response
            await self._answer_streamed(exchange, exchange.stream)
            return exchange.stream.response

    async def _answer_streamed(self, exchange: _Exchange, stream: Stream) -> None:
        async with stream.open():
            try:
                await self._answer(exchange)
            except Refusal as refusal:
                if not stream.response.prepared:
                    raise
                exchange.request[RECORD].refused = refusal.status, refusal.code
                await stream.write(exchange.route.errors.event(refusal))

    async def _answer(self, exchange: _Exchange) -> web.StreamResponse:
        """Tries each replica until one answers, and holds the request while none is up.

        A replica that is asleep counts as up: it holds the request itself, until its turn.
        """
        reach = exchange.request[REACH]
        addressee = await self._directory.addressee(exchange.body.model, reach)
        self._recorder.addressed(exchange.request, addressee.key)
        while True:
            model, urls, refusals = addressee.model, self._replicas(addressee), []
            check_task(exchange.request.path, exchange.body.model or model.metadata.name, model.status.task)
            for url in urls:
                try:
                    if answer := await self._attempt(exchange, addressee, url):
                        return answer
                except Refusal as refusal:
                    # An engine that has only just started again may not have its adapters yet.
                    if addressee.adapter and refusal.code == "model_not_found":
                        continue
                    if refusal.code not in TRY_ELSEWHERE:
                        raise
                    if refusal.code == DRAINING:
                        exchange.note_departure()
                    else:
                        refusals.append(refusal)
            if refusals and len(refusals) == len(model.status.replicas):
                raise min(refusals, key=lambda refusal: refusal.lasting)
            _refuse_if_hopeless(addressee, exchange)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._directory.change(model.key), _RETRY_SECONDS)
            addressee = self._directory.resolve(addressee.key, reach)

    def _replicas(self, addressee: Addressee) -> list[str]:
        """The URLs of the replicas that have it: the most awake first, and among equals the least busy."""
        model, adapter = addressee.model, addressee.adapter
        if adapter and adapter_status(model, adapter) is None:
            return []
        ranked = [
            (speed(replica.state), self._open[replica.url], replica.url)
            for replica in model.status.replicas
            if replica.url and adapter not in replica.unready_adapters
        ]
        return [url for *_, url in sorted(ranked)]

    async def _attempt(
        self, exchange: _Exchange, addressee: Addressee, url: str
    ) -> web.StreamResponse | None:
        """Returns None if the replica could not be reached, or was lost."""
        before = exchange.progress
        self._open[url] += 1
        try:
            return await self._pass_on(exchange, addressee, url)
        except aiohttp.ClientConnectorError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                raise Refusal(429, "the gateway can open no more files; raise its `ulimit -n`") from None
            return None
        except aiohttp.ClientError as error:
            progressed = exchange.progress > before
            # An engine that is still downloading is silent too, so silence is a loss only after tokens.
            if progressed or not isinstance(error, aiohttp.SocketTimeoutError):
                self._recorder.failovers.labels(addressee.key).inc()
                exchange.note_loss(progressed=progressed)
            return None
        finally:
            self._open[url] -= 1
            if not self._open[url]:
                del self._open[url]

    async def _pass_on(self, exchange: _Exchange, addressee: Addressee, url: str) -> web.StreamResponse:
        request, body, stream, model = exchange.request, exchange.body, exchange.stream, addressee.model
        names = [addressee.adapter] if addressee.adapter else model.served_names
        ours: dict[str, object] = {"model": body.model if body.model in names else names[0]}
        if exchange.route.streams:
            ours[RESUME_FIELD] = stream and stream.resume
        data, length = body.overridden(ours)
        headers = {
            "Content-Type": "application/json",
            "Content-Length": str(length),
            MARKS_HEADER: "1",
            REQUEST_ID_HEADER: request[RECORD].id,
            **exchange.lines.resume,
        }
        if self._engine_key:
            headers["Authorization"] = f"Bearer {self._engine_key}"
        elif not self._keyed and (key := request.headers.get("Authorization")) and key.isprintable():
            headers["Authorization"] = key
        if self._sockets.crowded:
            headers["Connection"] = "close"
        timeout = _STREAMED if stream else _WHOLE
        async with self._client.post(
            url + request.path, data=data, headers=headers, timeout=timeout
        ) as answer:
            if answer.status == 401 and self._keyed:
                cause = (
                    "has an --api-key of its own, and the gateway passes on no key; take it out of its args"
                )
                raise Refusal(403, f"model {model.metadata.name} {cause}")
            if answer.status != 200:
                raise await _refusal_in(answer, exchange.route)
            if WEIGHTS_HEADER in answer.headers and (answer.content_length is None or exchange.lines.count):
                if error := await exchange.lines.copy(answer):
                    exchange.note_departure()
                    raise exchange.route.errors.read_body(503, error)
                return exchange.lines.response
            if stream is None:
                return web.Response(body=await answer.read(), content_type="application/json")
            if error := await stream.copy(answer):
                exchange.note_departure()
                raise exchange.route.errors.read_event(503, error)
            return stream.response


async def _refusal_in(answer: aiohttp.ClientResponse, route: ModelRoute) -> Refusal:
    refusal = route.errors.read_body(answer.status, await answer.read())
    refusal.lasting = answer.headers.get(SHOULD_RETRY_HEADER) == "false"
    return refusal


def _refuse_if_hopeless(addressee: Addressee, exchange: _Exchange) -> None:
    """Refuses a held request if its model or its adapter will not become ready, or its time is up."""
    model, waited = addressee.model, time.monotonic() - exchange.since
    adapter = adapter_status(model, addressee.adapter) if addressee.adapter else None
    if adapter and adapter.state == AdapterState.FAILED:
        message = f"adapter {adapter.name} of model {model.metadata.name} is not available: {adapter.message}"
        raise Refusal(503, message, code=ADAPTER_FAILED, lasting=adapter.reason in _LASTING)
    ready = find(model.status.conditions, "Ready")
    name, cause = model.metadata.name, ready.message if ready and not ready.holds else "no replica answers"
    stalled = ready and not ready.holds and not holds(model.status.conditions, "Progressing")
    # A request that has lost its replica waits even for a failing replacement, since that may recover.
    awaited = exchange.had_replica and model.status.replicas
    if (
        ready
        and stalled
        and (ready.reason == NO_GPU_IN_SERVICE or not (awaited or ready.reason in RESTARTING))
    ):
        message = f"model {name} is not available: {cause}"
        raise Refusal(503, message, code="model_unavailable", lasting=ready.reason in _LASTING)
    if waited > model.spec.sharing.timeout_seconds:
        if addressee.adapter and ready and ready.holds:
            cause = f"none has loaded adapter {addressee.adapter}"
        raise Refusal(503, f"model {name} had no replica for {waited:.0f} s: {cause}", code="timeout")
