"""The HTTP application: it registers the APIs, and has the routes that tell of the engine itself."""

from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect

from hotseat_engine.contract import READY_STATES
from hotseat_engine.front.apis.anthropic.count_tokens import count_tokens_routes
from hotseat_engine.front.apis.anthropic.encoder import MessagesEncoder
from hotseat_engine.front.apis.anthropic.parser import parse_message
from hotseat_engine.front.apis.anthropic.protocol import CountTokensRequest, MessagesRequest
from hotseat_engine.front.apis.interface import GenerationApi
from hotseat_engine.front.apis.openai.encoder import ChatEncoder, CompletionEncoder
from hotseat_engine.front.apis.openai.models import model_routes
from hotseat_engine.front.apis.openai.parser import parse_chat, parse_completion
from hotseat_engine.front.apis.openai.protocol import ChatRequest, CompletionRequest
from hotseat_engine.front.apis.openapi import with_bodies
from hotseat_engine.front.apis.responses.encoder import ResponsesEncoder
from hotseat_engine.front.apis.responses.parser import parse_response
from hotseat_engine.front.apis.responses.protocol import ResponsesRequest
from hotseat_engine.front.apis.tokenizing import Tokenizing
from hotseat_engine.front.apis.vllm.sleep import sleep_routes
from hotseat_engine.front.apis.vllm.tokenize import TOKENIZE_BODIES, tokenize_routes
from hotseat_engine.front.http.admission import Admission
from hotseat_engine.front.http.conventions import Conventions
from hotseat_engine.front.http.generation import generation_routes
from hotseat_engine.front.http.pooling import POOLING_BODIES, pooling_routes
from hotseat_engine.front.http.records import Records
from hotseat_engine.front.http.responses import error_response
from hotseat_engine.front.media.loader import ImageLoader
from hotseat_engine.front.replica import Replica
from hotseat_engine.front.requests.validation import Body
from hotseat_shared.http import cors
from hotseat_shared.http.limits import Limits
from hotseat_shared.http.refusal import Refusal
from hotseat_shared.http.sockets import Sockets

GENERATION_APIS: list[GenerationApi[Any]] = [
    GenerationApi("chat", "/v1/chat/completions", ChatRequest, parse_chat, ChatEncoder),
    GenerationApi("completion", "/v1/completions", CompletionRequest, parse_completion, CompletionEncoder),
    GenerationApi("response", "/v1/responses", ResponsesRequest, parse_response, ResponsesEncoder),
    GenerationApi("message", "/v1/messages", MessagesRequest, parse_message, MessagesEncoder),
]


class _Application(FastAPI):
    def openapi(self) -> dict[str, Any]:
        bodies: list[type[Body]] = [*(api.body for api in GENERATION_APIS), *POOLING_BODIES, *TOKENIZE_BODIES]
        return with_bodies(super().openapi(), [*bodies, CountTokensRequest])


def application(replica: Replica, sockets: Sockets) -> FastAPI:
    options = replica.options
    app = _Application(title="Hotseat engine", docs_url=None, redoc_url=None, redirect_slashes=False)
    # A request passes the middleware from the last to the first.
    app.add_middleware(Admission, replica, Limits(options.max_open_requests, sockets.max_requests))
    app.add_middleware(Records, replica)
    if options.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=options.allowed_origins,
            allow_methods=cors.METHODS,
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=cors.EXPOSED_HEADERS,
            max_age=cors.MAX_AGE_SECONDS,
        )
    app.add_middleware(Conventions, sockets)
    app.include_router(model_routes(replica))
    image_loader = ImageLoader(options)
    app.include_router(generation_routes(replica, image_loader, GENERATION_APIS))
    tokenizing = Tokenizing(replica, image_loader)
    app.include_router(tokenize_routes(tokenizing))
    app.include_router(count_tokens_routes(tokenizing))
    app.include_router(pooling_routes(replica))
    if options.enable_sleep_mode and not replica.managed:
        app.include_router(sleep_routes(replica))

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
        if (adapters := replica.adapters).slots.count or adapters.listed:
            entries = replica.journal.choices
            running = adapters.names_of(entry.request.adapter for entry in entries if entry.made)
            waiting = adapters.names_of(entry.request.adapter for entry in entries if not entry.made)
            replica.metrics.set_adapters(adapters.reports, adapters.slots.count, running, waiting)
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
