"""The store's schema. A change here needs a revision in `migrations/versions/`.

Times are seconds since the epoch, by the gateways' clocks. An `owner` is the name of a key. PostgreSQL's
text cannot hold a NUL, so what clients write is kept as JSON or as bytes.
"""

from typing import Any

import sqlalchemy as sa

schema = sa.MetaData()


def _required(name: str, kind: type[sa.types.TypeEngine[Any]]) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False)


def _part_of(table: str, name: str) -> sa.Column[str]:
    return sa.Column(name, sa.Text, sa.ForeignKey(f"{table}.id", ondelete="CASCADE"), primary_key=True)


files = sa.Table(
    "files",
    schema,
    sa.Column("id", sa.Text, primary_key=True),
    _required("owner", sa.Text),
    # False while it is being written, and once it has been deleted.
    _required("visible", sa.Boolean),
    _required("filename", sa.JSON),
    _required("purpose", sa.Text),
    _required("bytes", sa.BigInteger),
    _required("created_at", sa.Double),
    _required("expires_at", sa.Double),
    sa.Index("files_by_owner", "owner", "created_at"),
    sa.Index("files_by_expiry", "expires_at"),
)

file_chunks = sa.Table(
    "file_chunks",
    schema,
    _part_of("files", "file_id"),
    sa.Column("number", sa.Integer, primary_key=True),
    _required("content", sa.LargeBinary),
)

responses = sa.Table(
    "responses",
    schema,
    sa.Column("id", sa.Text, primary_key=True),
    _required("owner", sa.Text),
    _required("expires_at", sa.Double),
    # All the items before its output, those of earlier responses included, as a compressed JSON list.
    _required("input", sa.LargeBinary),
    # The response as its client got it.
    _required("response", sa.LargeBinary),
    sa.Index("responses_by_expiry", "expires_at"),
)

# The response in whose output each item is, for requests that refer to an item by its id.
response_items = sa.Table(
    "response_items",
    schema,
    _part_of("responses", "response_id"),
    sa.Column("id", sa.Text, primary_key=True),
    sa.Index("response_items_by_id", "id"),
)

batches = sa.Table(
    "batches",
    schema,
    sa.Column("id", sa.Text, primary_key=True),
    _required("owner", sa.Text),
    _required("status", sa.Text),
    _required("endpoint", sa.Text),
    _required("input_file_id", sa.Text),
    _required("completion_window", sa.Text),
    # The namespaces that the key which made it may use, if that was limited.
    sa.Column("namespaces", sa.JSON),
    sa.Column("metadata", sa.JSON),
    sa.Column("output_seconds", sa.Integer),
    sa.Column("errors", sa.JSON),
    sa.Column("output_file_id", sa.Text),
    sa.Column("error_file_id", sa.Text),
    _required("created_at", sa.Double),
    _required("expires_at", sa.Double),
    sa.Column("in_progress_at", sa.Double),
    sa.Column("finalizing_at", sa.Double),
    sa.Column("completed_at", sa.Double),
    sa.Column("failed_at", sa.Double),
    sa.Column("expired_at", sa.Double),
    sa.Column("cancelling_at", sa.Double),
    sa.Column("cancelled_at", sa.Double),
    sa.Column("claim", sa.Text),
    _required("claimed_until", sa.Double),
    sa.Index("batches_by_owner", "owner", "created_at"),
    sa.Index("batches_by_status", "status"),
)

batch_models = sa.Table(
    "batch_models",
    schema,
    _part_of("batches", "batch_id"),
    sa.Column("model", sa.Text, primary_key=True),
    _required("lines", sa.Integer),
    _required("completed", sa.Integer),
    _required("failed", sa.Integer),
    _required("input_tokens", sa.BigInteger),
    _required("cached_tokens", sa.BigInteger),
    _required("output_tokens", sa.BigInteger),
    _required("reasoning_tokens", sa.BigInteger),
    _required("seconds", sa.Double),
    _required("timed_at", sa.Double),
)

batch_lines = sa.Table(
    "batch_lines",
    schema,
    _part_of("batches", "batch_id"),
    sa.Column("number", sa.Integer, primary_key=True),
    _required("model", sa.Text),
    _required("custom_id", sa.Text),
    _required("size", sa.Integer),
    _required("state", sa.Text),
    sa.Column("claim", sa.Text),
    _required("claimed_until", sa.Double),
    # Its request's body, and later its result.
    _required("content", sa.LargeBinary),
    sa.Index("batch_lines_in_order", "batch_id", "model", "state", "number"),
    sa.Index("batch_lines_by_claim", "state", "claim"),
)

# A row for each request to a model.
usage = sa.Table(
    "usage",
    schema,
    sa.Column("id", sa.Text, primary_key=True),
    _required("time", sa.Double),
    _required("owner", sa.Text),
    _required("model", sa.Text),
    _required("route", sa.Text),
    _required("status", sa.Integer),
    _required("batch", sa.Boolean),
    _required("prompt_tokens", sa.BigInteger),
    _required("cached_tokens", sa.BigInteger),
    _required("output_tokens", sa.BigInteger),
    _required("seconds", sa.Double),
    sa.Index("usage_by_time", "time"),
    sa.Index("usage_by_owner", "owner", "time"),
)
