"""Reads a trace: a CSV of requests, as a program or a spreadsheet has saved it."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal

COLUMNS = ("time", "model", "prompt_tokens", "output_tokens")
# A row with a value in this optional column is a line of a batch.
_DUE = "due_seconds"
SECONDS_IN = {"s": Decimal(1), "ms": Decimal("1e-3"), "us": Decimal("1e-6"), "ns": Decimal("1e-9")}
# Each column may go by any of these names. Case, spaces and punctuation are ignored.
_NAMES = {
    "time": ("time", "times", "timeseconds", "timestamp", "arrivaltime"),
    "model": ("model", "modelname", "modelid"),
    "prompt_tokens": ("prompttokens", "inputtokens", "contexttokens"),
    "output_tokens": ("outputtokens", "completiontokens", "generatedtokens"),
    _DUE: ("dueseconds",),
}
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,2})?", re.ASCII)
_GROUPED = re.compile(r"[1-9]\d{0,2}([., '\u2019\xa0\u202f])\d{3}(\1\d{3})*", re.ASCII)
# Seconds since 1970 stay below this for three thousand years, and milliseconds have been above it since 1973.
_LATEST = 10**11
_LONGEST_SECONDS = 10 * 366 * 86400
_MOST_TOKENS = 10**8


class Unusable(Exception):
    """The input cannot be simulated. The message says why, and what to do."""


@dataclass(frozen=True, slots=True)
class Request:
    # Seconds since the first request.
    time: float
    model: str
    prompt: int
    output: int
    # For a line of a batch, how many seconds after its time it is due.
    due: float | None = None


def read_trace(data: bytes, time_unit: str = "s") -> list[Request]:
    """Returns the requests in order of time, whatever the order of the rows."""
    rows, notation = [], _Times(SECONDS_IN[time_unit])
    for line, cells in _records(_text(data)):
        try:
            time, model, prompt, output, due = cells
            if re.search(r"[\x00-\x1f\x7f]", model):
                raise ValueError(f"model is {model[:80]!r}, which holds a control character. Remove that.")
            # An engine makes at least one token, if only the one that ends the answer.
            counts = max(_count("prompt_tokens", prompt), 1), max(_count("output_tokens", output), 1)
            name = unicodedata.normalize("NFC", model)
            rows.append((notation.read(time), line, name, *counts, _due_seconds(due)))
        except ValueError as error:
            raise Unusable(f"line {line}: {error}") from None
    if not rows:
        raise Unusable("there is a header, and no request below it")
    rows.sort()
    (first, first_line, *_), (last, last_line, *_) = rows[0], rows[-1]
    if last - first > _LONGEST_SECONDS:
        raise Unusable(
            f"lines {first_line} and {last_line} are {(last - first) / 86400:,.0f} days apart. "
            "Mend their times, or give --time-unit if they are not in seconds."
        )
    return [Request(float(row[0] - first), *row[2:]) for row in rows]


def _text(data: bytes) -> str:
    try:
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise Unusable(f"line {line} is not UTF-8 text. Save the trace as CSV, in UTF-8.") from None


def _records(text: str) -> Iterator[tuple[int, list[str]]]:
    """Yields each row's line number, and its cells in the order of `COLUMNS` and then `_DUE`."""
    lines = io.StringIO(text, newline=None).readlines()
    start, delimiter, header = _header(lines)
    places = [header.index(column) for column in COLUMNS]
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            line, cells = start + reader.line_num, [cell.strip() for cell in row]
            if not any(cells) or (len(cells) <= max(places) and cells[0].startswith(("#", "```"))):
                continue
            if any(cells[len(header) :]):
                raise Unusable(
                    f"line {line}: {delimiter.join(row)!r} has more cells than the header. "
                    f"Put quotes round a value that holds {delimiter!r}."
                )
            picked = [cells[place] if place < len(cells) else "" for place in places]
            if not all(picked):
                column = COLUMNS[picked.index("")]
                raise Unusable(
                    f"line {line}: {delimiter.join(row)[:80]!r} has no {column}. Fill it in, or delete it."
                )
            # Traces that were joined end to end repeat their header.
            if picked[0][0].isdigit() or tuple(map(_column, picked)) != COLUMNS:
                yield line, [*picked, dict(zip(header, cells, strict=False)).get(_DUE, "")]
    except csv.Error as error:
        raise Unusable(f"line {start + reader.line_num}: {error}. Look for a quote left open.") from None


def _header(lines: list[str]) -> tuple[int, str, list[str]]:
    """Finds the first line that names all the columns. Returns its number, delimiter and names."""
    nearest: tuple[int, list[str]] = 0, list(COLUMNS)
    for number, line in enumerate(lines[:100], 1):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
            names = list(map(_column, cells))
            absent = [column for column in COLUMNS if column not in names]
            if not absent:
                if twice := [column for column in _NAMES if names.count(column) > 1]:
                    raise Unusable(f"line {number}: two columns could be {twice[0]}. Rename or delete one.")
                return number, delimiter, names
            if len(absent) < len(nearest[1]):
                nearest = number, absent
    wanted = f"A trace begins with the header {','.join(COLUMNS)}."
    if nearest[0]:
        raise Unusable(f"line {nearest[0]}: the header has no {' or '.join(nearest[1])}. {wanted}")
    raise Unusable(f"{'there is no header' if any(map(str.strip, lines)) else 'it is empty'}. {wanted}")


def _column(name: str) -> str:
    plain = re.sub(r"[\W_]", "", name.lower())
    return next((column for column, names in _NAMES.items() if plain in names), name)


def _count(column: str, text: str) -> int:
    grouped = _GROUPED.fullmatch(text)
    if grouped and re.fullmatch(r"\d+[.,]000", text) and grouped[1] == ".":
        raise ValueError(
            f"{column} is {text!r}, which could be {text[:-4]} or {text[:-4]}000. Write one of these."
        )
    plain = text.replace(grouped[1], "") if grouped else text.replace(",", ".")
    if not _NUMBER.fullmatch(plain) or not 0 <= float(plain) <= _MOST_TOKENS or float(plain) % 1:
        raise ValueError(f"{column} is {text!r}. Write a whole number from 0 to {_MOST_TOKENS}.")
    return int(float(plain))


def _due_seconds(text: str) -> float | None:
    if not text:
        return None
    if _GROUPED.fullmatch(text):
        raise ValueError(f"{_DUE} is {text!r}, which may be in thousands. Write it like 3600 or 3.6.")
    if not _NUMBER.fullmatch(plain := text.replace(",", ".")) or not 0 <= float(plain) <= _LONGEST_SECONDS:
        raise ValueError(f"{_DUE} is {text!r}. Write seconds, like 3600, or leave it empty.")
    return float(plain)


class _Times:
    """Reads a column of times, which must keep to one notation."""

    def __init__(self, unit: Decimal) -> None:
        self._unit = unit
        self._first: tuple[str, str] | None = None

    def read(self, text: str) -> Decimal:
        notation, seconds = self._parse(text)
        self._first = self._first or (notation, text)
        if notation != self._first[0]:
            raise ValueError(f"time is {text!r}, after {self._first[1]!r}. Write all times in one way.")
        return seconds

    def _parse(self, text: str) -> tuple[str, Decimal]:
        if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
            choices = f"{text.replace(',', '.')} or {text.replace(',', '')}"
            raise ValueError(f"time is {text!r}, which could be {choices}. Write one of these.")
        if _NUMBER.fullmatch(number := text.replace(",", ".")):
            if abs(seconds := Decimal(number) * self._unit) >= _LATEST:
                raise ValueError(f"time is {text!r}, which is too large. Give --time-unit ms, us or ns.")
            return "number", seconds
        try:
            moment = datetime.fromisoformat(text)
        except ValueError:
            advice = "Write seconds, like 1234.5, or a date and time, like 2025-01-31T12:00:00.5."
            raise ValueError(f"time is {text!r}. {advice}") from None
        stamp = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        return "zoned date" if moment.tzinfo else "date", Decimal(repr(stamp))
