"""The life of a request that wants only the tokens of a prompt. It needs no worker, so it wakes no model."""

import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TypeVar

import msgspec
from fastapi import Request, Response

from hotseat_engine.front.inputs import prompts
from hotseat_engine.front.media.loader import ImageLoader
from hotseat_engine.front.media.processors import Picture
from hotseat_engine.front.prepare import Prepared
from hotseat_engine.front.replica import Replica
from hotseat_engine.front.requests.intake import Intake, in_thread, while_connected
from hotseat_engine.front.requests.request import Chat, RawPrompts
from hotseat_engine.front.requests.validation import ModelRequest
from hotseat_shared.http.routes import check_task

# Clients ask in order to learn whether a text fits, so this many characters are taken whatever the context.
_ALWAYS_TOKENIZED = 2**20

M = TypeVar("M", bound=ModelRequest)


class Tokenizing:
    """Owns the intake that the routes of such requests share."""

    def __init__(self, replica: Replica, loader: ImageLoader) -> None:
        self.intake = Intake(replica.ready)
        self._replica = replica
        self._loader = loader

    async def ready(self, request: Request, body: ModelRequest) -> Prepared:
        model = await self._replica.served_name(body.model)
        prepared = await self._replica.ready()
        check_task(request.scope["path"], model, prepared.setup.spec.task)
        return prepared

    async def answer(
        self,
        request: Request,
        read: Callable[[bytes], tuple[M, Chat | RawPrompts]],
        write: Callable[[Prepared, M, list[int]], object],
    ) -> Response:
        """`read` finds the one prompt in the request's body, and `write` makes the answer's JSON."""
        content = await request.body()
        size = len(content)

        def respond(pictures: Sequence[Picture]) -> Response:
            answer = write(prepared, body, _tokens(prepared, prompt, pictures, left))
            return Response(msgspec.json.encode(answer), media_type="application/json")

        async with while_connected(request.receive) as left:
            async with self.intake.slot(size):
                body, prompt = await in_thread(size, read, content)
                prepared = await self.ready(request, body)
                if not (isinstance(prompt, Chat) and prompt.images):
                    return await in_thread(size, respond, ())
            with ExitStack() as held:
                pictures = await self._loader.load(prepared.image_processor, prompt.images, held)
                async with self.intake.slot(size):
                    return await in_thread(size, respond, pictures)


def _tokens(
    prepared: Prepared, prompt: Chat | RawPrompts, pictures: Sequence[Picture], left: threading.Event
) -> list[int]:
    if isinstance(prompt, Chat):
        text = prompts.render_chat(prepared, prompt, left)
        return prompts.tokenize_chat(prepared, prompt, text, pictures, _ALWAYS_TOKENIZED)[0]
    (raw,) = prompt.prompts
    return prompts.tokenize_raw(prepared, prompt, raw, _ALWAYS_TOKENIZED)
