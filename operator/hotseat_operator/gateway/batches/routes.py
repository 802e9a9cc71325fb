"""OpenAI's `/v1/batches`."""

import re
import secrets
import time
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal, cast

import msgspec
from aiohttp import web

from hotseat_operator.api.fields import seconds
from hotseat_operator.gateway.batches.objects import batch_object
from hotseat_operator.gateway.batches.runner import Runner
from hotseat_operator.gateway.keys import CALLER, EVERYWHERE
from hotseat_operator.gateway.stored.access import database_of
from hotseat_operator.gateway.stored.paging import Paging
from hotseat_operator.store import batches, files
from hotseat_operator.store.batches import Batch, Status
from hotseat_shared.http.bodies import BodyReader
from hotseat_shared.http.refusal import Refusal
from hotseat_shared.http.routes import clean_path

RUNNER = web.AppKey("runner", Runner)
ENDPOINTS = ("/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/responses")
_MAX_BODY_BYTES = 2**17
_DAY = 86400
_LONGEST_DAYS = 365
# A manifest's duration, which may begin with days.
_WINDOW = re.compile(r"(?:(\d{1,6}(?:\.\d{1,9})?)d)?((?:\d{1,6}(?:\.\d{1,9})?(?:ms|s|m|h))*)", re.ASCII)

_Metadata = Annotated[
    dict[Annotated[str, msgspec.Meta(max_length=64)], Annotated[str, msgspec.Meta(max_length=512)]],
    msgspec.Meta(max_length=16),
]


class _Expiry(msgspec.Struct):
    seconds: Annotated[int, msgspec.Meta(ge=3600, le=files.KEPT_SECONDS)]
    anchor: Literal["created_at"] = "created_at"


class _Creation(msgspec.Struct):
    input_file_id: str
    endpoint: str
    completion_window: str
    metadata: _Metadata | None = None
    output_expires_after: _Expiry | None = None


async def create(request: web.Request) -> web.Response:
    database, caller = database_of(request), request[CALLER]
    given, now = await _creation_in(request), time.time()
    if (endpoint := clean_path(given.endpoint)) not in ENDPOINTS:
        raise Refusal(400, f"endpoint must be one of {', '.join(ENDPOINTS)}", param="endpoint")
    batch = Batch(
        id=f"batch_{secrets.token_hex(12)}",
        owner=caller.name,
        namespaces=None if caller.reach is EVERYWHERE else sorted(cast(Iterable[str], caller.reach)),
        endpoint=endpoint,
        input_file_id=given.input_file_id,
        completion_window=given.completion_window,
        metadata=given.metadata,
        output_seconds=given.output_expires_after.seconds if given.output_expires_after else None,
        created_at=now,
        expires_at=now + _window_seconds(given.completion_window),
    )
    await database.run(batches.create, batch)
    request.app[RUNNER].wake()
    return web.json_response(batch_object(batch, batches.Totals()))


async def listing(request: web.Request) -> web.Response:
    database, paging = database_of(request), Paging.of(request, default=20, most=100)
    found = await database.run(batches.page, request[CALLER].name, paging.after, paging.limit + 1)
    return paging.response(await _described(request, found))


async def retrieve(request: web.Request) -> web.Response:
    batch = await database_of(request).run(batches.find, request[CALLER].name, request.match_info["id"])
    return web.json_response((await _described(request, [batch]))[0])


async def cancel(request: web.Request) -> web.Response:
    batch = await database_of(request).run(batches.cancel, request[CALLER].name, request.match_info["id"])
    request.app[RUNNER].wake()
    return web.json_response((await _described(request, [batch]))[0])


BATCH_ROUTES = [
    web.post("/v1/batches", create),
    web.get("/v1/batches", listing),
    web.get("/v1/batches/{id}", retrieve),
    web.post("/v1/batches/{id}/cancel", cancel),
]


async def _creation_in(request: web.Request) -> _Creation:
    size = 0

    def count(part: bytes) -> None:
        nonlocal size
        if (size := size + len(part)) > _MAX_BODY_BYTES:
            raise Refusal(413, "the request is too large; upload the lines to /v1/files, and name that file")

    body = await BodyReader().read(
        request.content.iter_any(), request.headers.get("Content-Encoding", ""), count
    )
    try:
        return msgspec.json.decode(body, type=_Creation)
    except (ValueError, RecursionError) as error:
        named = re.search(r"(?:field `|`\$\.)(\w+)", str(error))
        raise Refusal(400, f"the body is not a batch: {error}", param=named[1] if named else None) from None


def _window_seconds(text: str) -> float:
    parts = _WINDOW.fullmatch(text.lower().replace(" ", "")) if len(text) <= 64 and text.isascii() else None
    if parts and 0 < (window := float(parts[1] or 0) * _DAY + seconds(parts[2])) <= _LONGEST_DAYS * _DAY:
        return window
    message = f"completion_window must be a duration like 90s, 1h30m, 24h or 7d, of {_LONGEST_DAYS}d at most"
    raise Refusal(400, message, param="completion_window")


async def _described(request: web.Request, found: Sequence[Batch]) -> list[dict[str, Any]]:
    totals = await database_of(request).run(batches.totals, [batch.id for batch in found])
    if all(batch.status != Status.IN_PROGRESS for batch in found):
        return [batch_object(batch, totals[batch.id]) for batch in found]
    outlook = await request.app[RUNNER].outlook()
    return [
        batch_object(batch, totals[batch.id], outlook.warnings(batch), outlook.ends.get(batch.id))
        for batch in found
    ]
