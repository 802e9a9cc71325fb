"""The error with which the front and the gateway answer a request, in a form that belongs to no API."""

_RETRY_AFTER = {"Retry-After": "5"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: _RETRY_AFTER, 503: _RETRY_AFTER}


class Refusal(Exception):
    """An HTTP status and its cause. The route's `ErrorFormat`, in `routes.py`, writes it for the client."""

    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        # The message may quote a part of the request that is not valid Unicode.
        self.message = message.encode(errors="replace").decode()
        super().__init__(self.message)
        self.status = status
        self.param = param
        self.code = code
        self.headers = {"Content-Type": "application/json"} | _HEADERS.get(status, {})
