"""Finds a checkpoint's vision tower. A model whose tower cannot be run is still served, as text only."""

from typing import Any

from msgspec.structs import replace

from hotseat_engine.checkpoint.files import read_json
from hotseat_engine.checkpoint.pretrained import config_of
from hotseat_engine.checkpoint.quantization import Declared
from hotseat_engine.checkpoint.sources.interface import Headers, Source
from hotseat_engine.checkpoint.storages import format_of
from hotseat_engine.errors import Unservable, few
from hotseat_engine.models.families import TOWERS
from hotseat_engine.models.layout import stored_for
from hotseat_engine.models.spec import ModelSpec
from hotseat_engine.models.tensors import FLOATS
from hotseat_engine.models.towers.spec import AnyTower, Gemma4Embedder, Gemma4Tower, QwenTower

# The image processor's settings are a section of the first, or else the whole of the second.
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")
# What comes before a tower's names depends on the version of transformers that wrote them.
_ROOTS = ("model.", "", "model.language_model.")
# The largest budget that Gemma 4's processor takes.
_MOST_SOFT_TOKENS = 1120


def with_tower(
    source: Source, config: dict[str, Any], spec: ModelSpec, found: Headers, declared: Declared | None
) -> tuple[ModelSpec, str]:
    """Returns the spec with its tower. If a multimodal model gets none, the text says why."""
    kind = str(config.get("model_type"))
    if not config.get("vision_config"):
        return spec, ""
    if kind not in TOWERS:
        return spec, f"the vision tower of {kind} is not supported"
    try:
        settings = _processor_settings(source)
        tower = _as_stored(source.name, TOWERS[kind](config_of(config)), spec, found, declared)
        tower = replace(tower, max_tokens=_most_tokens(tower, settings))
        # This raises if the settings leave no room for a tile.
        tower.grid(*tower.smallest)
        if tower.token >= spec.vocab_size:
            return spec, f"its token for images, {tower.token}, is outside its vocabulary"
    except Unservable as error:
        return spec, str(error)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        return spec, f"its vision_config or its image processor's settings are invalid: {error}"
    return replace(spec, tower=tower), ""


def _processor_settings(source: Source) -> dict[str, Any]:
    joint, own = PROCESSOR_FILES
    if joint in source.files and (settings := read_json(source, joint).get("image_processor")):
        return dict(settings)
    if own in source.files:
        return read_json(source, own)
    raise Unservable("InvalidModel", f"it lacks {own}, which says how to prepare an image")


def _most_tokens(tower: AnyTower, settings: dict[str, Any]) -> int:
    """The most tokens that the processor makes of one tile. Qwen's is held to the tower's own bound."""
    if isinstance(tower, Gemma4Tower | Gemma4Embedder):
        budget = int(settings.get("max_soft_tokens") or tower.max_tokens)
        return min(budget, _MOST_SOFT_TOKENS, (tower.longest // tower.merge) ** 2)
    if isinstance(tower, QwenTower):
        pixels = settings.get("max_pixels") or (settings.get("size") or {}).get("longest_edge")
        return min(int(pixels or tower.max_pixels) * tower.max_tokens // tower.max_pixels, tower.max_tokens)
    return tower.max_tokens


def _as_stored(
    model: str, spellings: list[AnyTower], spec: ModelSpec, found: Headers, declared: Declared | None
) -> AnyTower:
    """The tower with this checkpoint's names and format, once its tensors have been checked."""

    def tensors_found(tower: AnyTower) -> int:
        return len(stored_for(list(tower.weights(spec)), tower.format).keys() & found.keys())

    tower = max((replace(each, root=root) for each in spellings for root in _ROOTS), key=tensors_found)
    if declared:
        tower = replace(tower, format=format_of(model, tower.weights(spec), found, declared))
    wanted = stored_for(list(tower.weights(spec)), tower.format)
    if missing := sorted(wanted.keys() - found.keys()):
        raise Unservable("CorruptWeights", f"it lacks tensors of its vision tower: {few(missing)}")
    for name, (shape, dtype) in wanted.items():
        header = found[name]
        if header.shape != shape:
            raise Unservable("InvalidModel", f"tensor {name} is {header.shape}, but its config says {shape}")
        if header.dtype not in FLOATS and header.dtype != dtype:
            raise Unservable("UnsupportedQuantization", f"tensor {name} is {header.dtype}, and not a float")
    return tower
