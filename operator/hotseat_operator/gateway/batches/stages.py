"""The work before and after a batch's lines run: its file becomes rows, and its rows become files.

Each function is given a batch that this gateway has claimed. It works in short transactions, and raises
`ClaimLost` if the claim no longer stands. Until its last transaction, nothing that it has done counts.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Container
from dataclasses import asdict
from functools import cache
from typing import TypeVar

import sqlalchemy as sa

from hotseat_operator.gateway.batches.input_file import MAX_FAULTS, Fault, InputFile
from hotseat_operator.gateway.batches.objects import unanswered
from hotseat_operator.gateway.directory import Directory
from hotseat_operator.gateway.keys import EVERYWHERE
from hotseat_operator.store import batch_lines, batches, files
from hotseat_operator.store.batch_lines import COMPLETED, FAILED, Line
from hotseat_operator.store.batches import Batch, Status
from hotseat_operator.store.database import Database
from hotseat_shared.http.refusal import Refusal
from hotseat_shared.http.routes import check_task

log = logging.getLogger(__name__)

T = TypeVar("T")


async def validate(database: Database, batch: Batch, directory: Directory) -> None:
    """Starts the batch, or fails it if any of its lines is bad."""
    # An earlier attempt may have left some lines.
    while await _claimed(database, batch, batch_lines.remove):
        pass
    file, counts = InputFile(batch.endpoint), Counter[str]()
    reach = EVERYWHERE if batch.namespaces is None else batch.namespaces
    model_of = cache(lambda name: _model_of(name, batch.endpoint, directory, reach))

    async def take(chunk: bytes) -> None:
        lines = []
        for request in await asyncio.to_thread(file.read, chunk):
            try:
                model = model_of(request.model)
                lines.append(Line(request.number, model, request.custom_id, request.body, request.size))
            except Refusal as refusal:
                code = refusal.code or "missing_required_parameter"
                file.refuse(Fault.of_line(request.number, code, refusal.message, "body.model"))
            if len(file.faults) == MAX_FAULTS:
                break
        counts.update(line.model for line in lines)
        await _claimed(database, batch, batch_lines.add, [] if file.faults else lines)

    try:
        async for chunk in files.content(database, batch.input_file_id):
            await take(chunk)
            if file.abandoned:
                break
        else:
            await take(b"")
    except Refusal as refusal:
        if refusal.status != 404:
            raise
        file.refuse(Fault("file_not_found", refusal.message, "input_file_id"))
    if file.faults:
        errors = [asdict(fault) for fault in sorted(file.faults, key=lambda fault: fault.line or 0)]
        await database.run(batches.advance, batch, Status.FAILED, errors=errors)
        await _ended(database, batch, Status.FAILED)
    else:
        await database.run(_start, batch, counts)
        log.info("batch %s: started, with %d lines for %s", batch.id, counts.total(), ", ".join(counts))


async def finalize(database: Database, batch: Batch) -> None:
    """Writes each line's result, in the order of the input, to the output file or the error file."""
    output, errors = files.Draft(database, batch.owner), files.Draft(database, batch.owner)
    cancelled = batch.status == Status.CANCELLING
    ending, last = Status.CANCELLED if cancelled else Status.COMPLETED, 0
    while batch.in_progress_at and (page := await _claimed(database, batch, batch_lines.page, last)):
        for line in page:
            if line.state in (COMPLETED, FAILED):
                await (output if line.state == COMPLETED else errors).write(line.content)
            else:
                ending = Status.CANCELLED if cancelled else Status.EXPIRED
                await errors.write(unanswered(line, ending))
        last = page[-1].number

    def publish(connection: sa.Connection) -> None:
        seconds = batch.output_seconds or files.KEPT_SECONDS
        drafts = {kind: draft for kind, draft in (("output", output), ("error", errors)) if draft.size}
        batches.advance(connection, batch, ending, **{f"{kind}_file_id": d.id for kind, d in drafts.items()})
        batch_lines.fail_unanswered(connection, batch.id)
        for kind, draft in drafts.items():
            draft.publish(connection, f"{batch.id}_{kind}.jsonl", "batch_output", seconds)

    await database.run(publish)
    await _ended(database, batch, ending)


def _model_of(name: str, endpoint: str, directory: Directory, reach: Container[str]) -> str:
    model = directory.resolve(name, reach).model
    check_task(endpoint, name or model.metadata.name, model.status.task)
    return model.key


def _start(connection: sa.Connection, batch: Batch, counts: Counter[str]) -> None:
    batches.advance(connection, batch, Status.IN_PROGRESS)
    batch_lines.open_queues(connection, batch.id, counts)


async def _claimed(database: Database, batch: Batch, work: Callable[..., T], *args: object) -> T:
    """Runs `work` on the batch's id, in a transaction that renews the claim."""

    def renewing(connection: sa.Connection) -> T:
        batches.renew(connection, batch)
        return work(connection, batch.id, *args)

    return await database.run(renewing)


async def _ended(database: Database, batch: Batch, status: Status) -> None:
    log.info("batch %s: %s", batch.id, status)
    while await database.run(batch_lines.remove, batch.id):
        pass
