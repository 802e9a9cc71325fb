"""The families that the engine runs, by the `model_type` of their config."""

from collections.abc import Callable
from typing import Any

from hotseat_engine.models.granite import granite, granite4
from hotseat_engine.models.llama import llama
from hotseat_engine.models.spec import DType, ModelSpec

FAMILIES: dict[str, Callable[[Any, DType], ModelSpec]] = {
    "llama": llama,
    "granite": granite,
    "granitemoehybrid": granite4,
}
