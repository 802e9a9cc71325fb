"""Anthropic's route that counts the tokens of a prompt."""

from fastapi import APIRouter, Request, Response

from hotseat_engine.front.apis.anthropic.parser import parse_message
from hotseat_engine.front.apis.anthropic.protocol import CountTokensRequest
from hotseat_engine.front.apis.openapi import takes
from hotseat_engine.front.apis.tokenizing import Tokenizing
from hotseat_engine.front.requests.request import Chat, RawPrompts
from hotseat_engine.front.requests.validation import parse


def count_tokens_routes(tokenizing: Tokenizing) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/messages/count_tokens", openapi_extra=takes(CountTokensRequest))
    async def count_tokens(request: Request) -> Response:
        return await tokenizing.answer(
            request, _read, lambda prepared, body, tokens: {"input_tokens": len(tokens)}
        )

    return router


def _read(content: bytes) -> tuple[CountTokensRequest, Chat | RawPrompts]:
    body = parse(CountTokensRequest, content)
    return body, parse_message(body).prompt
