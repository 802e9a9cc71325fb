"""How threads share a matrix: in parts that shrink, so that a slow thread holds up the others little."""

import torch

from hotseat_kernels.cpu.language import Value

_PER_THREAD = 4


def count_parts() -> int:
    return _PER_THREAD * torch.get_num_threads()


def span(part: Value, parts: Value, size: Value) -> tuple[Value, Value]:
    """Where a part begins and ends, among `size` things."""
    start, stop = (size * (parts * 2 - edge) * edge // (parts * parts) for edge in (part, part + 1))
    return start, stop
