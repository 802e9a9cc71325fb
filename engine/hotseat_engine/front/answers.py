"""Writes a generation to its client in OpenAI's shapes, whole or as server-sent events."""

import asyncio
import secrets
import time
from typing import Any

import msgspec
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from hotseat_engine.front.generation import Delta, Generation
from hotseat_engine.front.refusal import Refusal
from hotseat_engine.front.shapes import ChatRequest, GenerationRequest

# A stream's headers wait this long for its first token, so that an early error still gets its status.
KEEP_ALIVE_SECONDS = 5.0
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def refused(refusal: Refusal) -> Response:
    return JSONResponse(refusal.body, refusal.status, refusal.headers)


class Answer(Response):
    def __init__(self, generation: Generation, request: GenerationRequest, model: str) -> None:
        super().__init__()
        self._generation = generation
        self._chat = isinstance(request, ChatRequest)
        self._stream = bool(request.stream)
        self._with_usage = bool(request.stream_options and request.stream_options.include_usage)
        chat_kind = "chat.completion.chunk" if self._stream else "chat.completion"
        self._envelope = {
            "id": f"{'chatcmpl' if self._chat else 'cmpl'}-{secrets.token_hex(16)}",
            "object": chat_kind if self._chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._begun = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                writing = tasks.create_task(self._write(scope, receive, send))
                # The server also says "disconnect" once an answer is complete.
                while (await receive())["type"] != "http.disconnect":
                    pass
                writing.cancel()
        finally:
            self._generation.close()

    async def _write(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await (self._events(send) if self._stream else (await self._whole())(scope, receive, send))
        except Refusal as refusal:
            if self._begun:
                await self._send(send, _event(refusal.body), last=True)
            else:
                await refused(refusal)(scope, receive, send)

    async def _whole(self) -> Response:
        deltas = [await self._generation.next()]
        while not deltas[-1].finish:
            deltas.append(await self._generation.next())
        text = "".join(delta.text for delta in deltas)
        content = {"message": {"role": "assistant", "content": text}} if self._chat else {"text": text}
        return JSONResponse(self._body(content, deltas[-1].finish) | {"usage": self._generation.usage})

    async def _events(self, send: Send) -> None:
        delta = await self._next(send)
        if self._chat:
            await self._send(send, _event(self._body({"delta": {"role": "assistant", "content": ""}}, None)))
        while not delta.finish:
            if delta.text:
                await self._send(send, self._chunk(delta))
            delta = await self._next(send)
        usage = self._envelope | {"choices": [], "usage": self._generation.usage}
        end = self._chunk(delta) + (_event(usage) if self._with_usage else b"") + b"data: [DONE]\n\n"
        await self._send(send, end, last=True)

    async def _next(self, send: Send) -> Delta:
        while True:
            try:
                async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                    return await self._generation.next()
            except TimeoutError:
                await self._send(send, b": waiting\n\n")

    async def _send(self, send: Send, data: bytes, *, last: bool = False) -> None:
        if not self._begun:
            self._begun = True
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await send({"type": "http.response.body", "body": data, "more_body": not last})

    def _chunk(self, delta: Delta) -> bytes:
        content = {"delta": {"content": delta.text}} if self._chat else {"text": delta.text}
        return _event(self._body(content, delta.finish))

    def _body(self, content: dict[str, Any], finish: str | None) -> dict[str, Any]:
        return self._envelope | {
            "choices": [{"index": 0, **content, "logprobs": None, "finish_reason": finish}]
        }


def _event(body: dict[str, Any]) -> bytes:
    return b"data: " + msgspec.json.encode(body) + b"\n\n"
