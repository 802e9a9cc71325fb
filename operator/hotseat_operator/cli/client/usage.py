"""`hotseat usage`: who has used what, or the traffic as a trace for `hotseat simulate`."""

import asyncio
import csv
import enum
import io
import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Annotated, TypeVar

import msgspec
import typer

from hotseat_operator.api.views.usage import TRACE_PATH, USAGE_PATH, Total, Totals, TracePage
from hotseat_operator.cli.client.target_flags import TargetFlags, with_target_flags
from hotseat_operator.cli.console import fail, note

if TYPE_CHECKING:
    from hotseat_operator.cli.client.targets import Target

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_PART = r"([0-9]{1,9}(?:\.[0-9]{1,9})?) ?([smhdw]) ?"
_COUNTS = ("requests", "failed", "prompt_tokens", "cached_tokens", "output_tokens")

T = TypeVar("T")
Row = dict[str, str | int]
Get = Callable[[str, dict[str, str]], Awaitable[bytes]]


class By(enum.StrEnum):
    KEY = "key"
    MODEL = "model"


class Format(enum.StrEnum):
    TEXT = "text"
    JSON = "json"
    CSV = "csv"


@with_target_flags
def usage(
    flags: TargetFlags,
    since: Annotated[str, typer.Option(help="How far back to go, like 30m, 12h or 7d.")] = "7d",
    by: Annotated[By | None, typer.Option(help="Default: a row for each key and model.")] = None,
    output: Annotated[Format | None, typer.Option("--output", "-o", help="Default: text.")] = None,
    trace: Annotated[bool, typer.Option("--trace", help="Print a CSV of requests, for `simulate`.")] = False,
) -> None:
    """Show the requests and tokens of each key and model. A limited key sees only its own."""
    from hotseat_operator.cli.client.targets import chosen

    if trace and (by or output not in (None, Format.CSV)):
        fail("--trace prints a CSV with a row for each request; leave out --by and --output", status=2)
    query = {"since": str(_seconds(since))}

    async def run(choice: "AbstractAsyncContextManager[Target]") -> None:
        async with choice as target:
            totals = (await _read(target.get, USAGE_PATH, query, Totals)).data
            names = short_names({total.model for total in totals})
            if trace:
                await _print_trace(target.get, query, names)
            else:
                columns = [by.value] if by else ["key", "model"]
                _print([*columns, *_COUNTS], summed(totals, columns, names), output)
        if not totals:
            note(f"there was no request in the last {since}")

    asyncio.run(run(chosen(flags)))


def _seconds(since: str) -> float:
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_PART, since))
    if not (re.fullmatch(f"({_PART})+", since.strip()) and seconds):
        fail(f"--since {since!r} must be a duration above zero, like 30m, 12h, 7d or 1d12h", status=2)
    return seconds


def short_names(models: Collection[str]) -> dict[str, str]:
    """The bare names of the default namespace's models, but for a name that another namespace has too."""
    bases = set(map(_base, models))
    claims = Counter(base.partition("/")[2] for base in bases)
    return {f"default/{name}": name for name, count in claims.items() if count == 1}


def _base(model: str) -> str:
    """An adapter's model, or the model itself."""
    return "/".join(model.split("/")[:2])


def summed(totals: list[Total], columns: list[str], names: Mapping[str, str]) -> list[Row]:
    """A row for each value of the columns, with the most tokens first."""
    sums: defaultdict[tuple[str, ...], Counter[str]] = defaultdict(Counter)
    for total in totals:
        labels = {"key": total.key, "model": names.get(total.model, total.model)}
        sums[tuple(map(labels.__getitem__, columns))].update({name: getattr(total, name) for name in _COUNTS})
    ranked = sorted(sums.items(), key=lambda item: -item[1]["prompt_tokens"] - item[1]["output_tokens"])
    return [{**dict(zip(columns, labels, strict=True)), **counts} for labels, counts in ranked]


def as_text(name: str) -> str:
    """A spreadsheet would run a cell that begins like a formula. An apostrophe before it keeps it text."""
    return f"'{name}" if unicodedata.normalize("NFKC", name).startswith(tuple("=+-@")) else name


def _print(columns: list[str], rows: list[Row], output: Format | None) -> None:
    from pydantic.alias_generators import to_camel
    from rich.console import Console

    from hotseat_operator.cli.tables import add_row, new_table

    if output == Format.JSON:
        print(json.dumps([{to_camel(name): cell for name, cell in row.items()} for row in rows], indent=2))
    elif output == Format.CSV:
        text = io.StringIO()
        # Names are in quotes, so that a spreadsheet that splits at semicolons leaves them whole.
        writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
        writer.writerows([as_text(x) if isinstance(x, str) else x for x in row.values()] for row in rows)
        typer.echo(f"{','.join(columns)}\n{text.getvalue()}".encode(), nl=False)
    else:
        table = new_table(*(column.removesuffix("_tokens").upper() for column in columns))
        for column in table.columns[-len(_COUNTS) :]:
            column.justify = "right"
        for row in rows:
            add_row(table, *(f"{cell:,}" if isinstance(cell, int) else cell for cell in row.values()))
        Console().print(table)


async def _print_trace(get: Get, query: dict[str, str], names: Mapping[str, str]) -> None:
    """An adapter's requests count as its model's, since they take that model's turns."""
    print("time,model,prompt_tokens,output_tokens")
    while query:
        page = await _read(get, TRACE_PATH, query, TracePage)
        for arrival in page.data:
            model = names.get(_base(arrival.model), _base(arrival.model))
            print(f"{arrival.time:.3f},{model},{arrival.prompt_tokens},{arrival.output_tokens}")
        query = {"after": page.after} if page.after else {}


async def _read(get: Get, path: str, query: dict[str, str], shape: type[T]) -> T:
    try:
        return msgspec.json.decode(await get(path, query), type=shape)
    except msgspec.DecodeError:
        fail(f"the answer to {path} is not a Hotseat gateway's; check --url")
