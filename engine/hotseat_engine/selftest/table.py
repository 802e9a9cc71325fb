"""The selftest's table. It is printed a row at a time, so that a crash shows where it was."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    name: str
    result: str
    # None for a figure that has no right value.
    passed: bool | None = None

    def __str__(self) -> str:
        verdict = {True: "ok", False: "FAIL", None: ""}[self.passed]
        return f"{verdict:<5} {self.name:<46} {self.result}"


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.0f} us" if seconds < 1e-3 else f"{seconds * 1e3:.1f} ms"
