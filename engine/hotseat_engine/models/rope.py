"""Turns a config's `rope_parameters` into the frequencies of the rotary embedding."""

import math
from typing import Any

import msgspec

from hotseat_engine.errors import Unservable


class Rope(msgspec.Struct, frozen=True):
    """A rotary embedding. It may have fewer pairs than a head has, and then rotates only the head's start."""

    # The angle by which each pair of numbers rotates from one position to the next.
    frequencies: tuple[float, ...]
    # The rotated numbers of queries and keys are multiplied by this.
    magnitude: float = 1.0
    # The positions that the scaling stretches the trained context to, which may be more than the config's.
    context: int = 0
    # LongRoPE rotates all positions of a sequence by `long_frequencies`, once it has over `switch` tokens.
    switch: int = 0
    long_frequencies: tuple[float, ...] = ()
    # With M-RoPE a token has a time, a row and a column, and the pairs take turns to follow each. These are
    # how many follow the row, and the column. All others follow the time.
    sections: tuple[int, int] | None = None


def rope_from(parameters: dict[str, Any], head_dim: int, max_positions: int = 0) -> Rope:
    """`max_positions` is the config's, which implies the factor of a scaling that states none."""
    rope = _scaled(parameters, head_dim, max_positions)
    if sections := parameters.get("mrope_section"):
        return msgspec.structs.replace(rope, sections=(int(sections[1]), int(sections[2])))
    return rope


def _scaled(parameters: dict[str, Any], head_dim: int, max_positions: int) -> Rope:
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
    if kind == "yarn":
        return _yarn(plain, parameters, _factor(parameters, max_positions))
    if kind == "longrope":
        return _longrope(plain, parameters, _factor(parameters, max_positions))
    raise Unservable(
        "UnsupportedArchitecture",
        f"rope_type {kind} is not supported; default, linear, llama3, proportional, yarn and longrope are",
    )


def _llama3(frequency: float, parameters: dict[str, Any]) -> float:
    """Lowers the frequencies that make few rotations within the trained context, and keeps the others."""
    rotations = parameters["original_max_position_embeddings"] * frequency / math.tau
    low, high = parameters["low_freq_factor"], parameters["high_freq_factor"]
    kept = float(rotations > high) if high == low else min(max((rotations - low) / (high - low), 0.0), 1.0)
    return float(frequency * (kept + (1 - kept) / parameters["factor"]))


def _factor(parameters: dict[str, Any], max_positions: int) -> float:
    stated = parameters.get("factor")
    factor = max_positions / parameters["original_max_position_embeddings"] if stated is None else stated
    if not 0 < factor < math.inf:
        raise ValueError(f"the factor of its RoPE scaling is {factor}, and must be a number above 0")
    return float(factor)


def _yarn(plain: list[float], parameters: dict[str, Any], factor: float) -> Rope:
    """Keeps the fast pairs, slows the slow ones by `factor`, and blends those between by their index."""
    trained = parameters["original_max_position_embeddings"]

    def pair_with(rotations: float) -> float:
        """The index of the pair that turns this often within the trained context."""
        return len(plain) * math.log(trained / (rotations * math.tau), parameters["rope_theta"])

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first, last = pair_with(parameters.get("beta_fast") or 32), pair_with(parameters.get("beta_slow") or 1)
    if parameters.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(plain) - 1)
    slowed = (min(max((pair - first) / (last - first or 0.001), 0), 1) for pair in range(len(plain)))
    frequencies = (own * (1 - share + share / factor) for own, share in zip(plain, slowed, strict=True))
    if (magnitude := parameters.get("attention_factor")) is None:
        above, below = parameters.get("mscale"), parameters.get("mscale_all_dim")
        magnitude = gain(above) / gain(below) if above and below else gain(1)
    return Rope(tuple(frequencies), float(magnitude), round(trained * factor))


def _longrope(plain: list[float], parameters: dict[str, Any], factor: float) -> Rope:
    """Slows each pair by its own factor, from one list within the trained context and another beyond it."""
    trained = parameters["original_max_position_embeddings"]

    def slowed(key: str) -> tuple[float, ...]:
        if len(factors := parameters[key]) != len(plain):
            raise ValueError(f"{key} has {len(factors)} numbers, and a head rotates {len(plain)} pairs")
        return tuple(frequency / by for frequency, by in zip(plain, factors, strict=True))

    if (magnitude := parameters.get("attention_factor")) is None:
        magnitude = math.sqrt(1 + math.log(max(factor, 1), trained))
    return Rope(
        slowed("short_factor"), float(magnitude), switch=trained, long_frequencies=slowed("long_factor")
    )
