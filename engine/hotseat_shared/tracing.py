"""Sends requests' spans to an OpenTelemetry collector, as parts of their callers' traces.

OpenTelemetry is imported only by a program that has an endpoint.
"""

import contextlib
import time
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

if TYPE_CHECKING:
    from opentelemetry import trace

# OpenTelemetry's own name for the setting. Engines get it this way, since an older one refuses a new flag.
ENDPOINT_VARIABLE = "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"
# A collector that is down delays a program's exit by about this long.
_EXPORT_SECONDS = 3

Attributes = Mapping[str, str | int | float | None]


def parse_endpoint(text: str) -> str:
    """The URL to which spans are posted. A collector's bare address gets OTLP's path."""
    with contextlib.suppress(ValueError):
        url = urlsplit(text.strip())
        if url.scheme in ("http", "https") and url.hostname and url.port != 0:
            return url._replace(path=url.path.rstrip("/") or "/v1/traces").geturl()
    raise ValueError("spans go out as OTLP over HTTP, and not gRPC; give a URL like http://collector:4318")


class Span:
    """One request's span. Without an endpoint it sends nothing, and passes the caller's trace on as it is."""

    def __init__(self, tracer: "trace.Tracer | None", headers: Mapping[str, str]) -> None:
        # The headers that make the next server's span a part of the same trace.
        self.headers = {
            name: value
            for name in ("traceparent", "tracestate")
            if (value := headers.get(name)) and value.isascii() and value.isprintable()
        }
        self._tracer = tracer
        if tracer:
            from opentelemetry import trace
            from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

            propagator = TraceContextTextMapPropagator()
            self._span = tracer.start_span("", propagator.extract(self.headers), trace.SpanKind.SERVER)
            self._context, self.headers = trace.set_span_in_context(self._span), {}
            propagator.inject(self.headers, self._context)

    def end(
        self, name: str, status: int, attributes: Attributes, parts: Iterable[tuple[str, float, float]] = ()
    ) -> None:
        """Each of the `parts` becomes a child: a name, and a start and a stop by the monotonic clock."""
        if not self._tracer:
            return
        from opentelemetry.trace import StatusCode

        offset = time.time_ns() - time.monotonic_ns()
        for part, start, stop in parts:
            child = self._tracer.start_span(part, self._context, start_time=offset + int(start * 1e9))
            child.end(offset + int(stop * 1e9))
        self._span.update_name(name)
        self._span.set_attributes({key: value for key, value in attributes.items() if value is not None})
        self._span.set_attribute("http.response.status_code", status)
        if status >= 500:
            self._span.set_status(StatusCode.ERROR)
        self._span.end()


class Tracer:
    """Owns a program's exporter, whose thread sends spans from a bounded queue. No request waits for it."""

    def __init__(self, endpoint: str | None = None, service: str = "") -> None:
        self._tracer: trace.Tracer | None = None
        self._closing = contextlib.ExitStack()
        if endpoint:
            from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
            from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import BatchSpanProcessor

            # The second detection lets OTEL_SERVICE_NAME replace the program's own name.
            resource = Resource.create({SERVICE_NAME: service}).merge(OTELResourceDetector().detect())
            provider = TracerProvider(resource=resource, shutdown_on_exit=False)
            exporter = OTLPSpanExporter(endpoint, timeout=_EXPORT_SECONDS)
            provider.add_span_processor(BatchSpanProcessor(exporter, schedule_delay_millis=1000))
            self._closing.callback(provider.shutdown)
            self._tracer = provider.get_tracer("hotseat")

    def begin(self, headers: Mapping[str, str]) -> Span:
        """Begins the span of a request that has these headers."""
        return Span(self._tracer, headers)

    def close(self) -> None:
        """Sends the spans that are still queued."""
        self._closing.close()
