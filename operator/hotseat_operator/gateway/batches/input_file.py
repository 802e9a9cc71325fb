"""Reads a batch's JSONL file a chunk at a time, and names each bad line by its number."""

import codecs
import hashlib
import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec

from hotseat_shared.http.limits import MAX_BODY_BYTES
from hotseat_shared.http.routes import clean_path
from hotseat_shared.sizes import format_size

MAX_LINES = 50_000
# Reading stops after this many bad lines.
MAX_FAULTS = 100
_MAX_ID_CHARACTERS = 1024
# A short text has an embedding of about this size, and one line may hold thousands of texts.
_EMBEDDING_BYTES, _MOST_TEXTS = 2**13, 2**13
_ONE_A_LINE = "write each request as one JSON object on a line of its own"
# JavaScript writes this for a text that was cut in the middle of an emoji. The parser calls it truncated.
_HALF_CHARACTER = re.compile(r"(?<!\\)\\ud[89ab][0-9a-f]{2}(?!\\ud[c-f])", re.IGNORECASE)


@dataclass(frozen=True)
class Request:
    # Its line in the file, as an editor counts them.
    number: int
    # The id is encoded as JSON, as the results repeat it.
    custom_id: str
    model: str
    body: bytes
    # About the most memory that it and its result will take.
    size: int


@dataclass(frozen=True)
class Fault:
    """Why a batch cannot run, in the fields of OpenAI's `BatchError`."""

    code: str
    message: str
    param: str | None = None
    line: int | None = None

    @classmethod
    def of_line(cls, number: int, code: str, cause: str, param: str | None = None) -> "Fault":
        return cls(code, f"line {number}: {cause}", param, number)


class _Line(msgspec.Struct):
    # A table's ids are often numbers.
    custom_id: str | int | None = None
    method: str | None = None
    url: str | None = None
    body: msgspec.Raw = msgspec.Raw(b"null")


class _Body(msgspec.Struct):
    model: str | None = None
    stream: bool | None = None
    input: msgspec.Raw = msgspec.Raw()


class InputFile:
    """Owns the state of one reading: the unfinished line, the ids so far, and the faults."""

    def __init__(self, endpoint: str) -> None:
        self.faults: list[Fault] = []
        # True once there is no use in reading on.
        self.abandoned = False
        self._endpoint = endpoint
        self._decoder: io.IncrementalNewlineDecoder | None = None
        self._unfinished: list[str] = []
        self._number = 0
        # The line of each id, by the id's digest, so that long ids cost no more memory.
        self._ids: dict[bytes, int] = {}

    def read(self, chunk: bytes) -> list[Request]:
        """The good requests whose lines end in this chunk. An empty chunk is the end of the file."""
        requests = []
        for text in self._lines(chunk):
            if self.abandoned:
                break
            self._number += 1
            # Files that were joined may each have brought a byte order mark.
            if text := text.lstrip("\ufeff").strip():
                parsed = self._parse(text)
                if isinstance(parsed, Request):
                    requests.append(parsed)
                else:
                    self.refuse(parsed)
        if not (chunk or self._ids or self.faults):
            self.refuse(Fault("empty_file", "the file holds no request"))
        return requests

    def refuse(self, fault: Fault) -> None:
        if len(self.faults) < MAX_FAULTS:
            self.faults.append(fault)
        self.abandoned |= len(self.faults) == MAX_FAULTS

    def _lines(self, chunk: bytes) -> Iterator[str]:
        if self._decoder is None:
            charset = codecs.getincrementaldecoder(json.detect_encoding(chunk))("surrogateescape")
            self._decoder = io.IncrementalNewlineDecoder(charset, translate=True)
        try:
            *ended, rest = self._decoder.decode(chunk, final=not chunk).split("\n")
        except UnicodeError:
            self.refuse(self._fatal("invalid_encoding", "the file is not text; save it as UTF-8", line=False))
            return
        for end in ended if chunk else [*ended, rest]:
            yield "".join([*self._unfinished, end])
            self._unfinished.clear()
        self._unfinished.append(rest)
        if sum(map(len, self._unfinished)) > MAX_BODY_BYTES:
            self._number += 1
            self.refuse(self._too_large())

    def _parse(self, text: str) -> Request | Fault:
        if text == "{" or (text.startswith("[") and not (self._ids or self.faults)):
            return self._fatal("invalid_json_line", f"this is JSON, and not JSONL; {_ONE_A_LINE}")
        try:
            data = text.encode()
        except UnicodeError:
            return self._bad("invalid_encoding", "it is not UTF-8; save the file as UTF-8, uncompressed")
        if len(data) > MAX_BODY_BYTES:
            return self._too_large()
        try:
            line = msgspec.json.decode(data, type=_Line)
            return self._check_id(line) or self._check_route(line) or self._request(line)
        except msgspec.ValidationError as error:
            return self._bad("invalid_request", str(error))
        except (ValueError, RecursionError) as error:
            if half := _HALF_CHARACTER.search(text):
                return self._bad("invalid_encoding", f"{half[0]} is only half of a character; remove it")
            return self._bad("invalid_json_line", f"{error}; {_ONE_A_LINE}")

    def _check_id(self, line: _Line) -> Fault | None:
        if line.custom_id in (None, ""):
            cause = 'custom_id is missing; a line is like {"custom_id": "a", "body": {"model": ...}}'
            return self._bad("missing_required_parameter", cause, "custom_id")
        if len(name := str(line.custom_id)) > _MAX_ID_CHARACTERS:
            cause = f"custom_id is longer than {_MAX_ID_CHARACTERS} characters"
            return self._bad("invalid_request", cause, "custom_id")
        first = self._ids.setdefault(hashlib.blake2b(name.encode(), digest_size=16).digest(), self._number)
        if first != self._number:
            cause = f"custom_id {name[:100]!r} is also that of line {first}; each line needs its own"
            return self._bad("duplicate_custom_id", cause, "custom_id")
        if len(self._ids) > MAX_LINES:
            return self._fatal(
                "too_many_tasks", f"a batch holds {MAX_LINES} requests at most; split the file"
            )
        return None

    def _check_route(self, line: _Line) -> Fault | None:
        if line.method and line.method.upper() != "POST":
            return self._bad("invalid_method", f"method is {line.method[:20]!r}, and must be POST", "method")
        if line.url and clean_path(line.url) != self._endpoint:
            cause = f"url is {line.url[:100]!r}, and the batch's endpoint is {self._endpoint}"
            return self._bad("url_mismatch", cause, "url")
        return None

    def _request(self, line: _Line) -> Request | Fault:
        if not (body := bytes(line.body)).startswith(b"{"):
            code = "missing_required_parameter" if body == b"null" else "invalid_request"
            return self._bad(code, "body must be a JSON object, which holds the request", "body")
        try:
            fields = msgspec.json.decode(body, type=_Body)
        except msgspec.ValidationError as error:
            return self._bad("invalid_request", f"in its body: {error}", "body")
        if fields.stream:
            # A result is whole. An engine takes the last value of a name.
            body = body[:-1] + b',"stream":false,"stream_options":null}'
        size = len(body)
        if self._endpoint == "/v1/embeddings":
            # This counts texts, or lists of tokens, closely enough and without decoding them.
            texts = 1 + sum(map(bytes(fields.input).count, (b'",', b"],")))
            size += _EMBEDDING_BYTES * min(texts, _MOST_TEXTS)
        custom_id = msgspec.json.encode(line.custom_id).decode()
        return Request(self._number, custom_id, fields.model or "", body, size)

    def _bad(self, code: str, cause: str, param: str | None = None) -> Fault:
        return Fault.of_line(self._number, code, cause, param)

    def _fatal(self, code: str, cause: str, *, line: bool = True) -> Fault:
        self.abandoned = True
        return self._bad(code, cause) if line else Fault(code, cause)

    def _too_large(self) -> Fault:
        return self._fatal("request_too_large", f"it is longer than {format_size(MAX_BODY_BYTES)}")
