"""Passes a request to a replica of its model, and to another if that one is lost."""

import asyncio
import contextlib
import errno
import time
from collections.abc import Callable, Container
from dataclasses import dataclass, field

import aiohttp

from hotseat_engine.contract import (
    ADAPTER_FAILED,
    DEADLINE_HEADER,
    DRAINING,
    LAST_LINE,
    MARKS_HEADER,
    RECEIPT_HEADER,
    RESUME_FIELD,
    TRY_ELSEWHERE,
    WEIGHTS_HEADER,
    AdapterState,
    key_headers,
)
from hotseat_operator.api.conditions import find, holds
from hotseat_operator.gateway.directory import Addressee, Directory
from hotseat_operator.gateway.record import Record, Recorder
from hotseat_operator.gateway.relay.balancer import Balancer
from hotseat_operator.gateway.relay.body import Body
from hotseat_operator.gateway.relay.lines import Lines
from hotseat_operator.gateway.relay.stream import Stream
from hotseat_operator.gateway.stored.archive import Archive
from hotseat_operator.gateway.stored.history import RESPONSES_PATH, history_of
from hotseat_operator.policy.cordon import NO_GPU_IN_SERVICE
from hotseat_operator.policy.lifecycle.adapters import adapter_status
from hotseat_operator.policy.lifecycle.status import RESTARTING
from hotseat_shared.http.events import KEEP_ALIVE_SECONDS
from hotseat_shared.http.refusal import SHOULD_RETRY_HEADER, Refusal
from hotseat_shared.http.routes import MODEL_ROUTES, ModelRoute, check_task
from hotseat_shared.http.sockets import Sockets
from hotseat_shared.logs import REQUEST_ID_HEADER

_RETRY_SECONDS = 0.25
# A request is given up after this many lost replicas with no token between, since it may be the cause.
_LOSSES = 8
# A whole response may take any time. A stream has keep-alives, so silence means that its replica is lost.
_WHOLE = aiohttp.ClientTimeout()
_STREAMED = aiohttp.ClientTimeout(sock_read=6 * KEEP_ALIVE_SECONDS)
_ENGINE_TOO_OLD = "engine_too_old"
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
class Exchange:
    """One request, and what has happened to it on the replicas that it has tried."""

    path: str
    body: Body
    reach: Container[str]
    record: Record
    # The client's own header, which an engine gets if the gateway has no keys.
    authorization: str = ""
    # The ways to a client that gets the response in parts. `lines` is used only if a replica answers in
    # lines. A line of a batch has neither.
    stream: Stream | None = None
    lines: Lines | None = None
    # A line of a batch is deferred until this time, by the monotonic clock.
    deferred_until: float | None = None
    # Counts a further part of the body among those that are open, and may refuse it.
    count_body: Callable[[bytes], None] = lambda part: None
    # The time since which it has been without a replica.
    since: float = field(default_factory=time.monotonic)
    losses: int = 0
    had_replica: bool = False

    @property
    def route(self) -> ModelRoute:
        return MODEL_ROUTES[self.path]

    @property
    def progress(self) -> int:
        """The tokens or the lines that the client has had."""
        return self.stream.tokens if self.stream else self.lines.count if self.lines else 0

    def note_departure(self) -> None:
        self.had_replica, self.since = True, time.monotonic()

    def note_loss(self, *, progressed: bool) -> None:
        self.note_departure()
        self.losses = 1 if progressed else self.losses + 1
        if self.losses >= _LOSSES:
            raise Refusal(
                502, f"{_LOSSES} replicas in a row were lost with this request", code="replica_lost"
            )


class Dispatcher:
    """Gets a request answered, whether it comes from `handler.py` or from a batch.

    `_from_replicas` picks replicas, and `_pass_on` talks to one. Read `stream.py` next.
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
        gateway_key: Callable[[], bytes | None],
        archive: Archive | None = None,
    ) -> None:
        """If the gateway is `keyed`, a client's key is meant for the gateway, and no engine sees it.

        Engines then get the `engine_key`, if there is one. With the `gateway_key`, the gateway vouches to
        them for the name of a request's key. `sockets` counts the client's connections.
        """
        self._keyed = keyed
        self._engine_key = engine_key
        self._gateway_key = gateway_key
        self._archive = archive
        self._directory = directory
        self._client = client
        self._recorder = recorder
        self._sockets = sockets
        self._balancer = Balancer()

    async def answer(self, exchange: Exchange) -> bytes:
        """Returns the response's body, which is empty if it has gone to the client in parts."""
        if not (self._archive and exchange.path == RESPONSES_PATH):
            return await self._from_replicas(exchange)
        sent = exchange.body
        history = await history_of(sent.content, self._archive, exchange.record.owner)
        exchange.body = sent.rewritten(history.fields)
        exchange.count_body(exchange.body.content[len(sent.content) :])
        if exchange.stream:
            exchange.stream.before_end = history.keep_streamed
        if whole := await self._from_replicas(exchange):
            await history.keep(whole)
        return whole

    async def _from_replicas(self, exchange: Exchange) -> bytes:
        """Tries each replica until one answers, and holds the request while none is up.

        A replica that is asleep counts as up: it holds the request itself, until its turn.
        """
        reach = exchange.reach
        addressee = await self._directory.addressee(exchange.body.model, reach)
        self._recorder.addressed(exchange.record, addressee.key)
        while True:
            model, refusals = addressee.model, []
            check_task(exchange.path, exchange.body.model or model.metadata.name, model.status.task)
            for url in self._balancer.ranked(addressee, exchange.body.prompt):
                try:
                    if (answer := await self._attempt(exchange, addressee, url)) is not None:
                        return answer
                except Refusal as refusal:
                    # An engine that has only just started again may not have its adapters yet.
                    if addressee.adapter and refusal.code == "model_not_found":
                        continue
                    if refusal.code not in TRY_ELSEWHERE and refusal.code != _ENGINE_TOO_OLD:
                        raise
                    if refusal.code == DRAINING:
                        exchange.note_departure()
                    else:
                        refusals.append(refusal)
            if refusals and len(refusals) == len(model.status.replicas):
                raise min(refusals, key=lambda refusal: refusal.lasting)
            if model.is_at_zero:
                self._directory.wake(model.key)
            _refuse_if_hopeless(addressee, exchange)
            with exchange.record.tally.held(), contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._directory.change(model.key), _RETRY_SECONDS)
            addressee = self._directory.resolve(addressee.key, reach)

    async def _attempt(self, exchange: Exchange, addressee: Addressee, url: str) -> bytes | None:
        """Returns None if the replica could not be reached, or was lost."""
        before = exchange.progress
        try:
            with self._balancer.sending_to(url):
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
            exchange.record.tally.end_attempt()

    async def _pass_on(self, exchange: Exchange, addressee: Addressee, url: str) -> bytes:
        body, stream, lines, model = exchange.body, exchange.stream, exchange.lines, addressee.model
        earlier = next((each.served_names for each in model.status.replicas if each.url == url), None)
        names = [addressee.adapter] if addressee.adapter else earlier or model.served_names
        ours: dict[str, object] = {"model": body.model if body.model in names else names[0]}
        if exchange.route.streams:
            ours[RESUME_FIELD] = stream and stream.resume
        data, length = body.overridden(ours)
        headers = {"Content-Length": str(length), **self._headers(exchange, model.key)}
        tally, timeout = exchange.record.tally, _STREAMED if stream else _WHOLE
        async with self._client.post(
            url + exchange.path, data=data, headers=headers, timeout=timeout
        ) as answer:
            if receipt := answer.headers.get(RECEIPT_HEADER):
                tally.read_header(receipt, served=answer.status == 200)
            if answer.status == 401 and self._keyed:
                cause = (
                    "has an --api-key of its own, and the gateway passes on no key; take it out of its args"
                )
                raise Refusal(403, f"model {model.metadata.name} {cause}")
            if answer.status != 200:
                raise await _refusal_in(answer, exchange)
            in_lines = WEIGHTS_HEADER in answer.headers
            if in_lines and lines and (answer.content_length is None or lines.count):
                if error := await lines.copy(answer):
                    exchange.note_departure()
                    raise exchange.route.errors.read_body(503, error)
                return b""
            if stream is None:
                whole = await answer.read()
                if in_lines and not whole.endswith(LAST_LINE):
                    exchange.note_departure()
                    raise exchange.route.errors.read_body(503, whole.rpartition(b"\n")[2])
                if not receipt:
                    tally.read_old_answer(whole)
                return whole
            if error := await stream.copy(answer):
                exchange.note_departure()
                raise exchange.route.errors.read_event(503, error)
            return b""

    def _headers(self, exchange: Exchange, model: str) -> dict[str, str]:
        """None of a client's own headers is passed on unread, so a client cannot pose as another key."""
        record = exchange.record
        headers = {
            "Content-Type": "application/json",
            MARKS_HEADER: "1",
            RECEIPT_HEADER: "1",
            REQUEST_ID_HEADER: record.id,
            **(record.span.headers if record.span else {}),
            **(exchange.lines.resume if exchange.lines else {}),
        }
        if self._engine_key:
            headers["Authorization"] = f"Bearer {self._engine_key}"
        elif not self._keyed and (key := exchange.authorization) and key.isprintable():
            headers["Authorization"] = key
        if self._keyed and (secret := self._gateway_key()):
            headers |= key_headers(record.owner, model, secret)
        if exchange.deferred_until is not None:
            headers[DEADLINE_HEADER] = f"{max(exchange.deferred_until - time.monotonic(), 0):.3f}"
        if self._sockets.crowded:
            headers["Connection"] = "close"
        return headers


async def _refusal_in(answer: aiohttp.ClientResponse, exchange: Exchange) -> Refusal:
    refusal = exchange.route.errors.read_body(answer.status, await answer.read())
    # An engine's every other 404 has a code.
    if refusal.status == 404 and refusal.code is None:
        message = f"the model's engine is older than {exchange.path}; run it with this release's engine image"
        return Refusal(501, message, code=_ENGINE_TOO_OLD, lasting=True)
    refusal.lasting = answer.headers.get(SHOULD_RETRY_HEADER) == "false"
    return refusal


def _refuse_if_hopeless(addressee: Addressee, exchange: Exchange) -> None:
    """Refuses a held request if its model or its adapter will not become ready, or its time is up."""
    model, waited = addressee.model, time.monotonic() - exchange.since
    adapter = adapter_status(model, addressee.adapter) if addressee.adapter else None
    if adapter and adapter.state == AdapterState.FAILED:
        message = f"adapter {adapter.name} of model {model.metadata.name} is not available: {adapter.cause}"
        raise Refusal(503, message, code=ADAPTER_FAILED, lasting=adapter.reason in _LASTING)
    ready = find(model.status.conditions, "Ready")
    name, cause = model.metadata.name, ready.message if ready and not ready.holds else "no replica answers"
    stalled = ready and not ready.holds and not holds(model.status.conditions, "Progressing")
    # A request that has lost its replica waits even for a failing replacement, since that may recover.
    awaited = exchange.had_replica and model.status.replicas
    if (
        ready
        and stalled
        # A model at zero is tried all the same, since its last working revision may start.
        and not model.is_at_zero
        and (ready.reason == NO_GPU_IN_SERVICE or not (awaited or ready.reason in RESTARTING))
    ):
        message = f"model {name} is not available: {cause}"
        raise Refusal(503, message, code="model_unavailable", lasting=ready.reason in _LASTING)
    if waited > model.spec.sharing.timeout_seconds:
        if addressee.adapter and ready and ready.holds:
            cause = f"none has loaded adapter {addressee.adapter}"
        raise Refusal(503, f"model {name} had no replica for {waited:.0f} s: {cause}", code="timeout")
