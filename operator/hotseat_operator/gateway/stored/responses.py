"""The routes that read and delete a stored response."""

import json
from typing import Any

from aiohttp import web

from hotseat_operator.gateway.keys import CALLER
from hotseat_operator.gateway.stored.access import no_store
from hotseat_operator.gateway.stored.archive import Archive
from hotseat_operator.gateway.stored.history import GONE, RESPONSES_PATH
from hotseat_operator.gateway.stored.paging import Paging
from hotseat_operator.store.responses import StoredResponse
from hotseat_shared.http.refusal import Refusal


def response_routes(archive: Archive | None) -> list[web.RouteDef]:
    def needed() -> Archive:
        if archive is None:
            raise no_store("a stored response")
        return archive

    async def named(request: web.Request) -> StoredResponse:
        if stored := await needed().find(request[CALLER].name, request.match_info["id"]):
            return stored
        raise _missing(request)

    async def retrieve(request: web.Request) -> web.Response:
        if request.query.get("stream", "").lower() == "true":
            raise Refusal(400, "a stored response cannot be streamed again; leave stream out", param="stream")
        return web.json_response(body=(await named(request)).response)

    async def input_items(request: web.Request) -> web.Response:
        paging = Paging.of(request, default=20, most=100)
        stem = request.match_info["id"].removeprefix("resp_")
        given = json.loads((await named(request)).input)
        items = [_in_full(item, f"item_{stem}_{number}") for number, item in enumerate(given)]
        items = items[::-1] if paging.newest_first else items
        ids = [None, *(item["id"] for item in items)]
        if paging.after not in ids:
            raise Refusal(400, "after must be an id from an earlier page", param="after")
        # A client may have given two items one id. The last is taken, so that its pages come to an end.
        return paging.response(items[len(items) - ids[::-1].index(paging.after) :])

    async def delete(request: web.Request) -> web.Response:
        response_id = request.match_info["id"]
        if not await needed().delete(request[CALLER].name, response_id):
            raise _missing(request)
        return web.json_response({"id": response_id, "object": "response", "deleted": True})

    async def unknown(request: web.Request) -> web.Response:
        """Clients that try a route such as `/v1/responses/compact` look for a 404, and not a 405."""
        raise web.HTTPNotFound

    return [
        web.post(RESPONSES_PATH + "/{id}", unknown),
        web.get(RESPONSES_PATH + "/{id}", retrieve),
        web.get(RESPONSES_PATH + "/{id}/input_items", input_items),
        web.delete(RESPONSES_PATH + "/{id}", delete),
    ]


def _missing(request: web.Request) -> Refusal:
    return Refusal(404, f"response {request.match_info['id'][:100]} {GONE}", code="response_not_found")


def _in_full(item: dict[str, Any], spare_id: str) -> dict[str, Any]:
    """A request may leave out an item's id and a message's type, and may give its content as a string."""
    item = item | {"id": item.get("id") or spare_id, "type": item.get("type") or "message"}
    if item["type"] == "message" and isinstance(text := item.get("content"), str):
        answer = {"type": "output_text", "annotations": []}
        item["content"] = [
            (answer if item["role"] == "assistant" else {"type": "input_text"}) | {"text": text}
        ]
    return {"status": "completed"} | item
