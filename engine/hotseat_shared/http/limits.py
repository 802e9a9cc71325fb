"""Bounds what clients can make the front or the gateway hold. What is over a bound is refused at once."""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable, Iterator
from typing import TypeVar

from hotseat_shared.http.refusal import Refusal
from hotseat_shared.sizes import format_size

log = logging.getLogger(__name__)

# The largest body, which holds several million tokens of text.
MAX_BODY_BYTES = 32 * 2**20
# The most bytes that the bodies of all open requests may hold together.
MAX_OPEN_BYTES = 2**30
# A client that sends nothing of its body for this long gets a 408.
UNSENT_SECONDS = 60.0

T = TypeVar("T")


class FairBound:
    """Owns the count of what each key holds of a bounded thing, so that the heaviest key is refused first.

    Up to the `limit`, anybody gets in. Beyond it, a key still does while it holds no more than an even share,
    and no more than is left of the `reserve`. So nothing that has been admitted is ever thrown out, and no
    key can use the reserve up.
    """

    def __init__(self) -> None:
        self.total = 0
        self._held: Counter[Hashable] = Counter()

    def admits(self, key: Hashable, more: int, limit: int, reserve: int) -> bool:
        keys = len(self._held) + (key not in self._held)
        most = min(-(-limit // keys), limit + reserve - self.total)
        return self.total + more <= limit or self._held[key] + more <= most

    def add(self, key: Hashable, more: int) -> None:
        """A negative amount gives back."""
        self.total += more
        self._held[key] += more
        if not self._held[key]:
            del self._held[key]


class Limits:
    """Owns one server's count of open requests, and of the bytes in their bodies."""

    def __init__(self, max_requests: int, files_allow: int) -> None:
        """`files_allow` is the number of requests for which the process can open sockets."""
        self._max_requests = max_requests
        self._files_allow = files_allow
        self._warned = False
        self._requests, self._bytes = FairBound(), FairBound()

    @contextlib.contextmanager
    def admitted(self, stated: int, key: Hashable = None) -> Iterator[Callable[[bytes], None]]:
        """Counts a request as open inside the `with`. It yields a function that counts each part of the body.

        `stated` is the request's Content-Length. `key` says whose request it is, if clients have keys.
        """
        size = 0

        def count(part: bytes) -> None:
            nonlocal size
            self._check(key, size + len(part), len(part))
            size += len(part)
            self._bytes.add(key, len(part))

        self._check(key, stated, stated)
        # No reserve can go beyond the files, so a key leaves some of them to the others.
        files = self._files_allow if key is None else self._files_allow - self._files_allow // 8
        limit = min(self._max_requests, files)
        if not self._requests.admits(key, 1, limit, reserve=min(limit, self._files_allow - limit)):
            raise self._full(lacks_files=files < self._max_requests)
        self._requests.add(key, 1)
        try:
            yield count
        finally:
            self._requests.add(key, -1)
            self._bytes.add(key, -size)

    def _full(self, *, lacks_files: bool) -> Refusal:
        message = f"the queue is full, with {self._requests.total} open requests"
        if lacks_files:
            message += ", which is all that the server's limit on open files allows; raise its `ulimit -n`"
            if not self._warned:
                self._warned = True
                log.warning("%s", message)
        return Refusal(429, message, code="queue_full")

    def _check(self, key: Hashable, size: int, more: int) -> None:
        check_size(size)
        if not self._bytes.admits(key, more, MAX_OPEN_BYTES, reserve=MAX_OPEN_BYTES // 4):
            held = format_size(self._bytes.total)
            raise Refusal(429, f"open requests already hold {held}", code="queue_full")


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
