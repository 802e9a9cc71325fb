"""What must outlast a gateway: files, batches, stored responses and usage, in one SQL database.

`database.py` runs a function as a transaction, on SQLite or PostgreSQL. `tables.py` is the schema, and
`migrations/` brings a database to it. Each other module has the queries of one kind of thing, as plain
functions of a connection. `retention.py` removes what has expired.
"""
