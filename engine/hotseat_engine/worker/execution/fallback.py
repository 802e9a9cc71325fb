"""Says why a fast path is not in use."""

import logging

from hotseat_engine.contract import Problem

log = logging.getLogger(__name__)


def fall_back(reason: str, outcome: str, error: Exception) -> Problem:
    log.warning("%s", outcome, exc_info=error)
    return Problem(reason, f"{outcome}: {cause_of(error)}")


def cause_of(error: Exception) -> str:
    """Returns an error's last line, where a compiler puts the cause after a listing of the source."""
    return (str(error).strip() or type(error).__name__).splitlines()[-1][:300]
