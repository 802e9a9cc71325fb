"""Bounds what clients can make the front or the gateway hold. What is over a bound is refused at once."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar

from hotseat_shared.refusal import Refusal
from hotseat_shared.sizes import format_size

log = logging.getLogger(__name__)

# The largest body, which holds several million tokens of text.
MAX_BODY_BYTES = 32 * 2**20
# The most bytes that the bodies of all open requests may hold together.
MAX_OPEN_BYTES = 2**30
# A client that sends nothing of its body for this long gets a 408.
UNSENT_SECONDS = 60.0

T = TypeVar("T")


class Limits:
    """Owns one server's count of open requests, and of the bytes in their bodies."""

    def __init__(self, max_requests: int, files_allow: int) -> None:
        """`files_allow` is the number of requests for which the process can open sockets."""
        self._max_requests = min(max_requests, files_allow)
        self._lacks_files = files_allow < max_requests
        self._warned = False
        self._requests = self._bytes = 0

    @contextlib.contextmanager
    def admitted(self, stated: int) -> Iterator[Callable[[bytes], None]]:
        """Counts a request as open inside the `with`. It yields a function that counts each part of the body.

        `stated` is the request's Content-Length.
        """
        size = 0

        def count(part: bytes) -> None:
            nonlocal size
            self._check(size + len(part), len(part))
            size += len(part)
            self._bytes += len(part)

        self._check(stated, stated)
        if self._requests >= self._max_requests:
            raise self._full()
        self._requests += 1
        try:
            yield count
        finally:
            self._requests -= 1
            self._bytes -= size

    def _full(self) -> Refusal:
        message = f"the queue is full, with {self._requests} open requests"
        if self._lacks_files:
            message += ", which is all that the server's limit on open files allows; raise its `ulimit -n`"
            if not self._warned:
                self._warned = True
                log.warning("%s", message)
        return Refusal(429, message, code="queue_full")

    def _check(self, size: int, more: int) -> None:
        check_size(size)
        if self._bytes + more > MAX_OPEN_BYTES:
            raise Refusal(429, f"open requests already hold {format_size(self._bytes)}", code="queue_full")


def check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise Refusal(413, f"the request is larger than {format_size(MAX_BODY_BYTES)}")


def check_expect(header: str) -> None:
    if header.lower() not in ("", "100-continue"):
        raise Refusal(417, "Expect can only be 100-continue")


async def in_time(part: Awaitable[T]) -> T:
    """Waits for the next part of a request's body, and refuses a client that is too slow."""
    try:
        async with asyncio.timeout(UNSENT_SECONDS):
            return await part
    except TimeoutError:
        raise Refusal(408, "the rest of the request did not arrive") from None
