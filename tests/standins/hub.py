"""A stand-in for the Hugging Face hub, or for a mirror of it."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

COMMIT = "c0ffee" * 6 + "c0de"
TOKEN = "hf_letmein"


def hub(folder, address=("127.0.0.1", 0), gate=None):
    """A mirror with one model, as org/open and as org/gated."""
    return mirror({"org/open": folder, "org/gated": folder}, address, gate)


@contextlib.contextmanager
def mirror(folders, address=("127.0.0.1", 0), gate=None):
    """Serves each folder under its name. Yields its URL, and a list of the files that it has sent whole.

    With a `gate`, an Event, the second half of each weight file waits until that is set.
    """
    sent = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            # As a proxy, it is asked for whole URLs.
            path = urlsplit(self.path).path
            api = re.fullmatch(r"/api/models/([^/]+/[^/]+)/revision/(\w+)", path)
            if not (route := api or re.fullmatch(r"/([^/]+/[^/]+)/resolve/(\w+)/(.+)", path)):
                return self.answer(404, {})
            repo, revision, *file = route.groups()
            if repo not in folders:
                return self.answer(401, {"X-Error-Code": "RepoNotFound"})
            if revision not in ("main", COMMIT):
                return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
            if api:
                paths = (each for each in folders[repo].rglob("*") if each.is_file())
                files = [{"rfilename": str(each.relative_to(folders[repo]))} for each in paths]
                return self.answer(
                    200, {}, json.dumps({"id": repo, "sha": COMMIT, "siblings": files}).encode()
                )
            if repo == "org/gated" and self.headers["Authorization"] != f"Bearer {TOKEN}":
                return self.answer(401, {"X-Error-Code": "GatedRepo"})
            return self.send_file(folders[repo] / file[0])

        do_HEAD = do_GET

        def send_file(self, file):
            stat, part = file.stat(), re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
            etag = hashlib.sha256(f"{file} {stat.st_mtime_ns}".encode()).hexdigest()
            start, end = (int(part[1]), min(int(part[2]) + 1, stat.st_size)) if part else (0, stat.st_size)
            headers = {"X-Repo-Commit": COMMIT, "ETag": etag, "Content-Length": end - start}
            self.answer(206 if part else 200, headers)
            if self.command != "GET":
                return
            sent.extend([] if part else [file.name])
            with file.open("rb") as content, contextlib.suppress(ConnectionError):
                if gate and not part and file.suffix == ".safetensors":
                    start = self.connection.sendfile(content, 0, end // 2)
                    gate.wait()
                self.connection.sendfile(content, start, end - start)

        def answer(self, status, headers, body=b""):
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(address, Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            yield f"http://{address[0]}:{server.server_port}", sent
        finally:
            server.shutdown()
            if gate:
                gate.set()
