"""The HTTP application: the OpenAI routes, and those that tell of the engine itself."""

from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from hotseat_engine.contract import READY_STATES
from hotseat_engine.front.apis.openapi import with_bodies
from hotseat_engine.front.apis.vllm.sleep import sleep_routes
from hotseat_engine.front.http.generation import openai_routes
from hotseat_engine.front.http.limits import Limited
from hotseat_engine.front.http.refused import refused
from hotseat_engine.front.http.request_ids import RequestIds
from hotseat_engine.front.replica import Replica
from hotseat_shared.refusal import Refusal


class _Application(FastAPI):
    def openapi(self) -> dict[str, Any]:
        return with_bodies(super().openapi())


def application(replica: Replica) -> FastAPI:
    app = _Application(title="Hotseat engine", docs_url=None, redoc_url=None)
    app.add_middleware(Limited, max_requests=replica.options.max_open_requests)
    app.add_middleware(RequestIds)
    app.include_router(openai_routes(replica))
    if replica.options.enable_sleep_mode and not replica.managed:
        app.include_router(sleep_routes(replica))

    @app.exception_handler(Refusal)
    async def refusal(request: Request, error: Refusal) -> Response:
        return refused(error, request.scope["path"])

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        return refused(
            Refusal(error.status_code, f"{error.detail}: {request.method} {request.url.path}"),
            request.url.path,
        )

    @app.exception_handler(ClientDisconnect)
    async def cut_off(request: Request, error: ClientDisconnect) -> Response:
        return refused(Refusal(400, "the request was cut off"), request.scope["path"])

    @app.get("/health")
    async def health() -> Response:
        """200 when the model has loaded and its worker is sound, awake or not."""
        state, problem = replica.state, replica.problem
        body = {"state": state, "problem": problem.message if problem else None}
        return JSONResponse(body, 200 if state in READY_STATES else 503)

    @app.get("/livez")
    async def front_is_up() -> Response:
        """For Pod probes: the front holds requests whatever its worker is doing."""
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
