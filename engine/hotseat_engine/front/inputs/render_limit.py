"""Stops a chat template whose client has left, or that has run for too long.

Some published templates take time that grows with the square of the number of messages. A thread cannot be
stopped from outside, so Jinja's sandbox checks as the template reads an attribute or an item.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

from hotseat_engine.front.requests.validation import invalid
from hotseat_engine.front.tokenizer import Tokenizer

# This is the thread's processor time, so a busy machine refuses no more than an idle one.
MOST_SECONDS = 20.0
_READS_PER_CHECK = 1024


class _Stopped(BaseException):
    """It passes the handlers that take any `Exception` for the template's refusal."""


@dataclass
class _Render:
    left: threading.Event
    deadline: float
    reads: int = 0


_current: ContextVar[_Render | None] = ContextVar("render", default=None)


@contextlib.contextmanager
def render_limit(tokenizer: Tokenizer, left: threading.Event, param: str) -> Iterator[None]:
    """Ends the `with` by a `Refusal` if a template still runs when `left` is set, or when its time is up."""
    for sandbox in tokenizer.sandboxes():
        for name in ("getattr", "getitem"):
            setattr(sandbox, name, partial(_checked, getattr(type(sandbox), name), sandbox))
    token = _current.set(_Render(left, time.thread_time() + MOST_SECONDS))
    try:
        yield
    except _Stopped:
        message = f"the chat template takes over {MOST_SECONDS:g} seconds to render them; send fewer messages"
        raise invalid(param, message) from None
    finally:
        _current.reset(token)


def _checked(read: Callable[[Any, Any, Any], Any], sandbox: Any, value: Any, key: Any) -> Any:
    if render := _current.get():
        render.reads += 1
        if not render.reads % _READS_PER_CHECK and (
            render.left.is_set() or time.thread_time() > render.deadline
        ):
            raise _Stopped
    return read(sandbox, value, key)
