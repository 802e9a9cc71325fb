"""Sends a generation to its client, whole or as server-sent events."""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections import defaultdict
from functools import partial
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from hotseat_engine.contract import MARK, TRY_ELSEWHERE, Mark
from hotseat_engine.front.apis.openai.encoder import Writer
from hotseat_engine.front.apis.openai.protocol import ChatRequest, GenerationRequest
from hotseat_engine.front.http.refused import refused
from hotseat_engine.front.outputs.choice_decoder import Delta
from hotseat_engine.front.outputs.event_stream import Generation
from hotseat_shared.events import HEADERS, UNREAD_SECONDS, WAITING, EventWriter, event
from hotseat_shared.refusal import Refusal
from hotseat_shared.routes import error_format

_HEADERS = [(name.lower().encode(), value.encode()) for name, value in HEADERS.items()]
# More are written out in a thread, so that other streams go on.
_FEW_SCORES = 16
# Tokens that wait go out in one write, of about this size at most. So a front that falls behind gets cheaper.
_WRITE_BYTES = 2**14
_ROLE = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
_encode = msgspec.json.Encoder().encode


class Answer(Response, ABC):
    """It ends, and closes its generation, when its client has gone or has stopped reading."""

    def __init__(
        self, generation: Generation, writer: Writer, request: GenerationRequest, model: str, kind: str
    ) -> None:
        super().__init__()
        self._generation = generation
        self._writer = writer
        self._chat = isinstance(request, ChatRequest)
        self._envelope = {
            "id": f"{'chatcmpl' if self._chat else 'cmpl'}-{generation.origin.id}",
            "object": kind if self._chat else "text_completion",
            "created": generation.origin.created,
            "model": model,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._errors = error_format(scope["path"])
        with contextlib.closing(self._generation), contextlib.suppress(TimeoutError):
            async with asyncio.timeout(None) as patience:
                watching = asyncio.create_task(_until_gone(receive, patience))
                try:
                    response = await self._answer(send)
                except Refusal as refusal:
                    response = refused(refusal, scope["path"])
                finally:
                    watching.cancel()
            if response:
                self._generation.close()
                async with asyncio.timeout(UNREAD_SECONDS):
                    await response(scope, receive, send)

    @abstractmethod
    async def _answer(self, send: Send) -> Response | None:
        """Sends the answer, or returns it."""

    async def _choice(self, deltas: list[Delta]) -> dict[str, Any]:
        if sum(len(delta.scores) for delta in deltas) > _FEW_SCORES:
            return await asyncio.to_thread(self._writer.choice, deltas)
        return self._writer.choice(deltas)


class WholeAnswer(Answer):
    def __init__(
        self, generation: Generation, writer: Writer, request: GenerationRequest, model: str
    ) -> None:
        super().__init__(generation, writer, request, model, "chat.completion")

    async def _answer(self, send: Send) -> Response:
        deltas: defaultdict[int, list[Delta]] = defaultdict(list)
        while not self._generation.finished:
            await self._generation.news()
            while delta := self._generation.take():
                deltas[delta.choice].append(delta)
        choices = [await self._choice(each) for _, each in sorted(deltas.items())]
        body = self._envelope | {"choices": choices, "usage": self._generation.usage}
        return Response(_encode(body), media_type="application/json")


class StreamedAnswer(Answer):
    """Its headers wait for the first token or keep-alive, so that an early error gets its status."""

    def __init__(
        self, generation: Generation, writer: Writer, request: GenerationRequest, model: str, *, marked: bool
    ) -> None:
        super().__init__(generation, writer, request, model, "chat.completion.chunk")
        self._opens = self._chat and request.resume is None
        self._options = request.stream_options
        self._marked = marked
        # Whether the headers have been sent, and whether any event has been made.
        self._begun = self._spoken = False
        # For each choice, the tokens that have brought nothing to send yet.
        self._unmarked: defaultdict[int, list[int]] = defaultdict(list)

    async def _answer(self, send: Send) -> None:
        generation, stream = (
            self._generation,
            EventWriter(partial(self._send, send), self._run(WAITING, Mark())),
        )
        events = b""
        async with stream.kept_alive():
            try:
                while not generation.finished:
                    if events:
                        await stream.write(events)
                        events = b""
                    await generation.news()
                    while len(events) < _WRITE_BYTES and (delta := generation.take()):
                        events += await self._events(delta)
                if self._options.include_usage:
                    events += event(_encode(self._envelope | {"choices": [], "usage": generation.usage}))
                events += self._run(event(b"[DONE]"), Mark(last=True))
            except Refusal as refusal:
                if not (self._begun or events):
                    raise
                generation.close()
                events += self._run(
                    self._errors.event(refusal), Mark(last=True, declined=refusal.code in TRY_ELSEWHERE)
                )
        async with asyncio.timeout(UNREAD_SECONDS):
            await self._send(send, events, more=False)

    async def _events(self, delta: Delta) -> bytes:
        """With their mark, unless they are the last, which the stream's end follows."""
        generation, events = self._generation, b""
        self._unmarked[delta.choice] += delta.tokens
        if self._opens and not self._spoken:
            # All choices open together and in order, which the official client counts on.
            events = b"".join(
                self._chunk({"index": index} | _ROLE) for index in range(len(generation.choices))
            )
        if delta.parts or delta.scores or delta.finish:
            events += self._chunk(await self._choice([delta]))
        if not events or generation.finished:
            return events
        origin, self._spoken = None if self._spoken else generation.origin, True
        return self._run(
            events, Mark(delta.choice, self._unmarked.pop(delta.choice), bool(delta.finish), origin)
        )

    def _chunk(self, choice: dict[str, Any]) -> bytes:
        body: dict[str, Any] = self._envelope | {"choices": [choice]}
        if self._options.include_usage:
            body["usage"] = self._generation.usage if self._options.continuous_usage_stats else None
        return event(_encode(body))

    def _run(self, events: bytes, mark: Mark) -> bytes:
        return events + MARK + _encode(mark) + b"\n\n" if self._marked else events

    async def _send(self, send: Send, events: bytes, more: bool = True) -> None:
        if not self._begun:
            self._begun = True
            await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
        await send({"type": "http.response.body", "body": events, "more_body": more})


async def _until_gone(receive: Receive, patience: asyncio.Timeout) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    patience.reschedule(0)
