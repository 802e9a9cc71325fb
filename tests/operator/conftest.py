import pytest

from hotseat_operator.store.database import Database


@pytest.fixture(scope="session")
def postgres(tmp_path_factory):
    # The GPU kit loads this file, and has no psycopg.
    from tests.postgres import running_postgres

    with running_postgres(tmp_path_factory.mktemp("postgres")) as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
async def database(request, tmp_path):
    if request.param == "sqlite":
        database = Database.sqlite(tmp_path / "store.sqlite")
    else:
        database = Database.postgresql(request.getfixturevalue("postgres").new_database().encode)
    yield database
    await database.close()
