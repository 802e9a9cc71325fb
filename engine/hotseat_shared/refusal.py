"""An error answer in OpenAI's shape, as the front and the gateway give it."""

from typing import Self

import msgspec

_RETRY_AFTER = {"Retry-After": "5"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: _RETRY_AFTER, 503: _RETRY_AFTER}


class _Error(msgspec.Struct):
    message: str
    type: str
    param: str | None = None
    code: str | None = None


class _Body(msgspec.Struct):
    error: _Error


class Refusal(Exception):
    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        # What it quotes of a request need not be Unicode.
        message = message.encode(errors="replace").decode()
        super().__init__(message)
        self.status = status
        self.code = code
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.body = msgspec.json.encode(_Body(_Error(message, kind, param, code)))
        self.headers = {"Content-Type": "application/json"} | _HEADERS.get(status, {})

    @classmethod
    def heard(cls, status: int, body: bytes) -> Self:
        """Another server's, to pass on."""
        try:
            error = msgspec.json.decode(body, type=_Body).error
        except msgspec.DecodeError:
            return cls(status, body.decode(errors="replace")[:200])
        return cls(status, error.message, param=error.param, code=error.code)
