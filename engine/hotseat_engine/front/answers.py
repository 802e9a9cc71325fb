"""Writes a generation to its client in OpenAI's shapes, whole or as server-sent events."""

import asyncio
import contextlib
from typing import Any

import msgspec
from starlette.responses import JSONResponse, Response
from starlette.types import Message, Receive, Scope, Send

from hotseat_engine.contract import KEEP_ALIVE_SECONDS, MARK, TRY_ELSEWHERE, UNREAD_SECONDS, Mark
from hotseat_engine.front.generation import Delta, Generation
from hotseat_engine.front.refusal import Refusal
from hotseat_engine.front.shapes import ChatRequest, GenerationRequest

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def refused(refusal: Refusal) -> Response:
    return JSONResponse(refusal.body, refusal.status, refusal.headers)


class Answer(Response):
    def __init__(
        self, generation: Generation, request: GenerationRequest, model: str, *, marked: bool
    ) -> None:
        super().__init__()
        self._generation = generation
        self._chat = isinstance(request, ChatRequest)
        self._stream = bool(request.stream)
        self._with_usage = bool(request.stream_options and request.stream_options.include_usage)
        chat_kind = "chat.completion.chunk" if self._stream else "chat.completion"
        self._envelope = {
            "id": f"{'chatcmpl' if self._chat else 'cmpl'}-{generation.origin.id}",
            "object": chat_kind if self._chat else "text_completion",
            "created": generation.origin.created,
            "model": model,
        }
        self._marked = marked
        self._resumed = request.resume is not None
        self._begun = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                both = [
                    tasks.create_task(self._write(scope, receive, send)),
                    tasks.create_task(_disconnect(receive)),
                ]
                await asyncio.wait(both, return_when=asyncio.FIRST_COMPLETED)
                for task in both:
                    task.cancel()
        finally:
            self._generation.close()

    async def _write(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            async with asyncio.timeout(UNREAD_SECONDS):
                await send(message)

        with contextlib.suppress(TimeoutError):
            await self._answer(scope, receive, send_in_time)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await (self._events(send) if self._stream else (await self._whole())(scope, receive, send))
        except Refusal as refusal:
            if self._begun:
                declined = refusal.body["error"]["code"] in TRY_ELSEWHERE
                await self._send(send, _event(refusal.body), Mark(last=True, declined=declined))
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
        role = {"delta": {"role": "assistant", "content": ""}}
        events = _event(self._body(role, None)) if self._chat and not self._resumed else b""
        mark = Mark(origin=self._generation.origin)
        while not delta.finish:
            mark.tokens.append(delta.token)
            if events := events + (self._chunk(delta) if delta.text else b""):
                await self._send(send, events, mark)
                events, mark = b"", Mark()
            delta = await self._next(send)
        usage = self._envelope | {"choices": [], "usage": self._generation.usage}
        events += self._chunk(delta) + (_event(usage) if self._with_usage else b"")
        await self._send(send, events + b"data: [DONE]\n\n", Mark(last=True))

    async def _next(self, send: Send) -> Delta:
        """The headers wait for the first token or keep-alive, so that an early error gets its status."""
        while True:
            try:
                async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                    return await self._generation.next()
            except TimeoutError:
                await self._send(send, b": waiting\n\n", Mark())

    async def _send(self, send: Send, events: bytes, mark: Mark) -> None:
        if not self._begun:
            self._begun = True
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        if self._marked:
            events += MARK + msgspec.json.encode(mark) + b"\n\n"
        await send({"type": "http.response.body", "body": events, "more_body": not mark.last})

    def _chunk(self, delta: Delta) -> bytes:
        content = {"delta": {"content": delta.text}} if self._chat else {"text": delta.text}
        return _event(self._body(content, delta.finish))

    def _body(self, content: dict[str, Any], finish: str | None) -> dict[str, Any]:
        return self._envelope | {
            "choices": [{"index": 0, **content, "logprobs": None, "finish_reason": finish}]
        }


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _event(body: dict[str, Any]) -> bytes:
    return b"data: " + msgspec.json.encode(body) + b"\n\n"
