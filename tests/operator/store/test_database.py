import asyncio

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from hotseat_operator.store.database import Database, StoreUnavailable, insert_new
from hotseat_operator.store.migrations import VERSION, VERSION_TABLE
from hotseat_operator.store.tables import responses, schema

ROW = {"id": "a", "owner": "ann", "expires_at": 0, "input": b"", "response": b""}


def add(connection):
    connection.execute(insert_new(connection, responses), ROW)


def count(connection):
    return connection.scalar(sa.select(sa.func.count()).select_from(responses))


async def test_the_migrations_make_the_schema_and_note_its_version(database):
    def compared(connection):
        context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
        return compare_metadata(context, schema), context.get_current_revision()

    assert await database.run(compared) == ([], str(VERSION))


async def test_a_transaction_that_raises_leaves_nothing_and_a_repeated_insert_adds_nothing(database):
    def failing(connection):
        add(connection)
        raise KeyError

    with pytest.raises(KeyError):
        await database.run(failing)
    assert await database.run(count) == 0
    await database.run(add)
    await database.run(add)
    assert await database.run(count) == 1


async def test_a_later_releases_schema_is_refused_and_left_alone(tmp_path):
    first, second = Database.sqlite(tmp_path / "store"), Database.sqlite(tmp_path / "store")
    await first.run(lambda c: c.execute(sa.text(f"UPDATE {VERSION_TABLE} SET version_num = '{VERSION + 1}'")))
    with pytest.raises(StoreUnavailable):
        await second.run(add)
    assert f"has version {VERSION + 1}" in second.fault
    assert await first.run(count) == 0


async def test_a_file_that_is_no_database_is_named_and_left_alone(tmp_path):
    (tmp_path / "store").write_text("notes " * 100)
    database = Database.sqlite(tmp_path / "store")
    with pytest.raises(StoreUnavailable):
        await database.run(count)
    assert "not a database" in database.fault
    assert (tmp_path / "store").read_text() == "notes " * 100


async def test_gateways_that_start_together_migrate_once_and_outlive_a_killed_server(postgres):
    url = postgres.new_database().encode
    databases = [Database.postgresql(url) for _ in range(2)]
    await asyncio.gather(*(database.run(add) for database in databases))
    postgres.kill()
    try:
        with pytest.raises(StoreUnavailable):
            await databases[0].run(count)
    finally:
        postgres.start()
    assert [await database.run(count) for database in databases] == [1, 1]
    assert databases[0].fault is None


@pytest.mark.parametrize("spelling", ["postgres://{}\n", "\ufeffpostgresql+psycopg://{}?sslmode=disable\r\n"])
async def test_a_url_works_as_people_save_it(postgres, spelling):
    url = spelling.format(postgres.url().removeprefix("postgresql://"))
    assert await Database.postgresql(url.encode).run(count) == 0


@pytest.mark.parametrize(
    "url", [b"", b"mysql://ann:hunter2@127.0.0.1/db", b"postgresql://ann:hunter2%zz@127.0.0.1"]
)
async def test_a_bad_url_is_named_without_its_password(url, caplog):
    with pytest.raises(StoreUnavailable):
        await Database.postgresql(lambda: url).run(count)
    assert "is not like postgresql://" in caplog.text
    assert "hunter2" not in caplog.text
