"""vLLM's /tokenize and /detokenize. They need no worker, so they wake no model."""

import threading
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Annotated

import msgspec
from fastapi import APIRouter, Request, Response
from pydantic import Field

from hotseat_engine.front.apis.openai.conversation import Conversation
from hotseat_engine.front.apis.openai.parser import chat_of
from hotseat_engine.front.apis.openapi import takes
from hotseat_engine.front.inputs import prompts
from hotseat_engine.front.media.loader import ImageLoader
from hotseat_engine.front.media.processors import Picture
from hotseat_engine.front.prepare import Prepared
from hotseat_engine.front.replica import Replica
from hotseat_engine.front.requests.intake import Intake, in_thread, parsed, while_connected
from hotseat_engine.front.requests.request import Chat
from hotseat_engine.front.requests.validation import Many, ModelRequest, invalid, validate
from hotseat_shared.bodies import json_object

# Clients call /tokenize to learn whether a text fits, so it takes this many characters whatever the context.
_ALWAYS_TOKENIZED = 2**20


class TokenizeText(ModelRequest):
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChat(ModelRequest, Conversation):
    return_token_strs: bool = False


class DetokenizeRequest(ModelRequest):
    tokens: Annotated[Many[int], Field(max_length=2**19)]


TOKENIZE_BODIES = (TokenizeText, TokenizeChat, DetokenizeRequest)


def tokenize_routes(replica: Replica, loader: ImageLoader) -> APIRouter:
    router, intake = APIRouter(), Intake(replica.ready)

    async def ready(body: ModelRequest) -> Prepared:
        await replica.served_name(body.model)
        return await replica.ready()

    @router.post("/tokenize", openapi_extra=takes(TokenizeText, TokenizeChat))
    async def tokenize(request: Request) -> Response:
        content = await request.body()
        size = len(content)
        async with while_connected(request.receive) as left:
            async with intake.slot(size):
                body = await in_thread(size, _text_or_chat, content)
                prepared = await ready(body)
                if isinstance(body, TokenizeText):
                    return await in_thread(size, _text_tokenized, prepared, body)
                chat = await in_thread(size, chat_of, body)
                if not chat.images:
                    return await in_thread(size, _chat_tokenized, prepared, body, chat, (), left)
            with ExitStack() as held:
                pictures = await loader.load(prepared.image_processor, chat.images, held)
                async with intake.slot(size):
                    return await in_thread(size, _chat_tokenized, prepared, body, chat, pictures, left)

    @router.post("/detokenize", openapi_extra=takes(DetokenizeRequest))
    async def detokenize(request: Request) -> Response:
        content = await request.body()
        async with while_connected(request.receive), intake.slot(len(content)):
            body = await parsed(DetokenizeRequest, content)
            return await in_thread(len(content), _detokenized, await ready(body), body)

    return router


def _text_or_chat(content: bytes) -> TokenizeText | TokenizeChat:
    fields = json_object(content)
    if fields.get("messages") is None:
        return validate(TokenizeText, fields)
    for name in ("prompt", "chat_template"):
        if fields.get(name):
            raise invalid(name, "this is not supported beside messages; leave it out", "unsupported")
    return validate(TokenizeChat, fields)


def _detokenized(prepared: Prepared, body: DetokenizeRequest) -> Response:
    prompts.check_token_ids(prepared, "tokens", body.tokens)
    answer = {"prompt": prepared.tokenizer.decode(body.tokens)}
    return Response(msgspec.json.encode(answer), media_type="application/json")


def _text_tokenized(prepared: Prepared, body: TokenizeText) -> Response:
    text, special = prepared.tokenizer.literal(body.prompt), body.add_special_tokens
    tokens = prompts.tokenize(prepared, text, "prompt", special=special, always_up_to=_ALWAYS_TOKENIZED)
    return _answer(prepared, body, tokens)


def _chat_tokenized(
    prepared: Prepared, body: TokenizeChat, chat: Chat, pictures: Sequence[Picture], left: threading.Event
) -> Response:
    text = prompts.render_chat(prepared, chat, left)
    tokens, _ = prompts.tokenize_chat(prepared, chat, text, pictures, _ALWAYS_TOKENIZED)
    return _answer(prepared, body, tokens)


def _answer(prepared: Prepared, body: TokenizeText | TokenizeChat, tokens: list[int]) -> Response:
    answer = {
        "count": len(tokens),
        "max_model_len": prepared.setup.footprint.max_model_len,
        "tokens": tokens,
        "token_strs": list(map(prepared.tokenizer.name_of, tokens)) if body.return_token_strs else None,
    }
    return Response(msgspec.json.encode(answer), media_type="application/json")
