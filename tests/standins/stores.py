"""What stands between a test and an object store: a relay that can fail, and a stand-in for Azure's blobs."""

import base64
import contextlib
import hashlib
import hmac
import http.client
import re
import threading
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

ACCOUNT, ACCOUNT_KEY, CONTAINER = "account", base64.b64encode(b"an account's key").decode(), "weights"
_SIGNED = "Content-Encoding Content-Language Content-Length Content-MD5 Content-Type Date If-Modified-Since"
_SIGNED += " If-Match If-None-Match If-Unmodified-Since Range"


@contextlib.contextmanager
def _serving(answer, address="127.0.0.1"):
    """`answer` takes the request's handler, and returns the status, the headers and the body."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = answer(self)
            self.send_response_only(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *arguments):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server((address, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://{address}:{server.server_port}"
        finally:
            server.shutdown()


def _range_of(request):
    found = re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers["Range"] or "")
    return found and (int(found[1]), int(found[2]) + 1)


def relay(url, before=lambda name, span: None, address="127.0.0.1"):
    """Passes each request on as it is. `before` sees each range, and may return a status to answer with."""

    def answer(request):
        span = _range_of(request)
        if status := span and before(request.path.rpartition("/")[2], span):
            return status, {}, b""
        with contextlib.closing(http.client.HTTPConnection(urlsplit(url).netloc)) as connection:
            connection.request("GET", request.path, headers=dict(request.headers))
            response = connection.getresponse()
            kept = {name: value for name, value in response.getheaders() if name != "Transfer-Encoding"}
            return response.status, kept, response.read()

    return _serving(answer, address)


def azure(folder):
    """Serves a folder as a container, to requests with a right Shared Key signature."""

    def answer(request):
        url = urlsplit(request.path)
        query = dict(parse_qsl(url.query))
        # A length of zero is signed as none.
        values = (request.headers[name] or "" for name in _SIGNED.split())
        lines = ["GET", *("" if value == "0" else value for value in values)]
        own = sorted((name.lower(), value) for name, value in request.headers.items())
        lines += [f"{name}:{value}" for name, value in own if name.startswith("x-ms-")]
        lines += [f"/{ACCOUNT}{url.path}", *(f"{name}:{value}" for name, value in sorted(query.items()))]
        signature = hmac.digest(base64.b64decode(ACCOUNT_KEY), "\n".join(lines).encode(), "sha256")
        if request.headers["Authorization"] != f"SharedKey {ACCOUNT}:{base64.b64encode(signature).decode()}":
            return 403, {}, b"<Error><Code>AuthenticationFailed</Code></Error>"
        container, _, name = unquote(url.path[1:]).partition("/")
        if container != CONTAINER:
            return 404, {}, b"<Error><Code>ContainerNotFound</Code></Error>"
        if query.get("comp") == "list":
            blobs = "".join(map(entry, sorted((folder / query.get("prefix", "")).glob("*"))))
            return 200, {}, f"<EnumerationResults><Blobs>{blobs}</Blobs></EnumerationResults>".encode()
        content, (start, end) = (folder / name).read_bytes(), _range_of(request)
        headers = {"ETag": f'"{etag(folder / name)}"', "Last-Modified": formatdate(0, usegmt=True)}
        return 206, headers | {"Content-Range": f"bytes {start}-{end - 1}/{len(content)}"}, content[start:end]

    def etag(file):
        return f"0x{hashlib.sha256(file.read_bytes()).hexdigest()[:15].upper()}"

    def entry(path):
        name = escape(str(path.relative_to(folder)))
        if path.is_dir():
            return f"<BlobPrefix><Name>{name}/</Name></BlobPrefix>"
        # A listing has the ETag without its quotes.
        fields = {
            "Last-Modified": formatdate(0, usegmt=True),
            "Etag": etag(path),
            "Content-Type": "text/plain",
        }
        fields["Content-Length"] = path.stat().st_size
        properties = "".join(f"<{field}>{value}</{field}>" for field, value in fields.items())
        return f"<Blob><Name>{name}</Name><Properties>{properties}</Properties></Blob>"

    return _serving(answer)
