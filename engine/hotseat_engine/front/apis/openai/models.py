"""OpenAI's routes that list the served models."""

import time
from typing import Any

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse

from hotseat_engine.front.replica import Replica
from hotseat_engine.front.requests.validation import served_name


def model_routes(replica: Replica) -> APIRouter:
    router, names, started = APIRouter(), replica.options.names, int(time.time())

    def card(name: str) -> dict[str, Any]:
        longest = replica.prepared.setup.footprint.max_model_len if replica.prepared else None
        kind = {"object": "model", "created": started, "owned_by": "hotseat"}
        return {"id": name, "root": names[0], **kind, "max_model_len": longest}

    @router.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": list(map(card, names))})

    @router.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return JSONResponse(card(served_name(name if name in names else name.strip("/"), names)))

    return router
