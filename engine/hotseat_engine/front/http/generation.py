"""The life of a request that generates text, which is the same for every API."""

import threading
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from fastapi import APIRouter, Request, Response
from starlette.types import Receive, Scope, Send

from hotseat_engine.checkpoint.tensors import MERGE_ADVICE
from hotseat_engine.contract import MARKS_HEADER
from hotseat_engine.front.apis.interface import GenerationApi, ResponseInfo
from hotseat_engine.front.apis.openapi import takes
from hotseat_engine.front.http.failover import MarkedEncoder
from hotseat_engine.front.http.responses import StreamedResponse, WholeResponse
from hotseat_engine.front.inputs.grammars import GrammarChecker, grammar_of
from hotseat_engine.front.inputs.prompts import TokenizedPrompts, tokenize_prompts, tokenize_raw
from hotseat_engine.front.inputs.sequences import Sequences, check_settings, max_tokens_after, sequences_for
from hotseat_engine.front.media.loader import ImageLoader
from hotseat_engine.front.media.processors import Picture
from hotseat_engine.front.outputs.choice_decoder import ChoiceDecoder
from hotseat_engine.front.outputs.event_stream import Choice, EventStream
from hotseat_engine.front.outputs.events import Usage
from hotseat_engine.front.prepare import Prepared
from hotseat_engine.front.replica import Replica
from hotseat_engine.front.requests.intake import (
    Intake,
    in_thread,
    in_thread_unless_small,
    parsed,
    while_connected,
)
from hotseat_engine.front.requests.request import Chat, GenerationRequest, RawPrompts
from hotseat_engine.front.requests.validation import B, invalid
from hotseat_engine.front.tokenizer import Tokenizer
from hotseat_shared.http.routes import check_task, error_format


async def generate(
    replica: Replica,
    intake: Intake,
    checker: GrammarChecker,
    loader: ImageLoader,
    api: GenerationApi[B],
    http: Request,
    held: ExitStack,
) -> Response:
    """`held` is closed when the request has ended."""
    content = await http.body()
    size = len(content)
    async with while_connected(http.receive) as left:
        # 1. Parse the API's body into a neutral request. Once the model's files have been read, tokenize it.
        async with intake.slot(size):
            body = await parsed(api.body, content)
            request = await in_thread_unless_small(size, api.parser, body)
            model = await replica.served_name(request.model)
            prepared = await replica.ready()
            check_task(api.path, model, prepared.setup.spec.task)
            images = request.prompt.images if isinstance(request.prompt, Chat) else []
            if not images:
                prompts = await _tokenized(prepared, request, size, left)
        # An adapter may have to load first.
        adapter = await replica.adapter(model)
        if images:
            if adapter and adapter.tower_tensor:
                cause = f"it changes the vision tower ({adapter.tower_tensor}), which is not supported"
                raise invalid(images[0].param, f"adapter {model} takes no images: {cause}. {MERGE_ADVICE}")
            # They are fetched and decoded outside the slot, so that other bodies do not wait for that.
            longest = prepared.setup.footprint.max_model_len
            pictures = await loader.load(
                prepared.image_processor, images, held, choices=request.n, max_tokens=longest
            )
            size -= sum(len(image.url) for image in images)
            async with intake.slot(size):
                prompts = await _tokenized(prepared, request, size, left, pictures)

        # 2. Make the grammar, and a sequence for each choice.
        tokenizer = prepared.tokenizer
        forms = request.structured_output, request.tool_use, prompts.reply_format
        grammar = await in_thread_unless_small(size, grammar_of, *forms, tokenizer.marker_id)
        checked = await checker.check(grammar, prepared.setup.vocabulary_fd) if grammar else None
        standing = replica.standing(body)
        sequences = await in_thread_unless_small(
            size, sequences_for, prepared, request, prompts.tokens, checked, standing, adapter, prompts.tiles
        )

        # 3. Set up the way back: tokens become events, and the API's encoder writes those.
        # A decoder that echoes detokenizes its whole prompt at once, for each choice.
        run = in_thread if request.output.echo_prompt else in_thread_unless_small
        choices = await run(size, _choices, request, tokenizer, prompts, sequences)
        usage = Usage(prompt_tokens=sum(map(len, prompts.tokens)))
        events = EventStream(
            replica.journal, replica.metrics, choices, usage, grammar.param if grammar else None
        )
        origin = sequences.origin
        info = ResponseInfo(origin.id, origin.created, model, len(choices), tokenizer, prepared.defaults)
        encoder = api.encoder(body, info)
        marked = MarkedEncoder(encoder, error_format(api.path), origin, enabled=MARKS_HEADER in http.headers)

        # 4. If the gateway has lost another replica with this stream, catch up with what its client has had.
        if request.resume:
            await in_thread(size, lambda: marked.replay(events.replay(), usage))

    # 5. Enter the journal, which tells the worker and the arbiter. The response sends events as they come.
    events.open(replica.options.max_open_requests)
    return StreamedResponse(events, marked) if request.stream else WholeResponse(events, encoder)


class _Holding(Response):
    """Sends a response, and then lets go of what its request has held."""

    def __init__(self, response: Response, held: ExitStack) -> None:
        super().__init__()
        self._response = response
        self._held = held

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._held:
            await self._response(scope, receive, send)


def generation_routes(replica: Replica, loader: ImageLoader, apis: list[GenerationApi[Any]]) -> APIRouter:
    router, intake, checker = APIRouter(), Intake(replica.ready), GrammarChecker()

    def add(api: GenerationApi[Any]) -> None:
        @router.post(api.path, name=api.name, openapi_extra=takes(api.body))
        async def route(http: Request) -> Response:
            with ExitStack() as held:
                response = await generate(replica, intake, checker, loader, api, http, held)
                return _Holding(response, held.pop_all())

    for api in apis:
        add(api)
    return router


async def _tokenized(
    prepared: Prepared,
    request: GenerationRequest,
    size: int,
    left: threading.Event,
    pictures: Sequence[Picture] = (),
) -> TokenizedPrompts:
    """Makes the tokens, and refuses a request that does not fit as soon as that is known."""
    source = request.prompt
    check_settings(prepared, request, len(source.prompts) if isinstance(source, RawPrompts) else 1)
    if isinstance(source, RawPrompts) and source.prompts[1:]:
        # Each text of a list is a step of its own. The longest goes first, as the likeliest to be refused.
        listed = list(source.prompts)
        for index, prompt in sorted(enumerate(listed), key=lambda entry: -len(entry[1])):
            if isinstance(prompt, str):
                listed[index] = await in_thread(len(prompt), tokenize_raw, prepared, source, prompt)
            max_tokens_after(prepared, request, len(listed[index]))
        request = replace(request, prompt=replace(source, prompts=listed))
    prompts = await in_thread(size, tokenize_prompts, prepared, request, left, pictures)
    max_tokens_after(prepared, request, max(map(len, prompts.tokens)))
    return prompts


def _choices(
    request: GenerationRequest, tokenizer: Tokenizer, prompts: TokenizedPrompts, sequences: Sequences
) -> list[Choice]:
    choices = []
    for index, (sequence, progress) in enumerate(sequences.choices):
        continued = sequence.tokens if prompts.continued else []
        decoder = ChoiceDecoder(index, request, tokenizer, continued, prompts.reply_format)
        choices.append(Choice(sequence, progress, decoder))
    return choices
