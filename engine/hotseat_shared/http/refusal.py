"""The error with which the front and the gateway answer a request, in a form that belongs to no API."""

# OpenAI's and Anthropic's clients repeat a request that got a 5xx, unless this header says "false".
SHOULD_RETRY_HEADER = "x-should-retry"
CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded"
_RETRY_AFTER = {"Retry-After": "5"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: _RETRY_AFTER, 503: _RETRY_AFTER}


class Refusal(Exception):
    """An HTTP status and its cause. The route's `ErrorFormat` writes it for the client."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        lasting: bool = False,
        retry_after: int | None = None,
    ) -> None:
        """A 5xx is `lasting` if the same request will get it again, until somebody changes something."""
        # The message may quote a part of the request that is not valid Unicode.
        self.message = message.encode(errors="replace").decode()
        super().__init__(self.message)
        self.status = status
        self.param = param
        self.code = code
        self.lasting = lasting
        # The seconds after which to try again, where those are known.
        self.retry_after = retry_after

    @property
    def headers(self) -> dict[str, str]:
        advice = {SHOULD_RETRY_HEADER: "false"} if self.lasting else {}
        if self.retry_after:
            advice["Retry-After"] = str(self.retry_after)
        return {"Content-Type": "application/json"} | _HEADERS.get(self.status, {}) | advice


class ContextOverflow(Refusal):
    """A request that does not fit its model's context. An API may have its own words for the numbers."""

    def __init__(self, message: str, param: str, *, tokens: int, longest: int) -> None:
        super().__init__(400, message, param=param, code=CONTEXT_LENGTH_EXCEEDED)
        self.tokens = tokens
        self.longest = longest
