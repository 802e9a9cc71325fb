"""What the web pages of other origins may do at the front and at the gateway, if the user allows any."""

import re

from hotseat_shared.http.refusal import SHOULD_RETRY_HEADER
from hotseat_shared.logs import REQUEST_ID_HEADER

ANY_ORIGIN = "*"
# PATCH is left out, so that no page can cordon a GPU of `hotseat up`.
METHODS = ("GET", "HEAD", "POST")
# The headers of a response that a page may read, beside those that every page may.
EXPOSED_HEADERS = (
    REQUEST_ID_HEADER,
    "Retry-After",
    SHOULD_RETRY_HEADER,
    *(
        f"x-ratelimit-{what}-{unit}"
        for what in ("limit", "remaining", "reset")
        for unit in ("requests", "tokens")
    ),
)
# How long a browser may remember the answer to a preflight.
MAX_AGE_SECONDS = 600

_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*)://([a-z0-9._-]+|\[[0-9a-f:.]+\])(:[0-9]{1,5})?/?")
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


def parse_origin(text: str) -> str:
    """Spells an origin as a browser sends it. Raises `ValueError` for a text that no browser would send."""
    origin = text.strip().lower()
    if origin == ANY_ORIGIN:
        return origin
    if not (parts := _ORIGIN.fullmatch(origin)):
        raise ValueError(
            f"{text!r} is not an origin; write one like https://chat.example.com or http://localhost:3000, "
            f"with no path, or {ANY_ORIGIN} alone for all"
        )
    scheme, host, port = parts.groups("")
    return f"{scheme}://{host}{'' if port == _DEFAULT_PORTS.get(scheme) else port}"
