"""Stored responses. Each has its whole conversation, so it outlives the responses that it followed."""

import time
import zlib
from collections.abc import Collection
from dataclasses import dataclass

import sqlalchemy as sa

from hotseat_operator.store.database import insert_new
from hotseat_operator.store.tables import response_items, responses

KEPT_SECONDS = 30 * 86400
_REMOVED_AT_ONCE = 500


@dataclass(frozen=True)
class StoredResponse:
    owner: str
    # JSON: the list of the items before its output, and the response itself.
    input: bytes
    response: bytes


def add(connection: sa.Connection, response_id: str, stored: StoredResponse, item_ids: list[str]) -> None:
    row = {"id": response_id, "owner": stored.owner, "expires_at": time.time() + KEPT_SECONDS}
    content = {"input": zlib.compress(stored.input, level=1), "response": stored.response}
    connection.execute(insert_new(connection, responses), row | content)
    if item_ids:
        items = [{"response_id": response_id, "id": item_id} for item_id in item_ids]
        connection.execute(insert_new(connection, response_items), items)


def find(connection: sa.Connection, owner: str, response_id: str) -> StoredResponse | None:
    query = sa.select(*responses.c["input", "response"]).where(_seen_by(owner), responses.c.id == response_id)
    row = connection.execute(query).first()
    return StoredResponse(owner, zlib.decompress(row.input), row.response) if row else None


def with_items(connection: sa.Connection, owner: str, item_ids: Collection[str]) -> list[bytes]:
    """The responses that have any of these items in their output."""
    holders = sa.select(response_items.c.response_id).where(response_items.c.id.in_(item_ids))
    query = sa.select(responses.c.response).where(_seen_by(owner), responses.c.id.in_(holders))
    return list(connection.scalars(query))


def delete(connection: sa.Connection, owner: str, response_id: str) -> bool:
    deletion = responses.delete().where(_seen_by(owner), responses.c.id == response_id)
    return connection.execute(deletion).rowcount > 0


def remove_expired(connection: sa.Connection, now: float) -> bool:
    expired = sa.select(responses.c.id).where(responses.c.expires_at <= now).limit(_REMOVED_AT_ONCE)
    return connection.execute(responses.delete().where(responses.c.id.in_(expired))).rowcount > 0


def _seen_by(owner: str) -> sa.ColumnElement[bool]:
    return sa.and_(responses.c.owner == owner, responses.c.expires_at > time.time())
