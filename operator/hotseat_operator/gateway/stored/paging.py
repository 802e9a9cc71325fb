"""The pages of a list, as OpenAI's clients ask for them and read them."""

from dataclasses import dataclass
from typing import Any, Self

import msgspec
from aiohttp import web

from hotseat_shared.http.refusal import Refusal


@dataclass(frozen=True)
class Paging:
    after: str | None
    limit: int
    newest_first: bool

    @classmethod
    def of(cls, request: web.Request, *, default: int, most: int) -> Self:
        query = request.query
        after = query.get("after", "")
        limit = query.get("limit", str(default))
        order = query.get("order", "desc")
        if not (limit.isdecimal() and len(limit) < 10 and 1 <= int(limit) <= most):
            raise Refusal(400, f"limit must be a whole number from 1 to {most}", param="limit")
        if order not in ("asc", "desc"):
            raise Refusal(400, "order must be asc or desc", param="order")
        if not after.isprintable():
            raise Refusal(400, "after must be an id from an earlier page", param="after")
        return cls(after or None, int(limit), order == "desc")

    def response(self, found: list[dict[str, Any]]) -> web.Response:
        """`found` goes beyond the limit if there is a further page."""
        data = found[: self.limit]
        first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
        page = {"data": data, "first_id": first, "last_id": last, "has_more": len(found) > self.limit}
        return web.json_response(body=msgspec.json.encode({"object": "list", **page}))
