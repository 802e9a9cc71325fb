"""Passes a request to a replica of its model, and the answer back."""

import asyncio
import contextlib
import time
from collections import Counter

import aiohttp
import msgspec
from aiohttp import web

from hotseat_operator.api.conditions import find, holds
from hotseat_operator.api.model_deployment import ModelDeployment
from hotseat_operator.gateway.directory import Directory
from hotseat_operator.gateway.errors import Refused
from hotseat_operator.policy.summary import speed

_RETRY_SECONDS = 0.25
_PASSED_BACK = ("Content-Type", "Cache-Control", "Retry-After", "X-Accel-Buffering")
# Only `model` is read. The other fields pass through byte for byte.
_fields = msgspec.json.Decoder(dict[str, msgspec.Raw])
MODEL = web.RequestKey("model", str)


class Relay:
    def __init__(self, directory: Directory, client: aiohttp.ClientSession) -> None:
        self._directory = directory
        self._client = client
        self._open: Counter[str] = Counter()

    async def handle(self, request: web.Request) -> web.StreamResponse:
        """Holds the request while its model starts. A sleeping model's engine holds it by itself."""
        name, fields = _parse(await request.read())
        began = time.monotonic()
        while True:
            model = self._resolve(name)
            request[MODEL] = model.key
            served = name if name in model.served_names else model.served_names[0]
            body = msgspec.json.encode({**fields, "model": served})
            for url in self._replicas(model):
                # Until an answer has begun, nothing has reached the client, and another replica may try.
                with contextlib.suppress(aiohttp.ClientError):
                    return await self._pass_on(request, url, body)
            _refuse_if_hopeless(model, waited=time.monotonic() - began)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._directory.change(), _RETRY_SECONDS)

    def _resolve(self, name: str) -> ModelDeployment:
        found = self._directory.find(name)
        if len(found) > 1:
            keys = ", ".join(model.key for model in found)
            raise Refused(404, f"model {name} is ambiguous; use one of: {keys}", "model_not_found", "model")
        if not found:
            known = ", ".join(name for name, _ in self._directory.listing()[:100]) or "none"
            raise Refused(
                404, f"model {name} does not exist; known models: {known}", "model_not_found", "model"
            )
        return found[0]

    def _replicas(self, model: ModelDeployment) -> list[str]:
        """The most awake first, and among equals the least busy."""
        ranked = [
            (speed(each.state), self._open[each.url], each.url) for each in model.status.replicas if each.url
        ]
        return [url for *_, url in sorted(ranked)]

    async def _pass_on(self, request: web.Request, url: str, body: bytes) -> web.StreamResponse:
        headers = {"Content-Type": "application/json"}
        if "Authorization" in request.headers:
            headers["Authorization"] = request.headers["Authorization"]
        self._open[url] += 1
        try:
            async with self._client.post(url + request.path, data=body, headers=headers) as answer:
                kept = {name: answer.headers[name] for name in _PASSED_BACK if name in answer.headers}
                if answer.content_type != "text/event-stream":
                    return web.Response(status=answer.status, body=await answer.read(), headers=kept)
                stream = web.StreamResponse(status=answer.status, headers=kept)
                with contextlib.suppress(ConnectionError):  # the client has gone
                    await stream.prepare(request)
                    await _copy_events(answer, stream)
                return stream
        finally:
            self._open[url] -= 1
            if not self._open[url]:
                del self._open[url]


def _parse(body: bytes) -> tuple[str, dict[str, msgspec.Raw]]:
    try:
        fields = _fields.decode(body)
    except (ValueError, RecursionError) as error:
        raise Refused(400, f"the body is not a JSON object: {error}") from None
    try:
        return msgspec.json.decode(fields.get("model", b"null"), type=str), fields
    except ValueError:
        raise Refused(
            400, "model is required, as a string; GET /v1/models lists them", param="model"
        ) from None


def _refuse_if_hopeless(model: ModelDeployment, waited: float) -> None:
    conditions = model.status.conditions
    ready = find(conditions, "Ready")
    cause = ready.message if ready and not ready.holds else "no replica answers"
    if ready and not ready.holds and not holds(conditions, "Progressing"):
        raise Refused(503, f"model {model.metadata.name} is not available: {cause}", "model_unavailable")
    if waited > model.spec.sharing.timeout_seconds:
        raise Refused(503, f"model {model.metadata.name} did not start in {waited:.0f} s: {cause}", "timeout")


async def _copy_events(answer: aiohttp.ClientResponse, stream: web.StreamResponse) -> None:
    """Copies whole events only, so that an error can follow whatever has been sent."""
    unfinished = b""
    while True:
        try:
            data = await answer.content.readany()
        except aiohttp.ClientError:
            lost = Refused(502, "the connection to the model's replica was lost", "replica_lost")
            await stream.write(b"data: " + msgspec.json.encode(lost.body) + b"\n\n")
            return
        if not data:
            return
        events, end, unfinished = (unfinished + data).rpartition(b"\n\n")
        await stream.write(events + end)
