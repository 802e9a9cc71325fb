"""A real gateway that follows objects as in a cluster, with stand-in replicas that name their model."""

import contextlib
import itertools
import json

import aiohttp
from aiohttp import web
from aiohttp.test_utils import TestServer

from hotseat_operator.gateway.server import gateway
from hotseat_operator.kube.programs.gateway import Follower
from tests.operator.resources import manifest
from tests.processes import free_port


async def _answer(request):
    body = await request.json()
    if body.get("stream"):
        return web.Response(body=b'data: "a"\n\n:mark {"tokens": [1], "last": true}\n\n')
    owner = f"{request.match_info['namespace']}/{request.match_info['name']}"
    return web.json_response({"owner": owner, "id": request.headers.get("X-Request-Id")})


class Fleet:
    def __init__(self, replicas_url):
        self.follower, self.port = Follower(), free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._caches = {cache.kind.name: cache for cache in self.follower.caches}
        self.replicas_url = replicas_url
        self._versions = itertools.count(1)

    def put(self, kind, body):
        version = next(self._versions)
        metadata = body["metadata"] | {"resourceVersion": str(version)}
        key = "/".join(filter(None, [metadata.get("namespace"), metadata["name"]]))
        known = self._caches[kind].objects.get(key)
        metadata["uid"] = known["metadata"]["uid"] if known else f"uid-{version}"
        self._caches[kind].put(body | {"metadata": metadata})

    def apply(self, key, *, state="Awake", requests=0, gpu="gpu-0", reachable=True, **spec):
        namespace, name = key.split("/")
        replica = {"pod": f"{name}-0", "gpus": [gpu], "state": state, "requests": requests}
        replica["url"] = f"{self.replicas_url}/{key}" if reachable else None
        status = {
            "replicas": [replica],
            "conditions": [{"type": "Ready", "status": "True", "reason": "Ready"}],
        }
        self.put("ModelDeployment", manifest(name, namespace, **spec) | {"status": status})

    def gpu(self, name, bookings, **status):
        status |= {"uuid": f"GPU-{name}", "capacityBytes": 1000, "holder": next(iter(bookings), None)}
        status["bookings"] = [{"replica": replica, "bytes": size} for replica, size in bookings.items()]
        self.put("SharedGPU", {"metadata": {"name": name}, "status": status})

    def delete(self, key, kind="ModelDeployment"):
        self._caches[kind].remove(self._caches[kind].objects[key])

    async def call(self, path, key=None, body=None, **headers):
        """Sends a GET, or a POST if there is a body. Returns the status, the text and the headers."""
        headers |= {"Authorization": f"Bearer {key}"} if key else {}
        method = "GET" if body is None else "POST"
        async with aiohttp.request(method, self.url + path, json=body, headers=headers) as answer:
            return answer.status, await answer.text(), answer.headers

    async def read(self, path, key=None):
        return json.loads((await self.call(path, key))[1])

    async def reaches(self, name, key=None):
        """The model that answers to this name, or the status of the refusal."""
        status, text, _ = await self.call("/v1/completions", key, {"model": name})
        return json.loads(text)["owner"] if status == 200 else status


@contextlib.asynccontextmanager
async def running(keys=None, answer=_answer, **options):
    app = web.Application()
    app.router.add_post("/{namespace}/{name}/{path:.*}", answer)
    async with TestServer(app, access_log=None) as replicas:
        fleet = Fleet(f"http://127.0.0.1:{replicas.port}")
        async with gateway(
            fleet.follower.directory, "127.0.0.1", fleet.port, keys=keys, gpus=fleet.follower.gpus, **options
        ):
            yield fleet
