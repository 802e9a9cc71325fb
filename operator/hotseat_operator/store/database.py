"""Runs transactions on the store's database, off the event loop."""

import asyncio
import logging
import sqlite3
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from hotseat_operator.store.migrations import NewerSchema, migrate
from hotseat_shared.http.refusal import Refusal

log = logging.getLogger(__name__)

# A transaction's caller waits this long, and PostgreSQL as long for a gateway that has frozen inside one.
TIMEOUT_SECONDS = 30
# These end a connection whose server has vanished without a word, as in a failover.
_LIBPQ_DEFAULTS = "connect_timeout=5 tcp_user_timeout=30000 keepalives_idle=10 keepalives_interval=5"
_POSTGRESQL_CONNECTIONS = 4

P = ParamSpec("P")
T = TypeVar("T")


class StoreUnavailable(Refusal):
    """The database did not answer. The transaction may have been committed all the same."""

    def __init__(self) -> None:
        message = "the store's database is not available; the gateway's log has the cause"
        super().__init__(503, message, code="store_unavailable")


class BadUrl(Exception):
    """The message is written for the user, and quotes nothing of the URL, which holds a password."""


class Database:
    """Owns the connections and their threads.

    It connects, and migrates the schema, at its first transaction. So a gateway starts and serves its models
    while the database is down.
    """

    def __init__(self, dialect: str, connect: Callable[[], Any], connections: int, begin: str) -> None:
        """`begin` is the first statement of every transaction."""
        self._engine = sa.create_engine(
            f"{dialect}://",
            creator=connect,
            poolclass=sa.QueuePool,
            pool_size=connections,
            # A server may have closed an idle connection, and a file cannot.
            pool_pre_ping=dialect != "sqlite",
            hide_parameters=True,
        )
        sa.event.listen(self._engine, "begin", lambda connection: connection.exec_driver_sql(begin))
        self._threads = ThreadPoolExecutor(connections, "store")
        self._migrating, self._migrated = threading.Lock(), False
        # Why the last transaction failed, or None if it did not.
        self.fault: str | None = None

    @classmethod
    def sqlite(cls, path: Path) -> Self:
        """SQLite has one writer at a time, so one connection serves all."""
        return cls("sqlite", partial(_connect_sqlite, path), 1, "BEGIN IMMEDIATE")

    @classmethod
    def postgresql(cls, url: Callable[[], bytes]) -> Self:
        """`url` is asked for each new connection, so a new password needs no restart."""
        begin = f"SET LOCAL idle_in_transaction_session_timeout = '{TIMEOUT_SECONDS}s'"
        return cls("postgresql+psycopg", lambda: _connect_postgresql(url()), _POSTGRESQL_CONNECTIONS, begin)

    async def run(
        self, work: Callable[Concatenate[sa.Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Calls `work` in a thread, as one transaction. Raises `StoreUnavailable`, or what `work` raises."""

        def transact() -> T:
            self._migrate_once()
            with self._engine.begin() as connection:
                return work(connection, *args, **kwargs)

        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                result = await asyncio.get_running_loop().run_in_executor(self._threads, transact)
        except (sa.exc.IntegrityError, sa.exc.DataError):
            raise
        except sa.exc.DBAPIError as error:
            raise self._failed(str(error.orig)) from None
        except TimeoutError:
            raise self._failed(f"no answer in {TIMEOUT_SECONDS} s") from None
        except (BadUrl, NewerSchema, OSError) as error:
            raise self._failed(str(error)) from None
        if self.fault:
            log.info("the store's database answers again")
        self.fault = None
        return result

    async def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        await asyncio.to_thread(self._engine.dispose)

    def _migrate_once(self) -> None:
        with self._migrating:
            if not self._migrated:
                with self._engine.begin() as connection:
                    migrate(connection)
                self._migrated = True

    def _failed(self, cause: str) -> StoreUnavailable:
        if (cause := " ".join(cause.split())) != self.fault:
            log.warning("the store's database is not available: %s", cause)
        self.fault = cause
        return StoreUnavailable()


def insert_new(connection: sa.Connection, table: sa.Table) -> sa.Insert:
    """An insert that skips the rows that are there, so that it can be repeated after `StoreUnavailable`."""
    if connection.dialect.name == "sqlite":
        return sqlite.insert(table).on_conflict_do_nothing()
    return postgresql.insert(table).on_conflict_do_nothing()


def _connect_sqlite(path: Path) -> sqlite3.Connection:
    connection = sqlite3.connect(path, TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False)
    # With `auto_vacuum`, the disk gets back the room of a deleted file.
    for pragma in (
        "auto_vacuum = FULL",
        "journal_mode = WAL",
        "journal_size_limit = 16777216",
        "foreign_keys = ON",
    ):
        connection.execute(f"PRAGMA {pragma}")
    return connection


def _connect_postgresql(url: bytes) -> Any:
    import psycopg

    try:
        given = psycopg.conninfo.conninfo_to_dict(
            url.decode("utf-8-sig").strip().replace("+psycopg://", "://", 1)
        )
    except (psycopg.ProgrammingError, UnicodeError):
        given = {}
    if not given:
        raise BadUrl("its URL is not like postgresql://USER:PASSWORD@HOST:5432/DATABASE")
    # A pooler such as PgBouncer may not keep prepared statements.
    return psycopg.connect(psycopg.conninfo.make_conninfo(_LIBPQ_DEFAULTS, **given), prepare_threshold=None)
