"""Reads the body of a request to a model. The front and the gateway both do it here, so that they agree."""

import asyncio
import contextlib
import json
import zlib
from collections.abc import AsyncIterator, Callable
from typing import Any

from pydantic_core import from_json

from hotseat_shared.http.limits import check_size, in_time
from hotseat_shared.http.refusal import Refusal

# Decoding JSON is one call that holds the GIL, and so every stream. Its time follows from the number of
# values, among which numbers are the cheapest.
MAX_VALUES = 2**21
MAX_OBJECTS = 2**19
# The event loop inflates or scans this much of a body at a time.
_STEP_BYTES = 2**17
_LARGE_BYTES = 2**22
_INFLATED = frozenset({"gzip", "x-gzip", "deflate"})
# A name that is in neither set is no compression, and is ignored. Some clients send `utf-8` there.
_UNSUPPORTED = frozenset({"br", "zstd", "compress", "x-compress"})


class BodyReader:
    """Reads bodies without holding up a server's streams. It owns the queue in which large ones finish."""

    def __init__(self) -> None:
        self._large = asyncio.Lock()

    async def read(self, parts: AsyncIterator[bytes], encoding: str, count: Callable[[bytes], None]) -> bytes:
        """Returns the body in UTF-8. `encoding` is its Content-Encoding, and `count` may refuse any part."""
        codings = [
            name for name in encoding.lower().replace(",", " ").split() if name in _INFLATED | _UNSUPPORTED
        ]
        if codings[1:] or _UNSUPPORTED.intersection(codings):
            message = f"Content-Encoding {encoding[:40]} is not supported; use gzip or deflate, or none"
            raise Refusal(415, message)
        kept = []
        async for part in _inflated(_timed(parts)) if codings else _timed(parts):
            count(part)
            kept.append(part)
        # Each value takes a byte at least, so a small body needs no count.
        if (size := sum(map(len, kept))) <= MAX_OBJECTS:
            return _in_utf8(kept)
        # Large bodies that end together would otherwise all be handled in the same passes of the event loop.
        async with self._large if size > _LARGE_BYTES else contextlib.nullcontext():
            body = await asyncio.to_thread(_in_utf8, kept)
            await _check_values(body)
        return body


def json_object(body: bytes) -> dict[str, Any]:
    """This parser bounds the depth, and takes the NaN and Infinity that Python's clients write."""
    try:
        fields = from_json(body, cache_strings=False)
    except ValueError as error:
        raise Refusal(400, f"the body is not a JSON object: {error}") from None
    if not isinstance(fields, dict):
        raise Refusal(400, "the body is not a JSON object")
    return fields


async def _timed(parts: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    while (part := await in_time(anext(parts, None))) is not None:
        if part:
            yield part


async def _inflated(parts: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    inflater, received = None, 0
    async for part in parts:
        check_size(received := received + len(part))
        # The first byte tells gzip's and zlib's wrappers from none, which some clients call deflate too.
        wrapped = part[0] == 0x1F or part[0] & 0xF == zlib.DEFLATED
        inflater = inflater or zlib.decompressobj(32 + zlib.MAX_WBITS if wrapped else -zlib.MAX_WBITS)
        try:
            while inflated := inflater.decompress(part, _STEP_BYTES):
                yield inflated
                part = inflater.unconsumed_tail
                await asyncio.sleep(0)
        except zlib.error as error:
            raise Refusal(400, f"the body is not compressed as its Content-Encoding says: {error}") from None
        if inflater.unused_data:
            raise Refusal(400, "the body goes on after the end of its compressed data")
    if inflater and not inflater.eof:
        raise Refusal(400, "the body ends before its compressed data does")


def _in_utf8(parts: list[bytes]) -> bytes:
    """Joins the parts. A file that was saved on Windows may have a byte order mark, or be in UTF-16."""
    body = b"".join(parts)
    charset = json.detect_encoding(body)
    try:
        return body if charset == "utf-8" else body.decode(charset).encode()
    except UnicodeError as error:
        raise Refusal(400, f"the body is not a JSON object: {error}") from None


async def _check_values(body: bytes) -> None:
    """Counts the punctuation outside of strings, which is much quicker than making the values."""
    values = objects = quotes = 0
    escape = b""
    for start in range(0, len(body), _STEP_BYTES):
        await asyncio.sleep(0)
        piece = (escape + body[start : start + _STEP_BYTES]).replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if piece.endswith(b"\\") else b""
        runs = piece.split(b'"')
        outside = b"".join(runs[quotes % 2 :: 2])
        quotes += len(runs) - 1
        values += outside.count(b",")
        objects += sum(map(outside.count, b"{[:"))
        if values >= MAX_VALUES:
            raise Refusal(413, f"the request has more than {MAX_VALUES} JSON values; send it in parts")
        if objects + quotes // 2 > MAX_OBJECTS:
            raise Refusal(413, f"the request has more than {MAX_OBJECTS} objects, lists, fields and strings")
