"""Gives each request an id. When it ends, the metrics, the usage, one log line and a span tell of it."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections import Counter as Counts
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from hotseat_operator.gateway.accounts.tally import Tally
from hotseat_operator.gateway.accounts.usage_writer import UsageWriter
from hotseat_operator.store import usage
from hotseat_operator.store.database import Database
from hotseat_shared.http.refusal import Refusal
from hotseat_shared.http.routes import MODEL_ROUTES
from hotseat_shared.logs import REQUEST_ID_HEADER, id_for, request_id
from hotseat_shared.tracing import Span, Tracer

log = logging.getLogger(__name__)

# 499 is nginx's status for a client that has disconnected.
CLIENT_GONE = (499, "client_gone")
_CUT_OFF = (503, "gateway_stopped")
_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600)
# Probes, scrapes and an open status page ask for these every few seconds, so they are logged at debug level,
# as are a batch's lines.
_ROUTINE = frozenset({"/health", "/metrics", "/status", "/activity"})


@dataclass
class Record:
    """What the handlers note about one request."""

    id: str
    # The route, and not the path, which may quote the client.
    route: str = "-"
    method: str = "POST"
    # The name of its key, if it is a request to a model.
    owner: str = ""
    batch: bool = False
    began: float = field(default_factory=time.monotonic)
    model: str = ""
    first_output: float | None = None
    # The status and code of its error. A stream that had begun has told its client 200 all the same.
    refused: tuple[int, str | None] | None = None
    tally: Tally = field(default_factory=Tally)
    span: Span | None = None

    @property
    def uses_gpu(self) -> bool:
        return self.route in MODEL_ROUTES and MODEL_ROUTES[self.route].runs_model

    def note_output(self) -> None:
        self.first_output = self.first_output or time.monotonic()


RECORD = web.RequestKey("record", Record)


class Recorder:
    """Owns the gateway's metrics. Its middleware is the outermost, so it sees how every request ends."""

    def __init__(self) -> None:
        self.metrics = registry = CollectorRegistry()
        # The number of open requests, by model.
        self.open: Counts[str] = Counts()
        self._usage: UsageWriter | None = None
        self._tracer = Tracer()

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"hotseat_gateway_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(name, meaning, ["model"], buckets=_SECONDS, registry=registry)

        self.failovers = counter("failovers", "Requests whose replica was lost", "model")
        self._answers = counter("requests", "Requests, by how they ended", "model", "code")
        self._by_key = counter("key_requests", "Each key's requests to models", "key", "model", "code")
        self._tokens = counter(
            "tokens", "Each key's prompt, cached and output tokens", "key", "model", "kind"
        )
        self._dropped = counter("dropped_usage", "Requests whose usage the store will never have")
        self._open = Gauge(
            "hotseat_gateway_open_requests", "Requests in flight", ["model"], registry=registry
        )
        self._whole = histogram("hotseat_gateway_request_seconds", "From arrival to a good answer's end")
        self._first = histogram("hotseat_gateway_first_token_seconds", "From arrival to a stream's first")

    @contextlib.asynccontextmanager
    async def exporting(self, database: Database | None, traces_endpoint: str | None) -> AsyncIterator[None]:
        """Inside the `with`, usage goes to the database, and spans go to the endpoint."""
        self._usage = UsageWriter(database, self._dropped.inc) if database else None
        self._tracer = Tracer(traces_endpoint, "hotseat-gateway")
        try:
            async with self._usage.running() if self._usage else contextlib.nullcontext():
                yield
        finally:
            if traces_endpoint:
                await asyncio.to_thread(self._tracer.close)

    async def flush(self) -> None:
        """Gives the database the usage of every request that has ended. Raises `StoreUnavailable`."""
        if self._usage:
            await self._usage.flush()

    def addressed(self, record: Record, model: str) -> None:
        """Notes the model that a request goes to."""
        record.model = model
        self._count_open(model, 1)
        # This creates the counter at 0. Prometheus would see no increase in one that first appears at 1.
        self.failovers.labels(model)

    @web.middleware
    async def middleware(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        name, resource = id_for(request.headers.get(REQUEST_ID_HEADER)), request.match_info.route.resource
        record = request[RECORD] = Record(name, resource.canonical if resource else "-", request.method)
        request_id.set(record.id)
        if record.uses_gpu:
            record.span = self._tracer.begin(request.headers)
        status = 500
        try:
            response = await handler(request)
            status = response.status
            return response
        except asyncio.CancelledError:
            # If the client is still there, it is the gateway that is ending.
            record.refused = _CUT_OFF if request.transport else CLIENT_GONE
            raise
        finally:
            self._end(record, status)

    @contextlib.contextmanager
    def batch_line(self, route: str, owner: str) -> Iterator[Record]:
        """The record of one try of a batch's line, which ends with the `with`."""
        record = Record(id_for(None), route, owner=owner, batch=True, span=self._tracer.begin({}))
        status = 500
        try:
            yield record
            status = 200
        except Refusal as refusal:
            record.refused = refusal.status, refusal.code
            raise
        except asyncio.CancelledError:
            record.refused = CLIENT_GONE
            raise
        finally:
            self._end(record, status)

    def _end(self, record: Record, status: int) -> None:
        status, code = record.refused or (status, None)
        seconds = time.monotonic() - record.began
        if permit := record.tally.permit:
            permit.close(abandoned=record.refused == CLIENT_GONE and bool(record.model))
        if record.model:
            self._count_open(record.model, -1)
        # A batch's lines wait by design, and are tried again, so they would only set off alerts.
        if not record.batch:
            self._measure(record, status, seconds)
        if record.owner:
            self._account(record, status, code, seconds)
        _log(record, status, code, seconds)
        if record.span:
            known = {"gen_ai.request.id": record.id, "gen_ai.request.model": record.model or None}
            known |= {"http.route": record.route, "hotseat.key": record.owner or None, "error.type": code}
            record.span.end(
                f"POST {record.route}", status, {**known, **record.tally.receipt.span_attributes()}
            )

    def _measure(self, record: Record, status: int, seconds: float) -> None:
        if record.method == "POST":
            self._answers.labels(record.model, status).inc()
        if record.model and status == 200:
            self._whole.labels(record.model).observe(seconds)
        if record.model and record.first_output:
            self._first.labels(record.model).observe(record.first_output - record.began)

    def _account(self, record: Record, status: int, code: str | None, seconds: float) -> None:
        """A request that has not reached a model is not stored, so a flood of those crowds out no usage."""
        owner, model, tally = record.owner, record.model, record.tally
        self._by_key.labels(owner, model, status).inc()
        if not (model and record.uses_gpu):
            return
        tokens = tally.prompt_tokens, tally.cached_tokens, tally.output_tokens
        for kind, count in zip(("prompt", "cached", "output"), tokens, strict=True):
            self._tokens.labels(owner, model, kind).inc(count)
        # A batch's line that has been turned away or taken back will be tried again.
        retried = (
            record.batch and (status in (429, 499, 503) or code == "model_not_found") and not any(tokens)
        )
        if self._usage and not retried:
            which = secrets.token_hex(12), time.time() - seconds
            self._usage.add(
                usage.Row(*which, owner, model, record.route, status, record.batch, *tokens, seconds)
            )

    def _count_open(self, model: str, more: int) -> None:
        self.open[model] += more
        self._open.labels(model).set(self.open[model])
        if not self.open[model]:
            del self.open[model]


def _log(record: Record, status: int, code: str | None, seconds: float) -> None:
    """Logs the error's code, and not its message, which may quote the client."""
    level = logging.DEBUG if (record.batch or record.route in _ROUTINE) and status == 200 else logging.INFO
    if not log.isEnabledFor(level):
        return
    took, receipt = round(seconds, 3), record.tally.receipt if record.model and record.uses_gpu else None
    what = {"method": record.method, "path": record.route, "model": record.model or None}
    how = {"status": status, "code": code, "seconds": took, "key": record.owner or None}
    log.log(
        level,
        "request %s: %s answered %s in %g s%s%s",
        record.id,
        " ".join(filter(None, what.values())),
        f"{status} ({code})" if code else status,
        took,
        f" for {record.owner}" if record.owner else "",
        receipt.sentence() if receipt else "",
        extra={"fields": {**what, **how, **(receipt.log_fields() if receipt else {})}},
    )


async def add_id_header(request: web.Request, response: web.StreamResponse) -> None:
    if record := request.get(RECORD):
        response.headers[REQUEST_ID_HEADER] = record.id
