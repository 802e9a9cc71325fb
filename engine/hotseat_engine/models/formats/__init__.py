"""The formats in which a linear layer's matrix can be stored. Read `interface.py` first.

Families and mixers describe their matrices without regard to format. `checkpoint/storages.py` chooses a
model's format from its headers.
"""

from typing import TypeAlias

from hotseat_engine.models.formats.dense.spec import Dense
from hotseat_engine.models.formats.quantized.spec import Quantization

# Every format's spec. msgspec needs them in one type to decode a `ModelSpec`.
Format: TypeAlias = Dense | Quantization
