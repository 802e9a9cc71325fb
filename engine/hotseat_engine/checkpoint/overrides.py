"""Merges `--hf-overrides` into the fields of a config.json.

RoPE's settings have an old spelling, `rope_scaling` beside `rope_theta`, and a new one, `rope_parameters`
with the theta inside. An override in either spelling takes effect in a config of either.
"""

from typing import Any

Fields = dict[str, Any]
_SPELLINGS = ("rope_scaling", "rope_parameters")
# The old spelling has these beside the scaling.
_BESIDE = ("rope_theta", "partial_rotary_factor")
# These describe the model itself, and so outlast a change of scaling.
_KEPT = (*_BESIDE, "mrope_section", "mrope_interleaved")
_KIND = ("rope_type", "type")
_OF_THE_WHOLE = {"model_type", "architectures"}


def overridden(config: Fields, overrides: Fields) -> Fields:
    """Objects are merged key by key, and any other value replaces the config's."""
    if isinstance(text := config.get("text_config"), dict):
        # The text model would not see its own settings at the top of a multimodal config.
        # A text_config may leave out any setting that has its default, so its keys do not tell its own.
        own = {key for key in overrides if key in text or not key.endswith("_config")} - _OF_THE_WHOLE
        config = config | {
            "text_config": overridden(text, {key: overrides[key] for key in overrides if key in own})
        }
        overrides = {key: value for key, value in overrides.items() if key not in _SPELLINGS + _BESIDE}
    merged = dict(config)
    for key, value in overrides.items():
        if key not in _SPELLINGS:
            both = isinstance(value, dict) and isinstance(config.get(key), dict)
            merged[key] = overridden(config[key], value) if both else value
    changes = [overrides[key] for key in _SPELLINGS if key in overrides]
    if beside := {key: overrides[key] for key in _BESIDE if key in overrides}:
        changes.insert(0, beside)
    for change in changes:
        stored = merged.pop("rope_scaling", None) or merged.get("rope_parameters") or {}
        new = merged.pop("rope_parameters", None) or _by_layer_type(change)
        merged["rope_parameters" if new else "rope_scaling"] = _rope(stored, change)
    return merged


def _rope(stored: Any, change: Any) -> Any:
    """A change of None turns the scaling off. Anything else that is no object is left to be refused later."""
    change = {"rope_type": "default"} if change is None else change
    if not isinstance(stored, dict) or not isinstance(change, dict):
        return change
    if _by_layer_type(stored) or _by_layer_type(change):
        # As in Gemma 3's old config, settings for no type of layer are those of the full layers.
        stored, change = (
            each if _by_layer_type(each) else {"full_attention": each} for each in (stored, change)
        )
        return stored | {layers: _rope(stored.get(layers, {}), change[layers]) for layers in change}
    if _kind(change) not in (None, _kind(stored)):
        stored = {key: value for key, value in stored.items() if key in _KEPT}
    return {"rope_type": _kind(change) or _kind(stored) or "default"} | stored | change


def _kind(rope: Fields) -> Any:
    return next((rope[key] for key in _KIND if key in rope), None)


def _by_layer_type(rope: Any) -> bool:
    return isinstance(rope, dict) and any(key.endswith("_attention") for key in rope)
