"""How often Python looks for garbage: seldom while a command starts, and often once it serves."""

import gc

from hotseat_shared.linux.heap import trim_heap

_OLDEST = 2


def collect_seldom() -> None:
    """Modules are never garbage, and scanning them again and again would take a quarter of a start."""
    gc.freeze()
    gc.set_threshold(20_000)


def collect_often() -> None:
    """Each request leaves a few cycles behind, and a server's memory would grow by what they hold.

    Under load a request lives long enough to reach the oldest generation, so that is scanned often too.
    Python still waits until it has grown by a quarter.
    """
    gc.freeze()
    gc.set_threshold(2_000, 2, 2)
    gc.callbacks.append(_trim_after_full_collection)


def _trim_after_full_collection(phase: str, details: dict[str, int]) -> None:
    """Requests' buffers leave holes between what lives longer, and their pages would stay resident."""
    if phase == "stop" and details["generation"] == _OLDEST:
        trim_heap()
