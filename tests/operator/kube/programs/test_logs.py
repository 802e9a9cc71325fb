"""`hotseat logs` on a cluster, before a stand-in API server. A real one is in e2e/test_lifecycle.py."""

import asyncio

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from hotseat_operator.kube.programs import logs
from tests.operator.commands import hotseat
from tests.operator.kube.programs.test_overview import kubeconfig_flag
from tests.operator.resources import manifest

SECOND = "2026-01-01T00:00:00"


class Api:
    """Namespace red has model m. Pod `first` gains a line, and then `second` starts. Then all are gone."""

    def __init__(self):
        self.listings, self.read = 0, False

    async def answer(self, request):
        pods = {"first": ["one", "two"][: self.listings], "second": ["three"] if self.listings > 2 else None}
        match request.path.partition("/namespaces/")[2].split("/"):
            case ["red", "modeldeployments", "m"] if self.listings < 5:
                return web.json_response(manifest("m", "red"))
            case ["red", "pods"] if request.query["labelSelector"] == "hotseat.dev/model=m":
                self.listings += 1 if self.read or not self.listings else 0
                self.read = False
                return web.json_response(
                    {"metadata": {}, "items": list(map(pod, pods)) * (self.listings < 5)}
                )
            case ["red", "pods", name, "log"] if pods[name] is None:
                return web.json_response({"message": "container engine is waiting to start"}, status=400)
            case ["red", "pods", name, "log"] if request.query["timestamps"] == "true":
                self.read = self.read or name == "second" or pods["second"] is None
                # `sinceTime` counts in whole seconds, so each of these lines is sent again.
                return web.Response(
                    text="".join(f"{SECOND}.{at:09}Z {line}\n" for at, line in enumerate(pods[name]))
                )
            case ["red", *_]:
                return web.json_response({"message": "not found"}, status=404)
        return web.json_response({"message": "forbidden"}, status=403)


def pod(name):
    metadata = {"name": name, "namespace": "red", "uid": name, "creationTimestamp": f"{SECOND}Z"}
    return {"metadata": metadata | {"annotations": {"hotseat.dev/model": "m"}}}


@pytest.mark.parametrize(
    ("arguments", "printed", "error"),
    [
        (["m"], "[first] one\n", None),
        (["red/m", "-f"], "[first] one\n[first] two\n[second] three\n", None),
        (["absent"], "", "model absent is not found in namespace red"),
        (["../m"], "", "is not found"),
        (["m", "-n", "blue"], "", "forbidden"),
    ],
)
async def test_it_prints_each_line_of_each_pod_once_or_says_why_not(
    tmp_path, monkeypatch, arguments, printed, error
):
    monkeypatch.setattr(logs, "_LIST_SECONDS", 0.05)
    app = web.Application()
    app.router.add_get("/{path:.*}", Api().answer)
    async with TestServer(app) as server:
        flag = kubeconfig_flag(tmp_path, server, namespace="red")
        shown = await asyncio.to_thread(hotseat, "logs", *arguments, flag)
    assert (shown.stdout, shown.exit_code) == (printed, bool(error))
    assert (error or "cluster at") in shown.stderr
