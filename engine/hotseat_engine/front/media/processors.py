"""Resizes and cuts a picture with transformers' processor for the model, and says how a prompt shows it.

The processors' last steps, normalizing and cutting into patches, are left to the tower. So a tile is plain
8-bit RGB, which takes a quarter or an eighth of the memory of `pixel_values`.
"""

import hashlib
import logging
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import transformers
from numpy.typing import NDArray

from hotseat_engine.checkpoint.inspect import Checkpoint
from hotseat_engine.checkpoint.pretrained import processor_template_in
from hotseat_engine.config.media_flags import TileRoom
from hotseat_engine.errors import Unservable
from hotseat_engine.front.media.urls import BadImage
from hotseat_engine.front.requests.request import ImageMarker
from hotseat_engine.front.tokenizer import Tokenizer
from hotseat_engine.ipc.messages import Pixels, Tile
from hotseat_engine.models.towers.spec import TowerSpec

if TYPE_CHECKING:
    from PIL.Image import Image

log = logging.getLogger(__name__)

# Each tile as [height, width, 3], and the text that stands for the picture.
_Cut = tuple[list[NDArray[Any]], str]


@dataclass(frozen=True)
class Picture:
    """An image as the model takes it."""

    # They have no place in a prompt yet, so each `start` is 0.
    tiles: tuple[Tile, ...]
    # What replaces the template's placeholder. It has the image token once for each tile.
    text: str

    @property
    def size(self) -> int:
        return sum(len(tile.pixels.data) for tile in self.tiles)

    @property
    def tokens(self) -> int:
        return sum(tile.rows * tile.columns for tile in self.tiles)


class ImageProcessor(ABC):
    """One family's way with images. It never changes, so all requests and threads share it."""

    # The name of transformers' class.
    _CLASS: ClassVar[str]

    def __init__(self, folder: Path, tower: TowerSpec, tokenizer: Tokenizer) -> None:
        self._processor: Any = getattr(transformers, self._CLASS).from_pretrained(folder)
        self._tower = tower
        self._tokenizer = tokenizer
        self.room = TileRoom.of(tower.output_size)
        # The token whose places the tower's features take.
        self.token = tokenizer.name_of(tower.token)
        for name in (self.token, self.marker.placeholder):
            if tokenizer.marker_id(name) is None:
                raise ValueError(f"its tokenizer lacks the token for images, {name or tower.token}")
        self._mean, self._std = _normalization(self._processor)

    @property
    def marker(self) -> ImageMarker:
        return ImageMarker(self.token, self.token)

    @abstractmethod
    def tile_pixels(self, width: int, height: int) -> int:
        """The most pixels that the tiles of a picture of this size have, whichever way it is turned."""

    def picture_of(self, image: "Image") -> Picture:
        try:
            arrays, text = self._cut(image)
            return Picture(tuple(map(self._tile, arrays)), text)
        except ValueError as error:
            raise BadImage(
                f"this model cannot take {image.width} by {image.height} pixels: {error}"
            ) from None

    @abstractmethod
    def _cut(self, image: "Image") -> _Cut: ...

    def _run(self, image: "Image", **settings: Any) -> Any:
        return self._processor([image], do_rescale=False, do_normalize=False, **settings)

    def _tile(self, array: NDArray[Any]) -> Tile:
        height, width, _ = array.shape
        rows, columns = self._tower.grid(height, width)
        data = np.ascontiguousarray(array, np.uint8).tobytes()
        digest = hashlib.sha256(repr((height, width, self._mean, self._std)).encode())
        digest.update(data)
        return Tile(digest.digest(), 0, rows, columns, Pixels(data, height, width, self._mean, self._std))


class _Qwen(ImageProcessor):
    """One tile of about the picture's own size, unless that is more than the tower's footprint counts."""

    _CLASS = "Qwen2VLImageProcessorPil"

    @property
    def marker(self) -> ImageMarker:
        return ImageMarker(self.token, f"<|vision_start|>{self.token}<|vision_end|>")

    @property
    def _size(self) -> dict[str, int]:
        size = self._processor.size
        most = min(size["longest_edge"], self._tower.max_pixels)
        return {"shortest_edge": min(size["shortest_edge"], most), "longest_edge": most}

    def tile_pixels(self, width: int, height: int) -> int:
        try:
            patches = self._processor.get_number_of_image_patches(height, width, {"size": self._size})
        except ValueError as error:
            raise BadImage(f"this model cannot take {width} by {height} pixels: {error}") from None
        return int(patches * self._processor.patch_size**2)

    def _cut(self, image: "Image") -> _Cut:
        # Patches that are as large as a token's square give the same size, and are simple to join again.
        side = self._processor.patch_size * self._processor.merge_size
        made = self._run(image, size=self._size, patch_size=side, merge_size=1, temporal_patch_size=1)
        _, rows, columns = made["image_grid_thw"][0]
        patches = made["pixel_values"].astype(np.uint8).reshape(rows, columns, 3, side, side)
        return [patches.transpose(0, 3, 1, 4, 2).reshape(rows * side, columns * side, 3)], self.token


class _Gemma3(ImageProcessor):
    """One square tile. As in transformers' `Gemma3Processor`, there is no pan and scan."""

    _CLASS = "Gemma3ImageProcessorPil"

    @property
    def marker(self) -> ImageMarker:
        opener = self._tokenizer.named_token("boi_token") or "<start_of_image>"
        return ImageMarker(opener, opener)

    def tile_pixels(self, width: int, height: int) -> int:
        return int(self._processor.size["height"] * self._processor.size["width"])

    def _cut(self, image: "Image") -> _Cut:
        (tile,) = self._run(image, do_pan_and_scan=False)["pixel_values"]
        closer = self._tokenizer.named_token("eoi_token") or "<end_of_image>"
        return [tile.transpose(1, 2, 0)], f"\n\n{self.marker.placeholder}{self.token}{closer}\n\n"


class _Gemma4(ImageProcessor):
    """One tile of the picture's shape, as large as its budget of tokens allows."""

    _CLASS = "Gemma4ImageProcessorPil"

    def tile_pixels(self, width: int, height: int) -> int:
        processor = self._processor
        return int(processor.max_soft_tokens * (processor.patch_size * processor.pooling_kernel_size) ** 2)

    def _cut(self, image: "Image") -> _Cut:
        made, side = self._run(image), self._processor.patch_size
        columns, rows = made["image_position_ids"][0].max(axis=0) + 1
        patches = made["pixel_values"][0, : rows * columns].reshape(rows, columns, side, side, 3)
        opener = self._tokenizer.named_token("boi_token") or "<|image>"
        closer = self._tokenizer.named_token("eoi_token") or "<image|>"
        return [patches.swapaxes(1, 2).reshape(rows * side, columns * side, 3)], opener + self.token + closer


class _Idefics3(ImageProcessor):
    """A grid of square tiles, each named by its place, and then one tile of the whole picture."""

    _CLASS = "Idefics3ImageProcessorPil"
    _AROUND = "<fake_token_around_image>"

    def tile_pixels(self, width: int, height: int) -> int:
        processor = self._processor
        tiles, _, _ = processor.get_number_of_image_patches(height, width)
        return int(max(tiles, 1) * processor.max_image_size["longest_edge"] ** 2)

    def _cut(self, image: "Image") -> _Cut:
        made = self._run(image, do_pad=False, return_row_col_info=True)
        rows, columns = range(1, made["rows"][0][0] + 1), range(1, made["cols"][0][0] + 1)
        lines = ["".join(f"{self._AROUND}<row_{y}_col_{x}>{self.token}" for x in columns) for y in rows]
        grid = "\n".join(lines) + "\n\n" if lines else ""
        text = f"{grid}{self._AROUND}<global-img>{self.token}{self._AROUND}"
        return [tile.transpose(1, 2, 0) for tile in made["pixel_values"][0]], text


# By the `model_type` of their config.
_PROCESSORS: dict[str, type[ImageProcessor]] = {
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _Qwen),
    "gemma3": _Gemma3,
    **dict.fromkeys(("gemma4", "gemma4_unified"), _Gemma4),
    **dict.fromkeys(("idefics3", "smolvlm"), _Idefics3),
}


def image_processor_of(checkpoint: Checkpoint, folder: Path, tokenizer: Tokenizer) -> ImageProcessor | str:
    """The model's processor, or why it takes no images. Such a model still serves text."""
    if (tower := checkpoint.spec.tower) is None:
        return checkpoint.no_images or "it has no vision tower"
    try:
        return _PROCESSORS[checkpoint.architecture](folder, tower, tokenizer)
    except (AttributeError, ImportError, OSError, TypeError, ValueError) as error:
        log.warning("the model takes no images, since its image processor cannot be loaded: %s", error)
        return f"its image processor cannot be loaded: {error}"[:400]


def preferred_template(checkpoint: Checkpoint, folder: Path) -> str | None:
    """Idefics3 was trained with its processor's chat template, and its tokenizer may still have a Llama's."""
    if _PROCESSORS.get(checkpoint.architecture) is not _Idefics3:
        return None
    try:
        return processor_template_in(folder)
    except (AttributeError, OSError, ValueError) as error:
        raise Unservable("InvalidModel", f"cannot read the chat template in {folder}: {error}") from error


def _normalization(processor: Any) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Each channel's mean and deviation, for pixels on the scale from 0 to 1."""
    scale = 255 * (processor.rescale_factor if processor.do_rescale else 1)
    given = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    mean, std = (tuple((np.broadcast_to(each, 3) / scale).tolist()) for each in given)
    return mean, std
