"""OpenAI's routes that list the served models. Each LoRA adapter is one, unless it has failed."""

import time
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from hotseat_engine.front.replica import Replica
from hotseat_shared.http.model_cards import card_for, listing_for


def model_routes(replica: Replica) -> APIRouter:
    router, names, started = APIRouter(), replica.options.names, int(time.time())

    def card(name: str) -> dict[str, Any]:
        longest = replica.prepared.setup.footprint.max_model_len if replica.prepared else None
        task = replica.prepared.setup.spec.task if replica.prepared else None
        kind = {"object": "model", "created": started, "owned_by": "hotseat"}
        listed = None if name in names else replica.adapters.listed[name]
        origin = {"root": listed.adapter.source, "parent": names[0]} if listed else {"root": names[0]}
        return {"id": name, **origin, **kind, "max_model_len": longest, "task": task}

    @router.get("/v1/models")
    async def models(request: Request) -> Response:
        adapters = [name for name, listed in replica.adapters.listed.items() if not listed.problem]
        return JSONResponse(listing_for(request.headers, [*map(card, names), *map(card, adapters)]))

    @router.get("/v1/models/{name:path}")
    async def model(request: Request, name: str) -> Response:
        exact = name in names or name in replica.adapters.listed
        served = await replica.served_name(name if exact else name.strip("/"))
        return JSONResponse(card_for(request.headers, card(served)))

    return router
