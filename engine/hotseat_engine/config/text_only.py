"""A vision model's two sizes, with its tower and without, and the choice between them on a device.

Earlier releases served most of these models as text only. One that had no room to spare must still run.
"""

import dataclasses
import logging
import os

from msgspec.structs import replace

from hotseat_engine.checkpoint.inspect import Checkpoint
from hotseat_engine.config.adapter_sizing import with_adapters
from hotseat_engine.config.media_flags import DEFAULT_MAX_IMAGES, TileRoom
from hotseat_engine.config.options import Options
from hotseat_engine.config.sizing import model_size
from hotseat_engine.contract import (
    TEXT_ONLY,
    TEXT_ONLY_VARIABLE,
    DeviceKind,
    ModelSize,
    Problem,
    tower_costs_length,
)
from hotseat_shared.sizes import format_size

log = logging.getLogger(__name__)

# No release has served these without images, and they are of little use so.
_ONLY_FOR_IMAGES = ("idefics3", "smolvlm")


def whole_size(checkpoint: Checkpoint, options: Options) -> ModelSize:
    """All that `hotseat-engine size` says. A tower that a flag asks for is never left out."""
    size = with_adapters(model_size(checkpoint, options), checkpoint.spec, options)
    if checkpoint.spec.tower is None:
        return replace(size, image_memory=0)
    optional = options.max_images == DEFAULT_MAX_IMAGES and checkpoint.architecture not in _ONLY_FOR_IMAGES
    text_only = whole_size(_without_tower(checkpoint, ""), options) if optional else None
    return replace(
        size, image_memory=TileRoom.of(checkpoint.spec.hidden_size).host_bytes, text_only=text_only
    )


def tower_if_room(
    checkpoint: Checkpoint, options: Options, room: int, kind: DeviceKind
) -> tuple[Checkpoint, Problem | None]:
    """Returns the model as it is served in `room` bytes, and why that is without its tower, if it is."""
    if checkpoint.spec.tower is None:
        return checkpoint, None
    cause = os.environ.get(TEXT_ONLY_VARIABLE) or _lack_of_room(checkpoint, options, room, kind)
    if not cause:
        return checkpoint, None
    message = f"serving text only, since {cause}. To accept that, pass --language-model-only."
    log.warning("%s", message)
    return _without_tower(checkpoint, cause), Problem(TEXT_ONLY, message)


def _lack_of_room(checkpoint: Checkpoint, options: Options, room: int, kind: DeviceKind) -> str | None:
    size = whole_size(checkpoint, options)
    if size.text_only is None:
        return None
    whole, text = size.on(kind), size.text_only.on(kind)
    if options.max_model_len is None:
        whole, text = whole.shortened(room), text.shortened(room)
    if whole.minimum > room or not whole.max_model_len:
        advice = "lower --max-model-len, or give" if options.max_model_len else "give"
        return (
            f"it has {format_size(room)} on its device, and no room for its vision tower. "
            f"For images, {advice} it more memory"
        )
    if tower_costs_length(whole, text):
        return (
            f"its vision tower would lower its longest request from {text.max_model_len} to "
            f"{whole.max_model_len} tokens. For images, pass --max-model-len {whole.max_model_len}"
        )
    return None


def _without_tower(checkpoint: Checkpoint, cause: str) -> Checkpoint:
    return dataclasses.replace(checkpoint, spec=replace(checkpoint.spec, tower=None), no_images=cause)
