"""Log lines, as text or as JSON, with the id of the request that they belong to."""

import json
import logging
import os
import re
import secrets
from contextvars import ContextVar
from datetime import UTC, datetime

FORMAT_VARIABLE = "HOTSEAT_LOG_FORMAT"
REQUEST_ID_HEADER = "X-Request-Id"
TEXT = "%(asctime)s %(levelname)s %(message)s"

request_id: ContextVar[str | None] = ContextVar("request_id", default=None)


def id_for(offered: str | None) -> str:
    """A client's own id, if it is safe to log and to send on, or else a new one."""
    return (
        offered if offered and re.fullmatch(r"[\w.:/+=-]{1,128}", offered, re.ASCII) else secrets.token_hex(8)
    )


def configure(format: str | None = None, *, level: int = logging.INFO, text: str = TEXT) -> None:
    """`format` is `json` or `text`, and defaults to `FORMAT_VARIABLE`. Libraries log only their warnings."""
    as_json = (format or os.environ.get(FORMAT_VARIABLE)) == "json"
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if as_json else logging.Formatter(text))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.captureWarnings(as_json)
    for package in ("hotseat_engine", "hotseat_operator"):
        logging.getLogger(package).setLevel(level)


class _Json(logging.Formatter):
    """A record's `extra={"fields": {...}}` become fields of its line."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            "requestId": request_id.get(),
            "exception": self.formatException(record.exc_info) if record.exc_info else None,
            **getattr(record, "fields", {}),
        }
        return json.dumps({name: value for name, value in line.items() if value is not None}, default=str)
