"""How each API spells an error, in a response and in a stream. `routes.py` gives each route its format."""

from typing import Protocol

import msgspec

from hotseat_shared.http.events import SentEvents, data_of, event, typed_event
from hotseat_shared.http.refusal import CONTEXT_LENGTH_EXCEEDED, ContextOverflow, Refusal

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
# Claude Code compacts its conversation when an error begins with these words.
_TOO_LONG = "prompt is too long"


class ErrorFormat(Protocol):
    """How an API spells an error. Reading one back must keep its code, which decides about a failover."""

    def body(self, refusal: Refusal) -> bytes:
        """The body of an error response."""

    def event(self, refusal: Refusal, sent: SentEvents) -> bytes:
        """The server-sent event that ends a stream which has already begun."""

    def read_body(self, status: int, body: bytes) -> Refusal:
        """The refusal in a replica's error response. It accepts any bytes."""

    def read_event(self, status: int, event: bytes) -> Refusal:
        """The refusal in the last event of a replica's stream."""


class _Error(msgspec.Struct):
    message: str
    type: str
    param: str | None = None
    code: str | None = None


class _Body(msgspec.Struct):
    error: _Error


class _ErrorObjects:
    """Reads the errors of every API here, since each has an object under the key `error`."""

    def read_body(self, status: int, body: bytes) -> Refusal:
        try:
            error = msgspec.json.decode(body, type=_Body).error
        except msgspec.DecodeError:
            return Refusal(status, body.decode(errors="replace")[:200])
        return Refusal(status, error.message, param=error.param, code=error.code)

    def read_event(self, status: int, event: bytes) -> Refusal:
        return self.read_body(status, next(iter(data_of(event)), b""))


class OpenAiErrors(_ErrorObjects):
    def body(self, refusal: Refusal) -> bytes:
        return msgspec.json.encode(_Body(_openai_error(refusal)))

    def event(self, refusal: Refusal, sent: SentEvents) -> bytes:
        return event(self.body(refusal))


class ResponsesErrors(OpenAiErrors):
    def event(self, refusal: Refusal, sent: SentEvents) -> bytes:
        """OpenAI's clients raise at the first of these two events, and Codex reads the second.

        A stream that has had only keep-alives has no response yet, and so no id.
        """
        response, number = {"id": "", "object": "response", "output": []}, 0
        if sent.first:
            response = msgspec.json.decode(data_of(sent.first)[0])["response"]
            number = msgspec.json.decode(data_of(sent.latest)[-1])["sequence_number"] + 1
        error = _openai_error(refusal)
        error.code = error.code or error.type
        flat = {"code": error.code, "message": error.message, "param": error.param}
        failed = response | {"status": "failed", "error": error}
        return typed_event("error", {"sequence_number": number, **flat, "error": error}) + typed_event(
            "response.failed", {"sequence_number": number + 1, "response": failed}
        )


class AnthropicErrors(_ErrorObjects):
    """The error also has OpenAI's `param` and `code`, which Anthropic's clients pass over."""

    def body(self, refusal: Refusal) -> bytes:
        return msgspec.json.encode({"type": "error", "error": _anthropic_error(refusal)})

    def event(self, refusal: Refusal, sent: SentEvents) -> bytes:
        return typed_event("error", {"error": _anthropic_error(refusal)})


def _openai_error(refusal: Refusal) -> _Error:
    kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
    return _Error(refusal.message, kind, refusal.param, refusal.code)


def _anthropic_error(refusal: Refusal) -> _Error:
    message = refusal.message
    if isinstance(refusal, ContextOverflow):
        message = f"{_TOO_LONG}: {refusal.tokens} tokens > {refusal.longest} maximum"
    elif refusal.code == CONTEXT_LENGTH_EXCEEDED and not message.startswith(_TOO_LONG):
        message = f"{_TOO_LONG}: {message}"
    other = "api_error" if refusal.status >= 500 else "invalid_request_error"
    # Clients repeat a request that found the server overloaded, which is no use if the cause is lasting.
    kind = other if refusal.lasting else _ANTHROPIC_TYPES.get(refusal.status, other)
    return _Error(message, kind, refusal.param, refusal.code)
