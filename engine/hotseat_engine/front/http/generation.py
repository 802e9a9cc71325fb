"""The life of a request that generates text, which is the same for every API."""

import asyncio
from typing import Any

from fastapi import APIRouter, Request, Response

from hotseat_engine.contract import MARKS_HEADER
from hotseat_engine.front.apis.interface import GenerationApi, ResponseInfo
from hotseat_engine.front.apis.openapi import takes
from hotseat_engine.front.http.failover import MarkedEncoder
from hotseat_engine.front.http.responses import StreamedResponse, WholeResponse
from hotseat_engine.front.inputs.grammars import GrammarChecker, grammar_of
from hotseat_engine.front.inputs.prompts import TokenizedPrompts, tokenize_prompts
from hotseat_engine.front.inputs.sequences import Sequences, sequences_for
from hotseat_engine.front.outputs.choice_decoder import ChoiceDecoder
from hotseat_engine.front.outputs.event_stream import Choice, EventStream
from hotseat_engine.front.outputs.events import Usage
from hotseat_engine.front.replica import Replica
from hotseat_engine.front.requests.request import GenerationRequest
from hotseat_engine.front.requests.validation import B, parse, served_name
from hotseat_engine.front.tokenizer import Tokenizer
from hotseat_shared.routes import error_format


async def generate(
    replica: Replica, checker: GrammarChecker, api: GenerationApi[B], http: Request
) -> Response:
    # 1. Parse the API's body into a neutral request, and wait until the model's files have been read.
    body = parse(api.body, await http.body())
    request = api.parser(body)
    model = served_name(request.model, replica.options.names)
    prepared = await replica.ready()
    tokenizer = prepared.tokenizer

    # 2. Make the tokens and the grammar, and from them a sequence for each choice.
    prompts = await asyncio.to_thread(tokenize_prompts, prepared, request)
    grammar = grammar_of(
        request.structured_output, request.tool_use, prompts.reply_format, tokenizer.marker_id
    )
    checked = await checker.check(grammar, prepared.setup.vocabulary_fd) if grammar else None
    sequences = sequences_for(prepared, request, prompts.tokens, checked)

    # 3. Set up the way back: tokens become events, and the API's encoder writes those.
    choices = await _choices(request, tokenizer, prompts, sequences)
    usage = Usage(prompt_tokens=sum(map(len, prompts.tokens)))
    events = EventStream(replica.journal, replica.metrics, choices, usage, grammar.param if grammar else None)
    origin = sequences.origin
    encoder = api.encoder(body, ResponseInfo(origin.id, origin.created, model, len(choices), tokenizer))
    marked = MarkedEncoder(encoder, error_format(api.path), origin, enabled=MARKS_HEADER in http.headers)

    # 4. If the gateway has lost another replica with this stream, catch up with what its client has had.
    if request.resume:
        await asyncio.to_thread(lambda: marked.replay(events.replay(), usage))

    # 5. Enter the journal, which tells the worker and the arbiter. The response sends events as they come.
    events.open(replica.options.max_open_requests)
    return StreamedResponse(events, marked) if request.stream else WholeResponse(events, encoder)


def generation_routes(replica: Replica, apis: list[GenerationApi[Any]]) -> APIRouter:
    router, checker = APIRouter(), GrammarChecker()

    def add(api: GenerationApi[Any]) -> None:
        @router.post(api.path, name=api.name, openapi_extra=takes(api.body))
        async def route(http: Request) -> Response:
            return await generate(replica, checker, api, http)

    for api in apis:
        add(api)
    return router


async def _choices(
    request: GenerationRequest, tokenizer: Tokenizer, prompts: TokenizedPrompts, sequences: Sequences
) -> list[Choice]:
    def make() -> list[Choice]:
        choices = []
        for index, (sequence, progress) in enumerate(sequences.choices):
            continued = sequence.tokens if prompts.continued else []
            decoder = ChoiceDecoder(index, request, tokenizer, continued, prompts.reply_format)
            choices.append(Choice(sequence, progress, decoder))
        return choices

    # A decoder that echoes detokenizes its whole prompt at once, which would hold up other streams.
    return await asyncio.to_thread(make) if request.output.echo_prompt else make()
