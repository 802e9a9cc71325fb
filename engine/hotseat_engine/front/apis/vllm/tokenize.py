"""vLLM's /tokenize and /detokenize. They need only the tokenizer, so they wake no model."""

import asyncio
from typing import Annotated

import msgspec
from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import Field

from hotseat_engine.front.apis.openai.conversation import Conversation
from hotseat_engine.front.apis.openai.parser import chat_of
from hotseat_engine.front.apis.openapi import takes
from hotseat_engine.front.inputs import prompts
from hotseat_engine.front.prepare import Prepared
from hotseat_engine.front.replica import Replica
from hotseat_engine.front.requests.validation import Many, ModelRequest, parse, served_name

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


def tokenize_routes(replica: Replica) -> APIRouter:
    router = APIRouter()

    async def ready(body: ModelRequest) -> Prepared:
        served_name(body.model, replica.options.names)
        return await replica.ready()

    @router.post("/tokenize", openapi_extra=takes(TokenizeText, TokenizeChat))
    async def tokenize(request: Request) -> Response:
        content = await request.body()
        is_chat = "messages" in parse(ModelRequest, content).extra
        body = parse(TokenizeChat, content) if is_chat else parse(TokenizeText, content)
        return await asyncio.to_thread(_tokenized, await ready(body), body)

    @router.post("/detokenize", openapi_extra=takes(DetokenizeRequest))
    async def detokenize(request: Request) -> Response:
        body = parse(DetokenizeRequest, await request.body())
        prepared = await ready(body)
        prompts.check_token_ids(prepared, "tokens", body.tokens)
        return JSONResponse({"prompt": await asyncio.to_thread(prepared.tokenizer.decode, body.tokens)})

    return router


def _tokenized(prepared: Prepared, body: TokenizeText | TokenizeChat) -> Response:
    if isinstance(body, TokenizeText):
        text, param = body.prompt, "prompt"
    else:
        text, param = prompts.render_chat(prepared, chat_of(body)), "messages"
    special = body.add_special_tokens
    tokens = prompts.tokenize(prepared, text, param, special=special, always_up_to=_ALWAYS_TOKENIZED)
    answer = {
        "count": len(tokens),
        "max_model_len": prepared.setup.footprint.max_model_len,
        "tokens": tokens,
        "token_strs": list(map(prepared.tokenizer.name_of, tokens)) if body.return_token_strs else None,
    }
    return Response(msgspec.json.encode(answer), media_type="application/json")
