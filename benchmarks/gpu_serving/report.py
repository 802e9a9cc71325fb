"""A benchmark's figures and failures. They are saved as they come, so a run that is cut off keeps them."""

import contextlib
import json
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_COLUMNS = ("hotseat", "floor", "transformers")
_SHOWN_AS = {"s": (1e3, "ms"), "tokens/s": (1, "tokens/s")}


class Report:
    def __init__(self, file: Path | None) -> None:
        self._file = file
        self._facts: dict[str, object] = {}
        self._rows: dict[str, dict[str, Any]] = {}
        self.failures: list[str] = []

    def note(self, **facts: object) -> None:
        print(*(f"{name}: {json.dumps(value)}" for name, value in facts.items()), sep="\n", flush=True)
        self._facts |= facts
        self._save()

    def put(self, name: str, unit: str = "s", **columns: float) -> None:
        """Fills some of a row's columns. The others stay null until they are measured."""
        print(
            f"{name}:", *(f"{column} {_shown(value, unit)}" for column, value in columns.items()), flush=True
        )
        self._rows.setdefault(name, {"name": name, "unit": unit} | dict.fromkeys(_COLUMNS)).update(columns)
        self._save()

    def require(self, holds: object, failure: str) -> None:
        """The benchmark goes on either way, since its figures help to find the cause."""
        if not holds and failure not in self.failures:
            self.failures.append(failure)
            self._save()

    @contextlib.contextmanager
    def step(self, name: str) -> Iterator[None]:
        """An error ends this step only."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.require(False, f"{name}: {type(error).__name__}: {str(error).strip()[-500:]}")

    def table(self) -> str:
        lines: list[tuple[str, ...]] = [("", *_COLUMNS)]
        lines += [
            (name, *(_shown(row[column], row["unit"]) for column in _COLUMNS))
            for name, row in self._rows.items()
        ]
        width = max(len(line[0]) for line in lines)
        return "\n".join(
            f"{name:<{width}}" + "".join(f"{cell:>20}" for cell in cells) for name, *cells in lines
        )

    def _save(self) -> None:
        if self._file:
            draft = self._file.with_suffix(".draft")
            whole = self._facts | {"rows": list(self._rows.values()), "failures": self.failures}
            draft.write_text(json.dumps(whole, indent=2))
            draft.replace(self._file)


def _shown(value: float | None, unit: str) -> str:
    factor, name = _SHOWN_AS[unit]
    return "-" if value is None else f"{value * factor:,.1f} {name}"
