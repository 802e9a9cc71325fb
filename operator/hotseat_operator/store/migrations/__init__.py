"""Brings a database to the schema of `tables.py`, through the Alembic revisions in `versions/`.

A released revision never changes. Gateways of two releases share the database during an upgrade, so a new
revision only adds.
"""

from pathlib import Path

import sqlalchemy as sa

# The newest revision. Revisions are numbered from 1.
VERSION = 1
VERSION_TABLE = "hotseat_version"
# The number of the PostgreSQL advisory lock under which gateways that start together take turns.
_LOCK = int.from_bytes(b"hotseat")


class NewerSchema(Exception):
    """A later release has migrated the database. The message is written for the user."""


def migrate(connection: sa.Connection) -> None:
    """It runs in the caller's transaction, so a migration that is killed leaves nothing behind."""
    if connection.dialect.name == "postgresql":
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_LOCK)))
    found = 0
    if sa.inspect(connection).has_table(VERSION_TABLE):
        found = int(connection.scalar(sa.text(f"SELECT version_num FROM {VERSION_TABLE}")) or 0)
    if found > VERSION:
        raise NewerSchema(
            f"its schema has version {found}, and this release reads {VERSION}; upgrade Hotseat"
        )
    if found < VERSION:
        from alembic import command, config

        settings = config.Config(attributes={"connection": connection})
        settings.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
        command.upgrade(settings, "head")
