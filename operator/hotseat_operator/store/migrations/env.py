"""Alembic runs this script, on the connection that `migrate` gives it."""

from alembic import context

from hotseat_operator.store.migrations import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
