"""Gives each request an id and a meter. When it ends, one log line and a span say where its time went."""

import logging
import time

import msgspec
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hotseat_engine.contract import DECODE, GPU_WAIT, PREFILL, QUEUE, RECEIPT_HEADER, Receipt
from hotseat_engine.front.meter import Meter, request_meter
from hotseat_engine.front.replica import Replica
from hotseat_shared.http.routes import MODEL_ROUTES
from hotseat_shared.logs import REQUEST_ID_HEADER, id_for, request_id

log = logging.getLogger(__name__)


class Records:
    """ASGI middleware. It handles only POSTs, so that probes and scrapes do not fill the log."""

    def __init__(self, app: ASGIApp, replica: Replica) -> None:
        self._app = app
        self._replica = replica

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            await self._app(scope, receive, send)
            return
        headers, route, status = Headers(scope=scope), MODEL_ROUTES.get(scope["path"]), None
        name = id_for(headers.get(REQUEST_ID_HEADER))
        meter = Meter(self._replica.metrics.sleeps, for_gateway=RECEIPT_HEADER in headers)
        request_id.set(name)
        request_meter.set(meter)
        span = self._replica.tracer.begin(headers) if route and route.runs_model else None

        async def stamped(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status, added = message["status"], MutableHeaders(scope=message)
                added[REQUEST_ID_HEADER] = name
                if span and meter.for_gateway:
                    added[RECEIPT_HEADER] = msgspec.json.encode(meter.receipt()).decode()
            await send(message)

        try:
            await self._app(scope, receive, stamped)
        finally:
            receipt, seconds = meter.receipt() if span else None, time.monotonic() - meter.arrived
            _log(name, scope["path"][:100], status, round(seconds, 3), receipt)
            if span and receipt:
                model = self._replica.options.names[0]
                known = {
                    "gen_ai.request.id": name,
                    "gen_ai.request.model": model,
                    "http.route": scope["path"],
                }
                attributes = {**known, **receipt.span_attributes(), **_as_in_vllm(receipt, seconds)}
                # 499 is nginx's status for a client that has disconnected.
                span.end("llm_request", status or 499, attributes, meter.phases())


def _log(name: str, path: str, status: int | None, seconds: float, receipt: Receipt | None) -> None:
    fields = {"path": path, "status": status, "seconds": seconds, **(receipt.log_fields() if receipt else {})}
    spent = receipt.sentence() if receipt else ""
    log.info(
        "request %s: %r answered %s in %g s%s", name, path, status, seconds, spent, extra={"fields": fields}
    )


def _as_in_vllm(receipt: Receipt, seconds: float) -> dict[str, float]:
    """The attributes of vLLM's span, which has the same name."""
    gpu_wait, queue, prefill, decode = (
        receipt.seconds.get(x, 0.0) for x in (GPU_WAIT, QUEUE, PREFILL, DECODE)
    )
    return {
        "gen_ai.usage.prompt_tokens": receipt.prompt_tokens,
        "gen_ai.usage.completion_tokens": receipt.output_tokens,
        "gen_ai.latency.e2e": seconds,
        "gen_ai.latency.time_in_queue": gpu_wait + queue,
        "gen_ai.latency.time_in_model_prefill": prefill,
        "gen_ai.latency.time_in_model_decode": decode,
    }
