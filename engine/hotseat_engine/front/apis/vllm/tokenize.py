"""vLLM's /tokenize and /detokenize. They need no worker, so they wake no model."""

from typing import Annotated

import msgspec
from fastapi import APIRouter, Request, Response
from pydantic import Field

from hotseat_engine.front.apis.openai.conversation import Conversation
from hotseat_engine.front.apis.openai.parser import chat_of
from hotseat_engine.front.apis.openapi import takes
from hotseat_engine.front.apis.tokenizing import Tokenizing
from hotseat_engine.front.inputs import prompts
from hotseat_engine.front.prepare import Prepared
from hotseat_engine.front.requests.intake import in_thread, parsed, while_connected
from hotseat_engine.front.requests.request import Chat, RawPrompts
from hotseat_engine.front.requests.validation import Many, ModelRequest, invalid, validate
from hotseat_shared.http.bodies import json_object


class TokenizeText(ModelRequest):
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChat(ModelRequest, Conversation):
    return_token_strs: bool = False


class DetokenizeRequest(ModelRequest):
    tokens: Annotated[Many[int], Field(max_length=2**19)]


TOKENIZE_BODIES = (TokenizeText, TokenizeChat, DetokenizeRequest)


def tokenize_routes(tokenizing: Tokenizing) -> APIRouter:
    router = APIRouter()

    @router.post("/tokenize", openapi_extra=takes(TokenizeText, TokenizeChat))
    async def tokenize(request: Request) -> Response:
        return await tokenizing.answer(request, _text_or_chat, _tokenized)

    @router.post("/detokenize", openapi_extra=takes(DetokenizeRequest))
    async def detokenize(request: Request) -> Response:
        content = await request.body()
        async with while_connected(request.receive), tokenizing.intake.slot(len(content)):
            body = await parsed(DetokenizeRequest, content)
            return await in_thread(len(content), _detokenized, await tokenizing.ready(request, body), body)

    return router


def _text_or_chat(content: bytes) -> tuple[TokenizeText | TokenizeChat, Chat | RawPrompts]:
    fields = json_object(content)
    if fields.get("messages") is None:
        text = validate(TokenizeText, fields)
        return text, RawPrompts("prompt", [text.prompt], text.add_special_tokens)
    for name in ("prompt", "chat_template"):
        if fields.get(name):
            raise invalid(name, "this is not supported beside messages; leave it out", "unsupported")
    chat = validate(TokenizeChat, fields)
    return chat, chat_of(chat)


def _detokenized(prepared: Prepared, body: DetokenizeRequest) -> Response:
    prompts.check_token_ids(prepared, "tokens", body.tokens)
    answer = {"prompt": prepared.tokenizer.decode(body.tokens)}
    return Response(msgspec.json.encode(answer), media_type="application/json")


def _tokenized(prepared: Prepared, body: TokenizeText | TokenizeChat, tokens: list[int]) -> object:
    return {
        "count": len(tokens),
        "max_model_len": prepared.setup.footprint.max_model_len,
        "tokens": tokens,
        "token_strs": list(map(prepared.tokenizer.name_of, tokens)) if body.return_token_strs else None,
    }
