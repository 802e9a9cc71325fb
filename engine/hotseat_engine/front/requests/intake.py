"""Keeps the work on a new request from delaying the others: parsing it, and making its tokens.

That work runs in threads that are kept apart by size, so a small request never queues behind a large one, and
keys take turns at them. It comes in steps, and the steps of a client that has left never start.
"""

import asyncio
import contextlib
import gc
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar, TypeVarTuple

from starlette.requests import ClientDisconnect
from starlette.types import Receive

from hotseat_engine.front.requests.standing import FairSemaphore
from hotseat_engine.front.requests.validation import B, validate
from hotseat_shared.http.bodies import json_object

_SMALL_BYTES, _LARGE_BYTES = 2**15, 2**20
# Small work goes to the event loop's own threads. Large work has one thread, because it mostly needs the GIL.
_SMALL_AT_ONCE, _MEDIUM_AT_ONCE = 16, 4
_SMALL_TURNS = FairSemaphore(_SMALL_AT_ONCE)
_MEDIUM = ThreadPoolExecutor(_MEDIUM_AT_ONCE, "medium-requests")
_LARGE = ThreadPoolExecutor(1, "large-requests")
_CATCH_UP_SECONDS = 0.02

T = TypeVar("T")
Args = TypeVarTuple("Args")


class Intake:
    """Owns the queues in which medium and large bodies wait to be parsed.

    A body is cheap while it waits as bytes. Parsed, it may be a million objects, and the garbage collector
    holds the GIL while it looks through them all. So only a few are parsed at a time.
    """

    def __init__(self, ready: Callable[[], Awaitable[object]]) -> None:
        """`ready` waits until the model's files have been read."""
        self._ready = ready
        self._medium = FairSemaphore(_MEDIUM_AT_ONCE)
        self._large = FairSemaphore()

    @contextlib.asynccontextmanager
    async def slot(self, size: int) -> AsyncIterator[None]:
        """A body of `size` bytes is parsed and tokenized inside the `with`."""
        if size > _SMALL_BYTES:
            # A download may take minutes, for which no body may hold a slot or keep the collector off.
            await self._ready()
        if size <= _LARGE_BYTES:
            async with self._medium if size > _SMALL_BYTES else contextlib.nullcontext():
                yield
            return
        await self._large.acquire()
        # The collector waits until a little after the slot, by when a refused request's objects are gone.
        gc.disable()
        try:
            yield
        finally:
            asyncio.get_running_loop().call_later(_CATCH_UP_SECONDS, self._release_large)

    def _release_large(self) -> None:
        gc.enable()
        self._large.release()


async def in_thread(size: int, work: Callable[[*Args], T], *args: *Args) -> T:
    """Runs a step on `size` bytes of a request in one of the threads for that size."""
    run = asyncio.get_running_loop().run_in_executor
    if size > _LARGE_BYTES:
        return await run(_LARGE, _after_a_pause, partial(work, *args))
    if size > _SMALL_BYTES:
        return await run(_MEDIUM, work, *args)
    async with _SMALL_TURNS:
        return await run(None, work, *args)


async def in_thread_unless_small(size: int, work: Callable[[*Args], T], *args: *Args) -> T:
    """For a step that takes a small request less time than the way to a thread and back."""
    return await in_thread(size, work, *args) if size > _SMALL_BYTES else work(*args)


async def parsed(shape: type[B], content: bytes) -> B:
    """Decoding and validating are two steps, because each may hold the GIL for long."""
    fields = await in_thread_unless_small(len(content), json_object, content)
    return await in_thread_unless_small(len(content), validate, shape, fields)


def _after_a_pause(work: Callable[[], T]) -> T:
    """A large step may hold the GIL for a tenth of a second at a time. Streams catch up between two."""
    time.sleep(_CATCH_UP_SECONDS)
    return work()


@contextlib.asynccontextmanager
async def while_connected(receive: Receive) -> AsyncIterator[threading.Event]:
    """Ends the `with` by `ClientDisconnect` when the client leaves. The body must have been read.

    The event is set at the end of the `with`, which tells a thread that nobody waits for it any more.
    """
    left = threading.Event()

    async def expire_on_disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        deadline.reschedule(0)

    try:
        async with asyncio.timeout(None) as deadline:
            watching = asyncio.create_task(expire_on_disconnect())
            try:
                yield left
            finally:
                left.set()
                watching.cancel()
    except TimeoutError:
        if deadline.expired():
            raise ClientDisconnect from None
        raise
