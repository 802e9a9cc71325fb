"""Numbers of bytes, as Kubernetes writes them."""

import re
from decimal import Decimal

_UNITS = {"": 1, "k": 10**3, "M": 10**6, "G": 10**9, "T": 10**12}
_UNITS |= {"Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40}
SIZE_PATTERN = r"^([0-9]{1,15}(?:\.[0-9]{1,9})?)([KMGT]i|[kMGT])?$"


def parse_size(text: str) -> int:
    """Reads a Kubernetes quantity such as `900Mi`."""
    match = re.fullmatch(SIZE_PATTERN, text)
    if match is None:
        raise ValueError(f"{text!r} is not a size; write it like 900Mi or 20Gi")
    return int(Decimal(match[1]) * _UNITS[match[2] or ""])


def format_size(size: int) -> str:
    for unit in ("Ti", "Gi", "Mi", "Ki"):
        if size >= _UNITS[unit]:
            return f"{size / _UNITS[unit]:.1f}".removesuffix(".0") + unit
    return str(size)
