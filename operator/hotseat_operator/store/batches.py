"""Batches, and their way from one status to the next. `batch_lines.py` has their lines.

A gateway *claims* a batch to validate it or to write its results, and proves its claim in each transaction of
that work. If the gateway dies, the claim expires, and another begins that stage again.
"""

import secrets
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from enum import StrEnum
from typing import Any

import sqlalchemy as sa

from hotseat_operator.store import files
from hotseat_operator.store.tables import batch_models, batches
from hotseat_shared.http.refusal import Refusal

# A claim on a batch or a line lasts this long after it was last renewed.
CLAIM_SECONDS = 15.0
# A batch is removed this long after it has ended, when its files of results go too.
KEPT_SECONDS = files.KEPT_SECONDS


class Status(StrEnum):
    VALIDATING = "validating"
    IN_PROGRESS = "in_progress"
    FINALIZING = "finalizing"
    CANCELLING = "cancelling"
    COMPLETED = "completed"
    FAILED = "failed"
    EXPIRED = "expired"
    CANCELLED = "cancelled"


ENDED = (Status.COMPLETED, Status.FAILED, Status.EXPIRED, Status.CANCELLED)
_STAGES = (Status.VALIDATING, Status.FINALIZING, Status.CANCELLING)


class ClaimLost(Exception):
    """The batch was cancelled, or another gateway has taken it over."""


@dataclass(frozen=True)
class Batch:
    id: str
    owner: str
    # The namespaces that the key which made it may use. None means all.
    namespaces: list[str] | None
    endpoint: str
    input_file_id: str
    completion_window: str
    metadata: dict[str, str] | None
    # How long its files of results are kept, if not for the usual time.
    output_seconds: int | None
    created_at: float
    expires_at: float
    status: str = Status.VALIDATING
    errors: list[dict[str, Any]] | None = None
    output_file_id: str | None = None
    error_file_id: str | None = None
    in_progress_at: float | None = None
    finalizing_at: float | None = None
    completed_at: float | None = None
    failed_at: float | None = None
    expired_at: float | None = None
    cancelling_at: float | None = None
    cancelled_at: float | None = None
    claim: str | None = None
    claimed_until: float = 0.0


@dataclass(frozen=True)
class Totals:
    """The sums over a batch's lines."""

    lines: int = 0
    completed: int = 0
    failed: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0


def create(connection: sa.Connection, batch: Batch) -> None:
    file = files.find(connection, batch.owner, batch.input_file_id, param="input_file_id")
    if file.purpose != "batch":
        message = f"file {file.id} has the purpose {file.purpose}; upload it with the purpose batch"
        raise Refusal(400, message, param="input_file_id")
    connection.execute(batches.insert().values(asdict(batch)))


def find(connection: sa.Connection, owner: str, batch_id: str) -> Batch:
    """Refuses another owner's batch as it does one that does not exist."""
    query = batches.select().where(_seen_by(owner), batches.c.id == batch_id)
    if batch_id.isprintable() and (row := connection.execute(query).mappings().first()):
        return Batch(**row)
    raise Refusal(404, f"batch {batch_id[:100]} does not exist", code="batch_not_found")


def page(connection: sa.Connection, owner: str, after: str | None, limit: int) -> list[Batch]:
    """The newest come first."""
    place = batches.c.created_at, batches.c.id
    query = batches.select().where(_seen_by(owner)).order_by(*map(sa.desc, place)).limit(limit)
    if after:
        try:
            last = find(connection, owner, after)
        except Refusal as refusal:
            raise Refusal(400, f"after: {refusal.message}", param="after") from None
        query = query.where(sa.tuple_(*place) < (last.created_at, last.id))
    return [Batch(**row) for row in connection.execute(query).mappings()]


def totals(connection: sa.Connection, batch_ids: Sequence[str]) -> dict[str, Totals]:
    sums = [sa.func.sum(batch_models.c[field.name]) for field in fields(Totals)]
    key = batch_models.c.batch_id
    rows = connection.execute(sa.select(key, *sums).where(key.in_(batch_ids)).group_by(key))
    return dict.fromkeys(batch_ids, Totals()) | {row[0]: Totals(*map(int, row[1:])) for row in rows}


def cancel(connection: sa.Connection, owner: str, batch_id: str) -> Batch:
    """Cancelling twice is no error, so that a client may repeat its request."""
    find(connection, owner, batch_id)
    unfinished = batches.c.status.in_([Status.VALIDATING, Status.IN_PROGRESS])
    connection.execute(
        batches.update().where(batches.c.id == batch_id, unfinished).values(_entering(Status.CANCELLING))
    )
    if (batch := find(connection, owner, batch_id)).cancelling_at is None:
        message = f"batch {batch_id} cannot be cancelled, since its status is {batch.status}"
        raise Refusal(409, message, code="batch_ended", lasting=True)
    return batch


def unended(connection: sa.Connection) -> list[Batch]:
    query = batches.select().where(batches.c.status.in_([Status.IN_PROGRESS, *_STAGES]))
    return [Batch(**row) for row in connection.execute(query.order_by(batches.c.expires_at)).mappings()]


def claim(connection: sa.Connection, batch: Batch) -> Batch | None:
    """Claims the batch's next stage, unless somebody else has. A batch in progress begins to finalize."""
    now = time.time()
    values = _entering(Status.FINALIZING) if batch.status == Status.IN_PROGRESS else {}
    values |= {"claim": secrets.token_hex(8), "claimed_until": now + CLAIM_SECONDS}
    free = batches.c.id == batch.id, batches.c.status == batch.status, batches.c.claimed_until <= now
    row = connection.execute(batches.update().where(*free).values(values).returning(batches)).first()
    return Batch(**row._mapping) if row else None


def renew(connection: sa.Connection, batch: Batch) -> None:
    """Locks the batch for this transaction, and raises `ClaimLost` unless its claim still stands."""
    _update_claimed(connection, batch, {"claimed_until": time.time() + CLAIM_SECONDS})


def advance(connection: sa.Connection, /, batch: Batch, status: Status, **values: object) -> None:
    """Ends the claimed stage. It raises `ClaimLost` as `renew` does."""
    _update_claimed(connection, batch, _entering(status) | values)


def remove_expired(connection: sa.Connection, now: float) -> bool:
    old = sa.select(batches.c.id).where(batches.c.status.in_(ENDED), _kept_until() <= now).limit(100)
    return connection.execute(batches.delete().where(batches.c.id.in_(old))).rowcount > 0


def _entering(status: Status) -> dict[str, object]:
    return {"status": status, f"{status}_at": time.time(), "claim": None, "claimed_until": 0.0}


def _update_claimed(connection: sa.Connection, batch: Batch, values: dict[str, object]) -> None:
    update = batches.update().where(batches.c.id == batch.id, batches.c.claim == batch.claim)
    if not connection.execute(update.values(values)).rowcount:
        raise ClaimLost


def _kept_until() -> sa.ColumnElement[float]:
    ended_at = sa.func.coalesce(*(batches.c[f"{status}_at"] for status in ENDED))
    return ended_at + KEPT_SECONDS


def _seen_by(owner: str) -> sa.ColumnElement[bool]:
    return sa.and_(batches.c.owner == owner, sa.or_(_kept_until().is_(None), _kept_until() > time.time()))
