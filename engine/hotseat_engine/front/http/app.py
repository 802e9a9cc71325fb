"""The HTTP application: it registers the APIs, and has the routes that tell of the engine itself."""

from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from hotseat_engine.contract import READY_STATES
from hotseat_engine.front.apis.interface import GenerationApi
from hotseat_engine.front.apis.openai.encoder import ChatEncoder, CompletionEncoder
from hotseat_engine.front.apis.openai.models import model_routes
from hotseat_engine.front.apis.openai.parser import parse_chat, parse_completion
from hotseat_engine.front.apis.openai.protocol import ChatRequest, CompletionRequest
from hotseat_engine.front.apis.openapi import with_bodies
from hotseat_engine.front.apis.vllm.sleep import sleep_routes
from hotseat_engine.front.apis.vllm.tokenize import TOKENIZE_BODIES, tokenize_routes
from hotseat_engine.front.http.generation import generation_routes
from hotseat_engine.front.http.keys import keyed_router
from hotseat_engine.front.http.limits import Limited
from hotseat_engine.front.http.request_ids import RequestIds
from hotseat_engine.front.http.responses import error_response
from hotseat_engine.front.replica import Replica
from hotseat_shared.refusal import Refusal

GENERATION_APIS: list[GenerationApi[Any]] = [
    GenerationApi("chat", "/v1/chat/completions", ChatRequest, parse_chat, ChatEncoder),
    GenerationApi("completion", "/v1/completions", CompletionRequest, parse_completion, CompletionEncoder),
]


class _Application(FastAPI):
    def openapi(self) -> dict[str, Any]:
        return with_bodies(super().openapi(), [*(api.body for api in GENERATION_APIS), *TOKENIZE_BODIES])


def application(replica: Replica) -> FastAPI:
    app = _Application(title="Hotseat engine", docs_url=None, redoc_url=None)
    app.add_middleware(Limited, max_requests=replica.options.max_open_requests)
    app.add_middleware(RequestIds)
    keyed = keyed_router(replica.options.api_key)
    keyed.include_router(model_routes(replica))
    keyed.include_router(generation_routes(replica, GENERATION_APIS))
    keyed.include_router(tokenize_routes(replica))
    if replica.options.enable_sleep_mode and not replica.managed:
        keyed.include_router(sleep_routes(replica))
    app.include_router(keyed)

    @app.exception_handler(Refusal)
    async def refusal(request: Request, error: Refusal) -> Response:
        return error_response(error, request.scope)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.url.path}"
        return error_response(Refusal(error.status_code, message), request.scope)

    @app.exception_handler(ClientDisconnect)
    async def cut_off(request: Request, error: ClientDisconnect) -> Response:
        return error_response(Refusal(400, "the request was cut off"), request.scope)

    @app.get("/health")
    async def health() -> Response:
        """200 when the model has loaded and its worker is sound, awake or not."""
        state, problem = replica.state, replica.problem
        body = {"state": state, "problem": problem.message if problem else None}
        return JSONResponse(body, 200 if state in READY_STATES else 503)

    @app.get("/livez")
    async def front_is_up() -> Response:
        """200 while the front runs. Pod probes use it, so that held requests outlive a worker."""
        return Response()

    @app.get("/metrics")
    async def metrics() -> Response:
        text = replica.metrics.scrape(
            replica.state,
            replica.report().footprint,
            grant=replica.grant,
            held=replica.held,
            requests=len(replica.journal.entries),
            degraded=replica.problem is not None,
        )
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    return app
