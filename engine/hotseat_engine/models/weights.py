"""Reads a checkpoint as the bytes of the weight image, a bounded part at a time."""

import math
from collections.abc import Iterator

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from hotseat_engine.errors import Unservable
from hotseat_engine.models.decoder import TORCH_DTYPES
from hotseat_engine.models.spec import ITEM_SIZE, ModelSpec, layout

_PART_ELEMENTS = 2**23


def image_parts(spec: ModelSpec, files: list[str]) -> Iterator[tuple[int, Tensor]]:
    """Yields offsets in the image, each with the bytes that belong there. The gaps are zeros."""
    places: dict[str, int] = {}
    for slot in layout(spec).slots:
        offset = slot.offset
        for name, shape in slot.sources.items():
            places[name] = offset
            offset += math.prod(shape) * ITEM_SIZE[slot.dtype]
        if slot.name == "rope.frequencies" and spec.rope is not None:
            yield offset, torch.tensor(spec.rope.frequencies, dtype=torch.float32).view(torch.uint8)
    for file in files:
        for name, tensor in _tensors(file):
            if name in places:
                offset = places.pop(name)
                for part in torch.split(tensor.flatten(), _PART_ELEMENTS):
                    data = part.to(TORCH_DTYPES[spec.dtype]).view(torch.uint8)
                    yield offset, data
                    offset += len(data)
    if places:
        raise Unservable("CorruptWeights", f"the weight files lack the tensor {next(iter(places))}")


def _tensors(file: str) -> Iterator[tuple[str, Tensor]]:
    try:
        with safe_open(file, framework="pt") as tensors:
            for name in tensors.keys():  # noqa: SIM118
                yield name, tensors.get_tensor(name)
    except (SafetensorError, OSError) as error:
        raise Unservable("CorruptWeights", f"cannot read {file}: {error}. Fetch it again.") from error
