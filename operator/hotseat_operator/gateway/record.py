"""Gives each request an id, counts it in the metrics, and logs one line when it ends."""

import asyncio
import logging
import time
from collections import Counter as Tally
from dataclasses import dataclass, field

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from hotseat_shared.logs import REQUEST_ID_HEADER, id_for, request_id

log = logging.getLogger(__name__)

# 499 is nginx's status for a client that has disconnected.
CLIENT_GONE = (499, "client_gone")
_CUT_OFF = (503, "gateway_stopped")
_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600)
# Probes, scrapes and an open status page ask for these every few seconds, so they are logged at debug level.
_ROUTINE = frozenset({"/health", "/metrics", "/status", "/activity"})


@dataclass
class Record:
    """What the handlers note about one request, for its log line and the metrics."""

    id: str
    began: float = field(default_factory=time.monotonic)
    model: str = ""
    first_output: float | None = None
    # The status and code of its error. A stream that had begun has told its client 200 all the same.
    refused: tuple[int, str | None] | None = None

    def note_output(self) -> None:
        self.first_output = self.first_output or time.monotonic()


RECORD = web.RequestKey("record", Record)


class Recorder:
    """Owns the gateway's metrics. Its middleware is the outermost, so it sees how every request ends."""

    def __init__(self) -> None:
        self.metrics = registry = CollectorRegistry()
        # The number of open requests, by model.
        self.open: Tally[str] = Tally()

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(name, meaning, ["model"], buckets=_SECONDS, registry=registry)

        self.failovers = Counter(
            "hotseat_gateway_failovers", "Requests whose replica was lost", ["model"], registry=registry
        )
        self._answers = Counter(
            "hotseat_gateway_requests", "Requests, by how they ended", ["model", "code"], registry=registry
        )
        self._open = Gauge(
            "hotseat_gateway_open_requests", "Requests in flight", ["model"], registry=registry
        )
        self._whole = histogram("hotseat_gateway_request_seconds", "From arrival to a good answer's end")
        self._first = histogram("hotseat_gateway_first_token_seconds", "From arrival to a stream's first")

    def addressed(self, record: Record, model: str) -> None:
        """Notes the model that a request goes to."""
        record.model = model
        self._count_open(model, 1)
        # This creates the counter at 0. Prometheus would see no increase in one that first appears at 1.
        self.failovers.labels(model)

    @web.middleware
    async def middleware(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        record = request[RECORD] = Record(id_for(request.headers.get(REQUEST_ID_HEADER)))
        request_id.set(record.id)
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
            status, code = record.refused or (status, None)
            seconds = time.monotonic() - record.began
            self._measure(request, record, status, seconds)
            _log(request, record, status, code, seconds)

    def _measure(self, request: web.Request, record: Record, status: int, seconds: float) -> None:
        if request.method == "POST":
            self._answers.labels(record.model, status).inc()
        if record.model:
            self._count_open(record.model, -1)
            if status == 200:
                self._whole.labels(record.model).observe(seconds)
            if record.first_output:
                self._first.labels(record.model).observe(record.first_output - record.began)

    def _count_open(self, model: str, more: int) -> None:
        self.open[model] += more
        self._open.labels(model).set(self.open[model])
        if not self.open[model]:
            del self.open[model]


def _log(request: web.Request, record: Record, status: int, code: str | None, seconds: float) -> None:
    """Logs the route and the error's code, and not the path or the message, which may quote the client."""
    resource = request.match_info.route.resource
    path, took = resource.canonical if resource else "-", round(seconds, 3)
    fields = {"method": request.method, "path": path, "model": record.model or None}
    log.log(
        logging.DEBUG if path in _ROUTINE and status == 200 else logging.INFO,
        "request %s: %s answered %s in %g s",
        record.id,
        " ".join(filter(None, fields.values())),
        f"{status} ({code})" if code else status,
        took,
        extra={"fields": fields | {"status": status, "code": code, "seconds": took}},
    )


async def return_id(request: web.Request, response: web.StreamResponse) -> None:
    if record := request.get(RECORD):
        response.headers[REQUEST_ID_HEADER] = record.id
