"""Reads what a run of `hotseat-engine size` left, and says when a failed one is worth another try."""

import msgspec

from hotseat_engine.contract import PROTOCOL, Problem, Sizing
from hotseat_operator.api import protocol
from hotseat_shared.backoff import Backoff

_USAGE_STATUS = 2
_TRANSIENT_BACKOFF, _LASTING_BACKOFF = Backoff(10, 900), Backoff(60, 900)


def sizing_from(output: str, complaint: str, status: int) -> Sizing:
    """Reads a run's result. `output` is its JSON if it got that far, and `complaint` its error output."""
    try:
        return protocol.read(output, Sizing)
    except protocol.OtherProtocol as error:
        return Sizing(PROTOCOL, problem=Problem(protocol.MISMATCH, f"cannot understand the engine: {error}"))
    except msgspec.DecodeError:
        last_line = (complaint.strip().splitlines() or [f"it ended with status {status}"])[-1]
        cause = last_line.partition("error: ")[2] if status == _USAGE_STATUS else ""
        if cause:
            return Sizing(PROTOCOL, problem=Problem("InvalidArguments", f"spec.args: {cause}"))
        return Sizing(
            PROTOCOL, problem=Problem("SizingFailed", f"sizing failed: {last_line}", transient=True)
        )


def retry_delay(problem: Problem, failures: int) -> int:
    """Returns the seconds until the next try. Even a lasting problem gets one, as a person may mend it."""
    return int((_TRANSIENT_BACKOFF if problem.transient else _LASTING_BACKOFF).delay(failures))
