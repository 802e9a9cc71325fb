"""Reads what a run of `hotseat-engine size` left, and says when a failed one is worth another try."""

import msgspec

from hotseat_engine.contract import PROTOCOL, Problem, Sizing
from hotseat_operator.api import protocol

_USAGE_STATUS = 2


def sizing_from(output: str, complaint: str, status: int) -> Sizing:
    """`output` is its JSON if it got that far, and `complaint` what else it said."""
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
    """Even a lasting problem is looked at again: a file gets mended, or access granted."""
    return min((10 if problem.transient else 60) << min(failures - 1, 10), 900)
