"""The OpenAI routes."""

import asyncio
import secrets
import time

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import JSONResponse

from hotseat_engine.contract import MAX_BODY_BYTES, format_size
from hotseat_engine.front.answers import Answer
from hotseat_engine.front.generation import Generation, checked_order
from hotseat_engine.front.refusal import Refusal
from hotseat_engine.front.replica import Replica
from hotseat_engine.front.shapes import ChatRequest, CompletionRequest, Conversation, ModelRequest, parse
from hotseat_engine.front.text import TextStream, Tokenizer

# OpenAI's default for a text completion. A chat goes on to the end of its context.
_COMPLETION_TOKENS = 16


def require_key(keys: list[str] | None, request: Request) -> None:
    given = request.headers.get("authorization", "").encode()
    if keys and not sum(secrets.compare_digest(given, f"Bearer {key}".encode()) for key in keys):
        raise Refusal(401, "the API key is missing or wrong", code="invalid_api_key")


def openai_routes(replica: Replica) -> APIRouter:
    names, started = replica.options.names, int(time.time())

    async def authorized(request: Request) -> None:
        require_key(replica.options.api_key, request)

    def model_of(body: ModelRequest) -> str:
        if body.model and body.model not in names:
            message = f"model {body.model} does not exist; this server has: {', '.join(names)}"
            raise Refusal(404, message, param="model", code="model_not_found")
        return body.model or names[0]

    router = APIRouter(dependencies=[Depends(authorized)])

    @router.get("/v1/models")
    async def models() -> Response:
        longest = replica.prepared.setup.footprint.max_model_len if replica.prepared else None
        card = {"object": "model", "created": started, "owned_by": "hotseat", "max_model_len": longest}
        return JSONResponse({"object": "list", "data": [{"id": name, **card} for name in names]})

    @router.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        body = parse(ChatRequest, await _read(request))
        model, prepared = model_of(body), await replica.ready()
        prompt = await asyncio.to_thread(_chat_tokens, prepared.tokenizer, body)
        max_tokens = body.max_completion_tokens or body.max_tokens
        order = checked_order(prepared, body, prompt, max_tokens=max_tokens, param="messages")
        return Answer(Generation(replica, order, TextStream(prepared.tokenizer, [], body.stops)), body, model)

    @router.post("/v1/completions")
    async def completion(request: Request) -> Response:
        body = parse(CompletionRequest, await _read(request))
        model, prepared = model_of(body), await replica.ready()
        prompt = body.prompt
        if isinstance(prompt, str):
            prompt = await asyncio.to_thread(prepared.tokenizer.encode, prompt, special=True)
        room = prepared.setup.footprint.max_model_len - len(prompt)
        max_tokens = body.max_tokens or max(min(_COMPLETION_TOKENS, room), 1)
        order = checked_order(prepared, body, prompt, max_tokens=max_tokens, param="prompt")
        text = TextStream(prepared.tokenizer, prompt, body.stops)
        return Answer(Generation(replica, order, text), body, model)

    return router


def _chat_tokens(tokenizer: Tokenizer, body: Conversation) -> list[int]:
    settings = {"add_generation_prompt": body.add_generation_prompt is not False}
    messages = [message.for_template() for message in body.messages]
    # The template writes the special tokens itself.
    return tokenizer.encode(
        tokenizer.render(messages, settings | (body.chat_template_kwargs or {})), special=False
    )


async def _read(request: Request) -> bytes:
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > MAX_BODY_BYTES:
            raise Refusal(413, f"the request is larger than {format_size(MAX_BODY_BYTES)}")
    return bytes(body)
