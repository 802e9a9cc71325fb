"""The error for a model or setting that cannot be served, whose message is written for the user."""

from hotseat_engine.contract import Problem


class Unservable(Exception):
    def __init__(self, reason: str, message: str, *, transient: bool = False) -> None:
        super().__init__(message)
        self.problem = Problem(reason, message, transient)
