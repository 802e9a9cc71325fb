"""How often Python looks for garbage: seldom while a command starts, and often once it serves."""

import gc


def collect_seldom() -> None:
    """Modules are never garbage, and scanning them again and again would take a quarter of a start."""
    gc.freeze()
    gc.set_threshold(20_000)


def collect_often() -> None:
    """Each request leaves a few cycles behind, and a server's memory would grow by what they hold."""
    gc.freeze()
    gc.set_threshold(2_000)
