"""Usage: a row for each request to a model, with its key's name and its tokens, and nothing that it said."""

from collections.abc import Sequence
from typing import NamedTuple

import sqlalchemy as sa

from hotseat_operator.store.database import insert_new
from hotseat_operator.store.tables import usage

KEPT_SECONDS = 90 * 86400
_REMOVED_AT_ONCE = 10_000


class Row(NamedTuple):
    # The gateway makes it, so that a write can be repeated.
    id: str
    # When the request arrived.
    time: float
    owner: str
    # `namespace/model`, or `namespace/model/adapter`.
    model: str
    route: str
    status: int
    batch: bool
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    seconds: float


# A request that a model has worked on counts as served, even if its client has left since.
_SERVED = sa.or_(usage.c.status == 200, usage.c.prompt_tokens + usage.c.output_tokens > 0)


def insert(connection: sa.Connection, rows: Sequence[Row]) -> None:
    connection.execute(insert_new(connection, usage), [row._asdict() for row in rows])


def totals(
    connection: sa.Connection, owner: str | None, since: float, until: float
) -> dict[tuple[str, str], list[int]]:
    """By owner and model: the requests served and failed, and the prompt, cached and output tokens."""
    counts = [sa.case((_SERVED, 1), else_=0), sa.case((_SERVED, 0), else_=1)]
    sums = map(sa.func.sum, [*counts, usage.c.prompt_tokens, usage.c.cached_tokens, usage.c.output_tokens])
    query = sa.select(usage.c.owner, usage.c.model, *sums).group_by(usage.c.owner, usage.c.model)
    rows = connection.execute(query.where(_of(owner), usage.c.time >= since, usage.c.time < until))
    return {(row[0], row[1]): list(map(int, row[2:])) for row in rows}


def interactive(
    connection: sa.Connection, owner: str | None, after: tuple[float, str], limit: int
) -> list[Row]:
    """The served requests that were no batch's, in order, after the one with this time and id."""
    place = usage.c.time, usage.c.id
    query = sa.select(*usage.c[Row._fields]).where(_of(owner), _SERVED, ~usage.c.batch)
    query = query.where(usage.c.time >= after[0], sa.tuple_(*place) > after)
    return [Row(*row) for row in connection.execute(query.order_by(*place).limit(limit))]


def remove_expired(connection: sa.Connection, now: float) -> bool:
    expired = sa.select(usage.c.id).where(usage.c.time < now - KEPT_SECONDS).limit(_REMOVED_AT_ONCE)
    return connection.execute(usage.delete().where(usage.c.id.in_(expired))).rowcount > 0


def _of(owner: str | None) -> sa.ColumnElement[bool]:
    return sa.true() if owner is None else usage.c.owner == owner
