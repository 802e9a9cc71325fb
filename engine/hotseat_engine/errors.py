"""The error for a model or setting that cannot be served, whose message is written for the user."""

from hotseat_engine.contract import Problem


class Unservable(Exception):
    """Carries a `Problem`, so that the command can print it and a report can pass it to the operator."""

    def __init__(self, reason: str, message: str, *, transient: bool = False) -> None:
        super().__init__(message)
        self.problem = Problem(reason, message, transient)


def few(names: list[str]) -> str:
    """Shortens a list of names for a message."""
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
