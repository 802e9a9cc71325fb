"""A receiver of OTLP over HTTP. It takes only what the protocol's own schema decodes."""

import contextlib
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass(frozen=True)
class Received:
    service: str
    name: str
    trace: str
    id: str
    parent: str
    # Seconds since the epoch.
    start: float
    stop: float
    attributes: dict
    failed: bool


def _attributes(holder):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in holder.attributes}


def _spans(body):
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

    for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
        service = _attributes(resource.resource)["service.name"]
        for span in (span for scope in resource.scope_spans for span in scope.spans):
            ids = span.trace_id.hex(), span.span_id.hex(), span.parent_span_id.hex()
            times = span.start_time_unix_nano / 1e9, span.end_time_unix_nano / 1e9
            failed = span.status.code == span.status.STATUS_CODE_ERROR
            yield Received(service, span.name, *ids, *times, _attributes(span), failed)


@contextlib.contextmanager
def collecting(host="127.0.0.1", port=0):
    """Yields the receiver's address, and the list to which it adds each span."""
    spans = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if (self.path, self.headers["Content-Type"]) != ("/v1/traces", "application/x-protobuf"):
                return self.send_error(404)
            spans.extend(_spans(body))
            self.send_response(200)
            self.send_header("Content-Type", "application/x-protobuf")
            return self.end_headers()

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer((host, port), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"http://{host}:{server.server_port}", spans
        finally:
            server.shutdown()
