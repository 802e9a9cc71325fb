"""Files, which are kept in chunks, so that none is ever in memory whole."""

import secrets
import time
from collections.abc import AsyncIterator
from dataclasses import asdict, dataclass

import sqlalchemy as sa

from hotseat_operator.store.database import Database
from hotseat_operator.store.tables import batches, file_chunks, files
from hotseat_shared.http.refusal import Refusal

# A file is removed after this long, unless it was given less.
KEPT_SECONDS = 30 * 86400
_CHUNK_BYTES = 2**20
# The chunks of a draft that has not grown for this long are removed. Its writer has died.
_DRAFT_SECONDS = 3600


@dataclass(frozen=True)
class File:
    id: str
    filename: str
    purpose: str
    bytes: int
    created_at: float
    expires_at: float


_FIELDS = files.c["id", "filename", "purpose", "bytes", "created_at", "expires_at"]


class Draft:
    """A file that is being written. Nobody sees it until `publish`, and if that never comes, it expires."""

    def __init__(self, database: Database, owner: str) -> None:
        self.id = f"file-{secrets.token_hex(12)}"
        self.size = 0
        self._database = database
        self._owner = owner
        self._unwritten = bytearray()
        self._chunks = 0

    async def write(self, data: bytes) -> None:
        self.size += len(data)
        self._unwritten += data
        while len(self._unwritten) > _CHUNK_BYTES:
            await self._database.run(self._write_chunk)
            self._chunks += 1
            del self._unwritten[:_CHUNK_BYTES]

    def publish(
        self, connection: sa.Connection, filename: str, purpose: str, seconds: float = KEPT_SECONDS
    ) -> File:
        """Writes the last chunk, and makes the file visible for `seconds`, in the caller's transaction."""
        self._write_chunk(connection)
        now = time.time()
        file = File(self.id, filename, purpose, self.size, now, now + seconds)
        connection.execute(files.update().where(files.c.id == self.id).values(visible=True, **asdict(file)))
        return file

    def discard(self, connection: sa.Connection) -> None:
        connection.execute(files.delete().where(files.c.id == self.id))

    def _write_chunk(self, connection: sa.Connection) -> None:
        expiry = time.time() + _DRAFT_SECONDS
        if self._chunks:
            connection.execute(files.update().where(files.c.id == self.id).values(expires_at=expiry))
        else:
            blank = File(self.id, "", "", 0, 0, expiry)
            connection.execute(files.insert().values(owner=self._owner, visible=False, **asdict(blank)))
        content = bytes(self._unwritten[:_CHUNK_BYTES])
        connection.execute(
            file_chunks.insert(), {"file_id": self.id, "number": self._chunks, "content": content}
        )


def find(connection: sa.Connection, owner: str, file_id: str, *, param: str = "id") -> File:
    """Refuses another owner's file as it does one that does not exist. `param` is where the id came from."""
    query = sa.select(*_FIELDS).where(_seen_by(owner), files.c.id == file_id)
    if file_id.isprintable() and (row := connection.execute(query).first()):
        return File(*row)
    message = f"file {file_id[:100]} does not exist; it may have expired or been deleted"
    raise Refusal(404, message, param=param, code="file_not_found")


def page(
    connection: sa.Connection,
    owner: str,
    *,
    purpose: str | None,
    after: str | None,
    limit: int,
    newest_first: bool,
) -> list[File]:
    """`after` may have been deleted, since a client may delete each file as it goes through the pages."""
    place = files.c.created_at, files.c.id
    query = sa.select(*_FIELDS).where(_seen_by(owner)).limit(limit)
    if purpose:
        query = query.where(files.c.purpose == purpose)
    if after:
        cursor = connection.execute(
            sa.select(*place).where(files.c.owner == owner, files.c.id == after)
        ).first()
        if cursor is None:
            raise Refusal(400, f"after: there is no file {after[:100]}", param="after")
        query = query.where(
            sa.tuple_(*place) < tuple(cursor) if newest_first else sa.tuple_(*place) > tuple(cursor)
        )
    return [
        File(*row)
        for row in connection.execute(query.order_by(*map(sa.desc if newest_first else sa.asc, place)))
    ]


async def content(database: Database, file_id: str) -> AsyncIterator[bytes]:
    """Yields the chunks, each from a transaction of its own. It does not check who asks."""
    size, number = await database.run(_size, file_id), 0
    while number * _CHUNK_BYTES < size:
        yield await database.run(_chunk, file_id, number)
        number += 1


def delete(connection: sa.Connection, owner: str, file_id: str) -> None:
    """Its content goes at once, unless a batch has yet to read it. Its row stays a while, as a cursor."""
    find(connection, owner, file_id)
    gone = {"visible": False, "filename": "", "expires_at": time.time() + _DRAFT_SECONDS}
    connection.execute(files.update().where(files.c.id == file_id).values(gone))
    connection.execute(
        file_chunks.delete().where(file_chunks.c.file_id == file_id, file_chunks.c.file_id.not_in(_UNREAD))
    )


def remove_expired(connection: sa.Connection, now: float) -> bool:
    """Removes one file, which may be large."""
    expired = sa.select(files.c.id).where(files.c.expires_at <= now, files.c.id.not_in(_UNREAD)).limit(1)
    return connection.execute(files.delete().where(files.c.id.in_(expired))).rowcount > 0


_UNREAD = sa.select(batches.c.input_file_id).where(batches.c.status == "validating")


def _seen_by(owner: str) -> sa.ColumnElement[bool]:
    return sa.and_(files.c.owner == owner, files.c.visible, files.c.expires_at > time.time())


def _size(connection: sa.Connection, file_id: str) -> int:
    size: int | None = connection.scalar(sa.select(files.c.bytes).where(files.c.id == file_id))
    if size is None:
        raise _removed(file_id)
    return size


def _chunk(connection: sa.Connection, file_id: str, number: int) -> bytes:
    query = sa.select(file_chunks.c.content).filter_by(file_id=file_id, number=number)
    chunk: bytes | None = connection.scalar(query)
    if chunk is None:
        raise _removed(file_id)
    return chunk


def _removed(file_id: str) -> Refusal:
    return Refusal(404, f"file {file_id} was removed while it was being read", code="file_not_found")
