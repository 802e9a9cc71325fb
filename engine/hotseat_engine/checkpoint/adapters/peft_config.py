"""Reads a PEFT adapter's config, and refuses each feature that would make it more than plain LoRA."""

import functools
import math
import re
from typing import Annotated, Any, TypeVar

import msgspec

from hotseat_engine.checkpoint.files import read_json
from hotseat_engine.checkpoint.sources.interface import Source
from hotseat_engine.checkpoint.tensors import MERGE_ADVICE
from hotseat_engine.errors import Unservable

CONFIG = "adapter_config.json"
INVALID, UNSUPPORTED = "InvalidAdapter", "UnsupportedAdapter"

_FEATURES = {
    "use_dora": "DoRA",
    "modules_to_save": "whole modules that replace the model's",
    "lora_bias": "a bias in the adapter",
    "target_parameters": "adapters on parameters, such as experts",
    "trainable_token_indices": "trained rows of the embedding",
    "layer_replication": "repeated layers",
    "alora_invocation_tokens": "activated LoRA",
}
# PEFT turns each variant of LoRA on with a setting of this form, so a newer one is caught too.
_VARIANT = re.compile(r"use_.*|.*_config")
_PLAIN = {"use_rslora", "runtime_config", "megatron_config"}
# These only set up an `init_lora_weights`, and stay in the config when PEFT converts it to plain LoRA.
_PLAIN |= {"eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config"}
# The others, such as PiSSA, OLoRA and LoftQ, also change the model's own weights.
_PLAIN_INITS = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")

_Rank = Annotated[int, msgspec.Meta(gt=0)]
T = TypeVar("T")


class LoraConfig(msgspec.Struct, frozen=True):
    """The settings that say what an adapter's matrices mean. Its tensors show which modules it targets."""

    r: _Rank = 8
    lora_alpha: float = 8.0
    use_rslora: bool = False
    rank_pattern: dict[str, _Rank] = {}
    alpha_pattern: dict[str, float] = {}
    ensure_weight_tying: bool = False

    def __post_init__(self) -> None:
        for pattern in (*self.rank_pattern, *self.alpha_pattern):
            try:
                _whole(pattern)
            except re.error as error:
                raise ValueError(f"{pattern!r:.80} is not a regular expression: {error}") from None

    def rank(self, module: str) -> int:
        return _matched(self.rank_pattern, module, self.r)

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        alpha = _matched(self.alpha_pattern, module, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


def lora_config(source: Source) -> LoraConfig:
    if CONFIG not in source.files:
        whole = "; it is a whole model" if "config.json" in source.files else ""
        raise Unservable(INVALID, f"{source.name} has no {CONFIG}{whole}. Name what PEFT has saved.")
    stated = {name: value for name, value in read_json(source, CONFIG).items() if value is not None}
    if feature := _lacking(stated):
        raise Unservable(UNSUPPORTED, f"{CONFIG} sets {feature}, which is not supported. {MERGE_ADVICE}")
    try:
        return msgspec.convert(stated, LoraConfig)
    except msgspec.ValidationError as error:
        raise Unservable(INVALID, f"{CONFIG} is invalid: {error}") from None


def _lacking(stated: dict[str, Any]) -> str | None:
    """Names the first setting that asks for more than plain LoRA."""
    if (kind := stated.get("peft_type", "LORA")) != "LORA":
        return f"peft_type to {kind!s:.80}, and not to LORA"
    if (bias := stated.get("bias", "none")) != "none":
        return f"bias to {bias!s:.80} (trained biases of the model)"
    if (init := stated.get("init_lora_weights")) not in _PLAIN_INITS:
        return f"init_lora_weights to {init!s:.80} (an adapter for changed weights of the model)"
    for name, value in stated.items():
        if value and (name in _FEATURES or (_VARIANT.fullmatch(name) and name not in _PLAIN)):
            return f"{name:.80} ({_FEATURES.get(name, 'a variant of LoRA')})"
    return None


def _matched(patterns: dict[str, T], module: str, default: T) -> T:
    """As in PEFT, the first pattern that matches the end of the module's name counts."""
    return next((value for pattern, value in patterns.items() if _whole(pattern).match(module)), default)


# EVA writes a pattern for each module, and a large model has more of those than `re` keeps compiled.
@functools.lru_cache(maxsize=4096)
def _whole(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(.*\.)?({pattern})$")
