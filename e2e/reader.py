"""Reads objects through one `kubectl proxy`. A kubectl for each poll would take a third of a core."""

import contextlib
import functools
import http.client
import json
import os
import socket
import subprocess
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from hotseat_shared.linux.lineage import die_with

_CORE, _OURS = "/api/v1", "/apis/hotseat.dev/v1alpha1"
# By kubectl's names for them: the kinds that tests wait on.
_KINDS = {
    name: (root, plural)
    for root, plural, *names in [
        (_CORE, "pods", "pod"),
        (_CORE, "nodes", "node"),
        (_CORE, "services", "service"),
        (_CORE, "events"),
        (_OURS, "modeldeployments", "modeldeployment", "hsmd"),
        (_OURS, "sharedgpus", "sharedgpu"),
        ("/apis/coordination.k8s.io/v1", "leases", "lease"),
    ]
    for name in (plural, *names)
}


class Reader:
    def __init__(self, kubectl: list[str | Path], folder: Path) -> None:
        self._socket = folder / "proxy.sock"
        self._proxy = subprocess.Popen(
            [*kubectl, "proxy", f"--unix-socket={self._socket}", "--reject-methods=POST,PUT,PATCH,DELETE"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            preexec_fn=functools.partial(die_with, os.getpid()),
        )

    def get(
        self, kind: str, name: str | None, namespace: str | None, selector: str | None
    ) -> dict[str, Any] | None:
        """None for another kind, and after any failure: kubectl then does it, or says why it cannot."""
        if kind not in _KINDS:
            return None
        root, plural = _KINDS[kind]
        path = "/".join(filter(None, [root, namespace and f"namespaces/{namespace}", plural, name]))
        query = f"?{urlencode({'labelSelector': selector})}" if selector else ""
        with (
            contextlib.suppress(OSError, http.client.HTTPException),
            contextlib.closing(http.client.HTTPConnection("localhost")) as connection,
        ):
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.settimeout(10)
            connection.sock.connect(str(self._socket))
            connection.request("GET", path + query)
            if (answer := connection.getresponse()).status == 200:
                return json.load(answer, object_hook=_as_kubectl_shows)
        return None

    def close(self) -> None:
        self._proxy.kill()
        self._proxy.wait()


def _as_kubectl_shows(fields: dict[str, Any]) -> dict[str, Any]:
    fields.pop("managedFields", None)
    return fields
