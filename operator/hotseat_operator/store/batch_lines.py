"""The lines of batches, which gateways claim, run and give results.

A transaction that changes a batch's lines first locks the batch's row. So those transactions have one order,
in which a line's first result stands and any later one is dropped, and none follows the batch's end. Each can
therefore be repeated when nobody knows whether it was committed.
"""

import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import sqlalchemy as sa

from hotseat_operator.store.batches import CLAIM_SECONDS, ENDED, Status, Totals
from hotseat_operator.store.tables import batch_lines as lines
from hotseat_operator.store.tables import batch_models, batches

WAITING, RUNNING, COMPLETED, FAILED = "waiting", "running", "completed", "failed"
# One transaction reads or removes about this much, so that none holds up the others or takes much memory.
_PAGE_LINES, _PAGE_BYTES = 500, 2**20
_TOKENS = [each.name for each in fields(Totals) if each.name.endswith("_tokens")]


@dataclass(frozen=True)
class Line:
    number: int
    model: str
    # The id is encoded as JSON.
    custom_id: str
    # The request's body, until the line has its result.
    content: bytes
    # The memory to allow for it.
    size: int
    state: str = WAITING


@dataclass(frozen=True)
class Result:
    number: int
    # `COMPLETED` or `FAILED`.
    state: str
    # Its line in a file of results.
    content: bytes
    # The counts of tokens, under their names in `Totals`.
    tokens: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Queue:
    """One batch's lines for one model, at one moment."""

    batch: str
    # The model's `namespace/name`. Its adapters' lines are among its own.
    model: str
    owner: str
    created_at: float
    expires_at: float
    lines: int
    done: int = 0
    # The time for which its model has worked on it.
    seconds: float = 0.0
    # The lines that gateways have claimed.
    running: int = 0

    @property
    def left(self) -> int:
        return self.lines - self.done

    @property
    def window(self) -> float:
        return self.expires_at - self.created_at


def add(connection: sa.Connection, batch_id: str, new: Sequence[Line]) -> None:
    if new:
        rows = [vars(line) for line in new]
        connection.execute(lines.insert().values(batch_id=batch_id, claimed_until=0.0), rows)


def open_queues(connection: sa.Connection, batch_id: str, counts: Mapping[str, int]) -> None:
    """`counts` has the number of lines for each model."""
    blank = vars(Totals()) | {"batch_id": batch_id, "seconds": 0.0, "timed_at": 0.0}
    rows = [blank | {"model": model, "lines": count} for model, count in counts.items()]
    connection.execute(batch_models.insert(), rows)


def queues(connection: sa.Connection) -> list[Queue]:
    """All that have lines to run."""
    key = lines.c.batch_id, lines.c.model
    claimed = sa.select(*key, sa.func.count()).where(
        lines.c.state == RUNNING, lines.c.claimed_until > time.time()
    )
    running = {(batch, model): count for batch, model, count in connection.execute(claimed.group_by(*key))}
    own, done = batch_models.c, batch_models.c.completed + batch_models.c.failed
    query = (
        sa.select(*own["batch_id", "model"], *batches.c["owner", "created_at", "expires_at"])
        .add_columns(own.lines, done, own.seconds)
        .join_from(batches, batch_models)
        .where(batches.c.status == Status.IN_PROGRESS, done < own.lines)
    )
    found = (Queue(*row) for row in connection.execute(query))
    return [replace(queue, running=running.get((queue.batch, queue.model), 0)) for queue in found]


def claim(connection: sa.Connection, queue: Queue, claimant: str, count: int, size: int) -> list[Line]:
    """Claims the next lines, up to a count and a size in all. The last of them may go over that size."""
    if not _lock(connection, queue.batch):
        return []
    now, ours = time.time(), (lines.c.batch_id == queue.batch, lines.c.model == queue.model)
    lapsed = lines.c.state == RUNNING, lines.c.claimed_until <= now
    connection.execute(lines.update().where(*ours, *lapsed).values(state=WAITING, claim=None))
    found = _first(connection, *ours, lines.c.state == WAITING, count=count, size=size)
    claimed = {"state": RUNNING, "claim": claimant, "claimed_until": now + CLAIM_SECONDS}
    connection.execute(lines.update().where(*_among(queue.batch, [n.number for n in found])).values(claimed))
    return found


def record(connection: sa.Connection, queue: Queue, results: Sequence[Result], seconds: float) -> None:
    """Stores results, and adds the last `seconds` to the queue's time, unless another gateway has."""
    if not _lock(connection, queue.batch):
        return
    by_number = {result.number: result for result in results}
    unanswered = sa.select(lines.c.number, lines.c.state).where(*_among(queue.batch, by_number))
    new = [
        by_number[number] for number, state in connection.execute(unanswered) if state in (WAITING, RUNNING)
    ]
    if new:
        one = lines.c.batch_id == queue.batch, lines.c.number == sa.bindparam("line")
        rows = [
            {"line": n.number, "state": n.state, "content": n.content, "size": len(n.content)} for n in new
        ]
        connection.execute(lines.update().where(*one).values(claim=None), rows)
    more: dict[str, float] = {name: sum(result.tokens.get(name, 0) for result in new) for name in _TOKENS}
    more |= {state: sum(result.state == state for result in new) for state in (COMPLETED, FAILED)}
    ours, now = (batch_models.c.batch_id == queue.batch, batch_models.c.model == queue.model), time.time()
    timed_at = connection.execute(sa.select(batch_models.c.timed_at).where(*ours)).scalar_one()
    more["seconds"] = max(0.0, min(seconds, now - timed_at))
    sums = {name: batch_models.c[name] + amount for name, amount in more.items()}
    connection.execute(batch_models.update().where(*ours).values(timed_at=now, **sums))


def renew(connection: sa.Connection, queue: Queue, claimant: str, numbers: Collection[int]) -> None:
    """It takes the numbers, since a claim may have been committed without its claimant's knowing."""
    if _lock(connection, queue.batch):
        ours = *_among(queue.batch, numbers), lines.c.claim == claimant
        connection.execute(lines.update().where(*ours).values(claimed_until=time.time() + CLAIM_SECONDS))


def release(connection: sa.Connection, queue: Queue, claimant: str) -> None:
    if _lock(connection, queue.batch):
        ours = lines.update().filter_by(
            batch_id=queue.batch, model=queue.model, state=RUNNING, claim=claimant
        )
        connection.execute(ours.values(state=WAITING, claim=None))


def page(connection: sa.Connection, batch_id: str, after: int) -> list[Line]:
    """The next few lines, in the order of the input file."""
    later = lines.c.batch_id == batch_id, lines.c.number > after
    return _first(connection, *later, count=_PAGE_LINES, size=_PAGE_BYTES)


def fail_unanswered(connection: sa.Connection, batch_id: str) -> None:
    """Counts the lines that have no result as failed."""
    failed = batch_models.c.lines - batch_models.c.completed
    connection.execute(batch_models.update().where(batch_models.c.batch_id == batch_id).values(failed=failed))


def remove(connection: sa.Connection, batch_id: str) -> bool:
    """Removes a few of the batch's lines, and says whether there were any."""
    numbers = _numbers(connection, lines.c.batch_id == batch_id, count=_PAGE_LINES, size=_PAGE_BYTES)
    connection.execute(lines.delete().where(*_among(batch_id, numbers)))
    return bool(numbers)


def remove_expired(connection: sa.Connection, now: float) -> bool:
    """Removes a few lines of a batch that has ended, whose gateway died before it had removed them."""
    has_lines = sa.exists().where(lines.c.batch_id == batches.c.id)
    batch_id = connection.scalar(
        sa.select(batches.c.id).where(batches.c.status.in_(ENDED), has_lines).limit(1)
    )
    return batch_id is not None and remove(connection, batch_id)


def _lock(connection: sa.Connection, batch_id: str) -> bool:
    """Says whether the batch is in progress, and if so, keeps it so until the transaction ends."""
    query = sa.select(batches.c.id).filter_by(id=batch_id, status=Status.IN_PROGRESS)
    return connection.scalar(query.with_for_update()) is not None


def _among(batch_id: str, numbers: Collection[int]) -> tuple[sa.ColumnElement[bool], ...]:
    return lines.c.batch_id == batch_id, lines.c.number.in_(list(numbers))


def _numbers(connection: sa.Connection, *where: Any, count: int, size: int) -> list[int]:
    query = sa.select(lines.c.number, lines.c.size).where(*where).order_by(lines.c.number).limit(count)
    numbers = []
    for number, own in connection.execute(query).all():
        if size > 0:
            numbers.append(number)
        size -= own
    return numbers


def _first(connection: sa.Connection, *where: Any, count: int, size: int) -> list[Line]:
    numbers = _numbers(connection, *where, count=count, size=size)
    query = sa.select(*(lines.c[each.name] for each in fields(Line))).order_by(lines.c.number)
    return [Line(*row) for row in connection.execute(query.where(*where, lines.c.number.in_(numbers)))]
