"""OpenAI's `/v1/files`. An upload and a download each pass through in chunks."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

from aiohttp import BodyPartReader, web

from hotseat_operator.gateway.keys import CALLER
from hotseat_operator.gateway.record import RECORD
from hotseat_operator.gateway.stored.access import database_of
from hotseat_operator.gateway.stored.paging import Paging
from hotseat_operator.store import files
from hotseat_operator.store.database import StoreUnavailable
from hotseat_shared.http.limits import in_time
from hotseat_shared.http.refusal import Refusal

# OpenAI's limit for a batch's file is 200 MB, which this covers in either sense.
MAX_FILE_BYTES = 200 * 2**20
# These bound the rest of an upload's form.
_FORM_BYTES, _FIELD_BYTES, _FIELDS, _NAME_LENGTH = 2**16, 2**10, 16, 512
_READ_BYTES = 2**16
_LEAST_SECONDS = 3600
_TOO_LARGE = f"the file is larger than {MAX_FILE_BYTES // 2**20} MB; split it into several batches"
_HOW = "send multipart/form-data with a `file` and a `purpose`, as in: curl -F purpose=batch -F file=@FILE"


async def upload(request: web.Request) -> web.Response:
    database = database_of(request)
    if request.content_type != "multipart/form-data":
        raise Refusal(400, f"the body is not a form; {_HOW}")
    if (request.content_length or 0) > MAX_FILE_BYTES + _FORM_BYTES:
        raise Refusal(413, _TOO_LARGE, param="file")
    draft = files.Draft(database, request[CALLER].name)
    try:
        filename, fields = await _read_form(request, draft)
        file = await database.run(
            draft.publish, filename, _purpose(fields.get("purpose")), _kept_seconds(fields)
        )
    except Refusal:
        if not database.fault:
            with contextlib.suppress(StoreUnavailable):
                await database.run(draft.discard)
        raise
    return web.json_response(_described(file))


async def listing(request: web.Request) -> web.Response:
    database, paging = database_of(request), Paging.of(request, default=10000, most=10000)
    purpose = request.query.get("purpose", "")
    if not purpose.isprintable():
        raise Refusal(400, "purpose must be batch or batch_output", param="purpose")
    found = await database.run(
        files.page,
        request[CALLER].name,
        purpose=purpose,
        after=paging.after,
        limit=paging.limit + 1,
        newest_first=paging.newest_first,
    )
    return paging.response([_described(file) for file in found])


async def retrieve(request: web.Request) -> web.Response:
    return web.json_response(_described(await _named(request)))


async def download(request: web.Request) -> web.StreamResponse:
    file = await _named(request)
    # A browser saves it, and never shows it as a page.
    response = web.StreamResponse(
        headers={"Content-Disposition": "attachment", "X-Content-Type-Options": "nosniff"}
    )
    response.content_type, response.content_length = "application/octet-stream", file.bytes
    await response.prepare(request)
    try:
        async for chunk in files.content(database_of(request), file.id):
            await response.write(chunk)
    except Refusal as refusal:
        # The status has gone. The client sees a body that is shorter than its stated length.
        request[RECORD].refused = refusal.status, refusal.code
        response.force_close()
    return response


async def delete(request: web.Request) -> web.Response:
    file_id = request.match_info["id"]
    await database_of(request).run(files.delete, request[CALLER].name, file_id)
    return web.json_response({"id": file_id, "object": "file", "deleted": True})


FILE_ROUTES = [
    web.post("/v1/files", upload),
    web.get("/v1/files", listing),
    web.get("/v1/files/{id}", retrieve),
    web.get("/v1/files/{id}/content", download, allow_head=False),
    web.delete("/v1/files/{id}", delete),
]


async def _named(request: web.Request) -> files.File:
    return await database_of(request).run(files.find, request[CALLER].name, request.match_info["id"])


def _described(file: files.File) -> dict[str, Any]:
    named = {"id": file.id, "object": "file", "filename": file.filename, "purpose": file.purpose}
    times = {"created_at": int(file.created_at), "expires_at": int(file.expires_at)}
    return {**named, "bytes": file.bytes, **times, "status": "processed", "status_details": None}


async def _read_form(request: web.Request, draft: files.Draft) -> tuple[str, dict[str, str]]:
    """Writes the file to the draft. Returns its name, and the other fields, which may come after it."""
    filename, fields = None, dict[str, str]()
    try:
        form = await request.multipart()
        for _ in range(_FIELDS):
            if (part := await in_time(form.next())) is None:
                break
            if not isinstance(part, BodyPartReader) or (part.name == "file" and filename):
                raise Refusal(400, "the form has several files; upload one at a time", param="file")
            if part.name == "file":
                if "purpose" in fields:
                    _purpose(fields["purpose"])
                filename = (part.filename or "upload").encode(errors="replace").decode()[:_NAME_LENGTH]
                async for piece in _pieces(part, MAX_FILE_BYTES, _TOO_LARGE):
                    await draft.write(piece)
            else:
                pieces = _pieces(
                    part, _FIELD_BYTES, f"a field besides `file` is over {_FIELD_BYTES} bytes; {_HOW}"
                )
                fields[part.name or ""] = b"".join([piece async for piece in pieces]).decode(errors="replace")
        else:
            raise Refusal(400, f"the form has too many fields; {_HOW}")
    # aiohttp raises these for a form that is malformed or cut short.
    except (ValueError, AssertionError, RuntimeError):
        raise Refusal(400, f"the form is malformed or cut short; {_HOW}") from None
    if filename is None:
        raise Refusal(400, f"the form has no file; {_HOW}", param="file")
    if not draft.size:
        raise Refusal(400, "the file is empty", param="file")
    return filename, fields


async def _pieces(part: BodyPartReader, most: int, too_large: str) -> AsyncIterator[bytes]:
    size = 0
    while not part.at_eof():
        piece = await in_time(part.read_chunk(_READ_BYTES))
        if (size := size + len(piece)) > most:
            raise Refusal(413, too_large, param=part.name)
        yield piece


def _purpose(given: str | None) -> str:
    if given != "batch":
        raise Refusal(
            400, "purpose must be batch, since files serve here only as batches' input", param="purpose"
        )
    return given


def _kept_seconds(fields: dict[str, str]) -> int:
    anchor = fields.get("expires_after[anchor]", "created_at")
    seconds = fields.get("expires_after[seconds]", str(files.KEPT_SECONDS))
    if anchor != "created_at" or not (
        seconds.isdecimal() and _LEAST_SECONDS <= int(seconds) <= files.KEPT_SECONDS
    ):
        cause = f"needs the anchor created_at, and seconds from {_LEAST_SECONDS} to {files.KEPT_SECONDS}"
        raise Refusal(400, f"expires_after {cause}", param="expires_after")
    return int(seconds)
