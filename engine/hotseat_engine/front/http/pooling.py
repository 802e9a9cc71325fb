"""The life of a request to a model that embeds or reranks."""

import asyncio
from collections.abc import AsyncGenerator
from typing import TypeVar

import numpy as np
from fastapi import APIRouter, Request, Response
from msgspec.structs import replace

from hotseat_engine.contract import LINES_HEADER, MARKS_HEADER, WEIGHTS_HEADER
from hotseat_engine.front.apis.openai.embeddings import (
    EmbeddingEncoder,
    EmbeddingRequest,
    PoolingBody,
    parse_embedding,
)
from hotseat_engine.front.apis.openapi import takes
from hotseat_engine.front.apis.vllm.scores import PairsBody, RerankRequest, ScoreRequest
from hotseat_engine.front.http.line_response import LineResponse
from hotseat_engine.front.inputs.texts import tokenize_texts
from hotseat_engine.front.outputs.row_stream import RowStream
from hotseat_engine.front.prepare import Prepared
from hotseat_engine.front.replica import Replica
from hotseat_engine.front.requests.intake import Intake, in_thread_unless_small, parsed, while_connected
from hotseat_engine.ipc.messages import Standing, Texts
from hotseat_shared.http.refusal import Refusal
from hotseat_shared.http.routes import check_task

POOLING_BODIES = (EmbeddingRequest, RerankRequest, ScoreRequest)
_PAIR_ROUTES: dict[str, type[PairsBody]] = {
    "/v1/rerank": RerankRequest,
    "/v2/rerank": RerankRequest,
    "/rerank": RerankRequest,
    "/v1/score": ScoreRequest,
    "/score": ScoreRequest,
}
# A response waits for this many numbers before it begins, so that all but the largest get an error's status.
HELD_NUMBERS = 2**23

P = TypeVar("P", bound=PoolingBody)


def pooling_routes(replica: Replica) -> APIRouter:
    router, intake = APIRouter(), Intake(replica.ready)

    @router.post("/v1/embeddings", openapi_extra=takes(EmbeddingRequest))
    async def embeddings(http: Request) -> Response:
        return await embed(replica, intake, http)

    def add(path: str, shape: type[PairsBody]) -> None:
        @router.post(path, name=path.rpartition("/")[2], openapi_extra=takes(shape))
        async def route(http: Request) -> Response:
            return await score(replica, intake, shape, http)

    for path, shape in _PAIR_ROUTES.items():
        add(path, shape)
    return router


async def embed(replica: Replica, intake: Intake, http: Request) -> Response:
    content = await http.body()
    async with while_connected(http.receive), intake.slot(len(content)):
        body, model, prepared = await _addressed(replica, EmbeddingRequest, http, content)
        request = parse_embedding(body)
        encoder = EmbeddingEncoder(body, len(request.inputs), prepared)
        # If the gateway has lost another replica, its client has had the head and some embeddings.
        sent = _lines_sent(http, prepared, len(request.inputs))
        first = max(sent - 1, 0)
        texts = await tokenize_texts(prepared, request, first)
    lines = _embedding_lines(replica, texts, replica.standing(body), encoder, first, None if sent else model)
    return LineResponse(lines, prepared.identity, to_gateway=MARKS_HEADER in http.headers)


async def score(replica: Replica, intake: Intake, shape: type[PairsBody], http: Request) -> Response:
    content = await http.body()
    size = len(content)
    async with while_connected(http.receive):
        async with intake.slot(size):
            body, model, prepared = await _addressed(replica, shape, http, content)
            texts = await tokenize_texts(prepared, await in_thread_unless_small(size, body.parse))
        with _opened(replica, texts, replica.standing(body)) as stream:
            logits = np.concatenate([rows[:, 0] async for rows in stream])
        pooler, tokens = prepared.setup.spec.pooler, stream.prompt_tokens
        assert pooler is not None
        answer = await in_thread_unless_small(size, body.response, model, tokens, logits, pooler.activation)
    return Response(answer, media_type="application/json")


async def _addressed(
    replica: Replica, shape: type[P], http: Request, content: bytes
) -> tuple[P, str, Prepared]:
    """The body, and the name and the files of its model, which must be one that serves this route."""
    body = await parsed(shape, content)
    model = await replica.served_name(body.model)
    prepared = await replica.ready()
    check_task(http.scope["path"], model, prepared.setup.spec.task)
    return body, model, prepared


def _lines_sent(http: Request, prepared: Prepared, inputs: int) -> int:
    if (sent := http.headers.get(LINES_HEADER)) is None:
        return 0
    if http.headers.get(WEIGHTS_HEADER) != prepared.identity:
        raise Refusal(409, "the model changed while this response was under way", code="model_changed")
    if not (sent.isdecimal() and len(sent) < 10 and int(sent) <= inputs + 1):
        raise Refusal(400, f"the header {LINES_HEADER} is not a count of this response's lines")
    return int(sent)


def _opened(replica: Replica, texts: Texts, standing: Standing, width: int = 1) -> RowStream:
    """Enters the journal, which tells the worker and the arbiter. All the texts count as one request."""
    most = replica.options.max_open_requests
    return RowStream(replica.journal, replica.metrics, texts, standing, most, width)


async def _embedding_lines(
    replica: Replica,
    texts: Texts,
    standing: Standing,
    encoder: EmbeddingEncoder,
    first: int,
    model: str | None,
) -> AsyncGenerator[bytes]:
    """The head, if there is a `model` to name in it, and the lines of the inputs from `first` on."""
    if not (left := len(texts.lengths) // 4):
        return
    with _opened(replica, replace(texts, index=first), standing, encoder.width) as stream:
        if model:
            yield encoder.head(model, stream.prompt_tokens)
        # Rows are held as they came, since they are smaller than their JSON.
        held, holding = [], HELD_NUMBERS
        async for rows in stream:
            held.append(rows)
            left, holding = left - len(rows), holding - rows.size
            if left and holding > 0:
                continue
            for each in held:
                for lines in encoder.lines(each, first):
                    yield lines
                    await asyncio.sleep(0)
                first += len(each)
            held.clear()
