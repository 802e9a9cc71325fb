"""The OpenAI routes, and vLLM's for tokens."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from hotseat_engine.contract import MARKS_HEADER
from hotseat_engine.front.apis.openai.encoder import Writer
from hotseat_engine.front.apis.openai.protocol import (
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    GenerationRequest,
    ModelRequest,
    TokenizeChat,
    TokenizeText,
)
from hotseat_engine.front.apis.openapi import takes
from hotseat_engine.front.http.keys import keyed_router
from hotseat_engine.front.http.responses import StreamedAnswer, WholeAnswer
from hotseat_engine.front.inputs.constraints import ToolUse, answer_form, grammar_of, tool_use
from hotseat_engine.front.inputs.grammars import Grammars
from hotseat_engine.front.inputs.prompts import expected_after, rendered, tokens_of
from hotseat_engine.front.inputs.sequences import Job, check_ids, job_for
from hotseat_engine.front.outputs.choice_decoder import Choice
from hotseat_engine.front.outputs.event_stream import Generation
from hotseat_engine.front.outputs.parsers.json_parser import Expected
from hotseat_engine.front.prepare import Prepared
from hotseat_engine.front.replica import Replica
from hotseat_engine.front.requests.validation import parse
from hotseat_shared.refusal import Refusal

_Prompted = tuple[list[list[int]], Expected]


def openai_routes(replica: Replica) -> APIRouter:
    names, started, grammars = replica.options.names, int(time.time()), Grammars()
    router = keyed_router(replica.options.api_key)

    def known(name: str | None) -> str:
        if name and name not in names:
            message = f"model {name[:253]} does not exist; this server has: {', '.join(names)}"
            raise Refusal(404, message, param="model", code="model_not_found")
        return name or names[0]

    def card(name: str) -> dict[str, Any]:
        longest = replica.prepared.setup.footprint.max_model_len if replica.prepared else None
        kind = {"object": "model", "created": started, "owned_by": "hotseat"}
        return {"id": name, "root": names[0], **kind, "max_model_len": longest}

    async def ready(body: ModelRequest) -> Prepared:
        known(body.model)
        return await replica.ready()

    async def answer(
        request: Request,
        body: GenerationRequest,
        tools: ToolUse | None,
        prompt: Callable[[Prepared], _Prompted],
    ) -> Response:
        form, prepared = answer_form(body), await ready(body)
        prompts, expected = await asyncio.to_thread(prompt, prepared)
        form = grammar_of(form, tools, expected, prepared.tokenizer.single)
        grammar = await grammars.checked(form, prepared.setup.vocabulary_fd) if form else None
        job = job_for(prepared, body, prompts, grammar)
        making = partial(_choices, prepared, body, job, expected)
        choices = await asyncio.to_thread(making) if body.resume or body.echo else making()
        generation = Generation(replica, job, choices, form.param if form else None)
        writer = Writer(prepared.tokenizer, body, job.origin.id)
        if not body.stream:
            return WholeAnswer(generation, writer, body, known(body.model))
        return StreamedAnswer(
            generation, writer, body, known(body.model), marked=MARKS_HEADER in request.headers
        )

    @router.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": list(map(card, names))})

    @router.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return JSONResponse(card(known(name)))

    @router.post("/v1/chat/completions", openapi_extra=takes(ChatRequest))
    async def chat(request: Request) -> Response:
        body = parse(ChatRequest, await request.body())
        tools = tool_use(body)

        def prompt(prepared: Prepared) -> _Prompted:
            # A model that is shown tools calls them, whether or not that is wanted.
            text = rendered(prepared, body, with_tools=tools is not None)
            tokens = tokens_of(prepared, text, "messages", special=body.add_special_tokens)
            return [tokens], expected_after(prepared, text, tools)

        return await answer(request, body, tools, prompt)

    @router.post("/v1/completions", openapi_extra=takes(CompletionRequest))
    async def completion(request: Request) -> Response:
        body = parse(CompletionRequest, await request.body())

        def prompt(prepared: Prepared) -> _Prompted:
            special = body.add_special_tokens
            return [
                tokens_of(prepared, each, "prompt", special=special) if isinstance(each, str) else each
                for each in body.prompts
            ], Expected()

        return await answer(request, body, None, prompt)

    @router.post("/tokenize", openapi_extra=takes(TokenizeText, TokenizeChat))
    async def tokenize(request: Request) -> Response:
        content = await request.body()
        chat = "messages" in parse(ModelRequest, content).extra
        body = parse(TokenizeChat, content) if chat else parse(TokenizeText, content)
        return await asyncio.to_thread(_tokenized, await ready(body), body)

    @router.post("/detokenize", openapi_extra=takes(DetokenizeRequest))
    async def detokenize(request: Request) -> Response:
        body = parse(DetokenizeRequest, await request.body())
        prepared = await ready(body)
        check_ids(prepared, "tokens", body.tokens)
        return JSONResponse({"prompt": await asyncio.to_thread(prepared.tokenizer.decode, body.tokens)})

    return router


def _choices(prepared: Prepared, body: GenerationRequest, job: Job, expected: Expected) -> list[Choice]:
    choices = [Choice(at, prepared.tokenizer, body, order, expected) for at, order in enumerate(job.orders)]
    for choice, progress in zip(choices, job.progress, strict=True):
        # Its client has had what these bring.
        for token in progress.tokens:
            choice.push(token)
    return choices


def _tokenized(prepared: Prepared, body: TokenizeText | TokenizeChat) -> Response:
    text, param = (
        (body.prompt, "prompt") if isinstance(body, TokenizeText) else (rendered(prepared, body), "messages")
    )
    tokens = tokens_of(prepared, text, param, special=body.add_special_tokens, to_run=False)
    answer = {
        "count": len(tokens),
        "max_model_len": prepared.setup.footprint.max_model_len,
        "tokens": tokens,
        "token_strs": list(map(prepared.tokenizer.name_of, tokens)) if body.return_token_strs else None,
    }
    return Response(msgspec.json.encode(answer), media_type="application/json")
