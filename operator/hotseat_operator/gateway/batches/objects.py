"""Spells batches and their lines' results as OpenAI does."""

import secrets
from collections.abc import Sequence
from dataclasses import asdict

import msgspec

from hotseat_operator.gateway.batches.input_file import Fault
from hotseat_operator.store.batch_lines import COMPLETED, FAILED, Line, Result
from hotseat_operator.store.batches import Batch, Status, Totals

_FIELDS = """
    id endpoint input_file_id completion_window status output_file_id error_file_id metadata
""".split()  # noqa: SIM905
_TIMES = ["created_at", "expires_at", *(f"{status}_at" for status in Status if status != Status.VALIDATING)]


class _Details(msgspec.Struct):
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None


class _Usage(msgspec.Struct):
    """The first four names are those of chats, completions and embeddings, and the others of responses."""

    prompt_tokens: int = 0
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    input_tokens_details: _Details | None = None
    output_tokens_details: _Details | None = None


class _Answer(msgspec.Struct):
    usage: _Usage | None = None


def batch_object(
    batch: Batch, totals: Totals, warnings: Sequence[Fault] = (), ends_at: float | None = None
) -> dict[str, object]:
    errors = batch.errors or [asdict(warning) for warning in warnings]
    times = {name: getattr(batch, name) for name in _TIMES} | {"estimated_completion_at": ends_at}
    return {
        "object": "batch",
        **{name: getattr(batch, name) for name in _FIELDS},
        **{name: time and int(time) for name, time in times.items()},
        "errors": {"object": "list", "data": errors} if errors else None,
        "request_counts": {"total": totals.lines, "completed": totals.completed, "failed": totals.failed},
        "usage": {
            "input_tokens": totals.input_tokens,
            "input_tokens_details": {"cached_tokens": totals.cached_tokens},
            "output_tokens": totals.output_tokens,
            "output_tokens_details": {"reasoning_tokens": totals.reasoning_tokens},
            "total_tokens": totals.input_tokens + totals.output_tokens,
        },
    }


def answered(line: Line, request_id: str, status: int, body: bytes) -> Result:
    """Raises `msgspec.DecodeError` if the body is not JSON."""
    usage = msgspec.json.decode(body, type=_Answer).usage or _Usage()
    read = usage.prompt_tokens_details or usage.input_tokens_details or _Details()
    written = usage.completion_tokens_details or usage.output_tokens_details or _Details()
    tokens = {
        "input_tokens": usage.prompt_tokens or usage.input_tokens,
        "cached_tokens": read.cached_tokens or 0,
        "output_tokens": usage.completion_tokens or usage.output_tokens,
        "reasoning_tokens": written.reasoning_tokens or 0,
    }
    # Embeddings come in lines. In JSON, a line break can only be white space.
    response = {
        "status_code": status,
        "request_id": request_id,
        "body": msgspec.Raw(body.replace(b"\n", b"")),
    }
    return Result(line.number, COMPLETED if status == 200 else FAILED, _result(line, response, None), tokens)


def unanswered(line: Line, ending: Status) -> bytes:
    """The result of a line whose batch has expired, or was cancelled."""
    cause = "expired" if ending == Status.EXPIRED else "was cancelled"
    error = {"code": f"batch_{ending}", "message": f"the batch {cause} before this request was answered"}
    return _result(line, None, error)


def _result(line: Line, response: object, error: object) -> bytes:
    names = {"id": f"batch_req_{secrets.token_hex(12)}", "custom_id": msgspec.Raw(line.custom_id)}
    text = msgspec.json.encode(names | {"response": response, "error": error})
    # JSON allows these three in a string, and Python's `splitlines` would break a line at them.
    for separator in "\x85\u2028\u2029":
        text = text.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return text + b"\n"
