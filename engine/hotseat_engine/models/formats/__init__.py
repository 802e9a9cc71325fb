"""The formats in which a linear layer's matrix can be stored. Read `interface.py` first.

A new format is a folder like `dense/`, a member of `Format`, and a case in `format_of`. Families and mixers
describe their matrices without regard to format, so none of them changes.
"""

from typing import Any, TypeAlias

from hotseat_engine.errors import Unservable
from hotseat_engine.models.formats.dense.spec import Dense

# Every format's spec. msgspec needs them in one type to decode a `ModelSpec`.
Format: TypeAlias = Dense


def format_of(model: str, config: dict[str, Any]) -> Format:
    """The format that a model's config.json declares."""
    if not (quantization := config.get("quantization_config")):
        return Dense()
    method = quantization.get("quant_method", "unnamed") if isinstance(quantization, dict) else "unnamed"
    raise Unservable(
        "UnsupportedQuantization",
        f"model {model} uses {method} quantization, which is not supported. "
        "Use its bfloat16, float16 or float32 release.",
    )
