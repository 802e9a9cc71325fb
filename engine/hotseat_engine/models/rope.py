"""Turns a config's `rope_parameters` into the frequencies of the rotary embedding."""

import math
from typing import Any

import msgspec

from hotseat_engine.errors import Unservable


class Rope(msgspec.Struct, frozen=True):
    """A rotary embedding. It may have fewer pairs than a head has, and then rotates only the head's start."""

    # The angle by which each pair of numbers rotates from one position to the next.
    frequencies: tuple[float, ...]


def rope_from(parameters: dict[str, Any], head_dim: int) -> Rope:
    kind = parameters.get("rope_type", "default")
    rotated = int(head_dim * parameters.get("partial_rotary_factor", 1.0)) // 2 * 2
    # The proportional kind pairs up the whole head, and does not rotate its slowest pairs.
    width = head_dim if kind == "proportional" else rotated
    plain = [parameters["rope_theta"] ** (-i / width) if i < rotated else 0.0 for i in range(0, width, 2)]
    if kind == "default":
        return Rope(tuple(plain))
    if kind in ("linear", "proportional"):
        return Rope(tuple(frequency / parameters.get("factor", 1.0) for frequency in plain))
    if kind == "llama3":
        return Rope(tuple(_llama3(frequency, parameters) for frequency in plain))
    raise Unservable(
        "UnsupportedArchitecture",
        f"rope_type {kind} is not supported; default, linear, llama3 and proportional are",
    )


def _llama3(frequency: float, parameters: dict[str, Any]) -> float:
    """Lowers the frequencies that make few rotations within the trained context, and keeps the others."""
    rotations = parameters["original_max_position_embeddings"] * frequency / math.tau
    low, high = parameters["low_freq_factor"], parameters["high_freq_factor"]
    kept = float(rotations > high) if high == low else min(max((rotations - low) / (high - low), 0.0), 1.0)
    return float(frequency * (kept + (1 - kept) / parameters["factor"]))
