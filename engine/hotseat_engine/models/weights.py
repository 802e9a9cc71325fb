"""Reads a rank's part of a checkpoint as the bytes of its weight image, a few million numbers at a time."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from hotseat_engine.errors import Unservable
from hotseat_engine.models.formats.interface import LinearMethod, method_of
from hotseat_engine.models.layout import layout
from hotseat_engine.models.spec import ModelSpec
from hotseat_engine.models.tensors import ITEM_SIZE, Element, Part, Weight

TORCH_DTYPES: dict[Element, torch.dtype] = {name: getattr(torch, name) for name in ITEM_SIZE}
_RUN_ELEMENTS = 2**23


def image_parts(
    spec: ModelSpec, files: Sequence[str], drafter_files: Sequence[str] = ()
) -> Iterator[tuple[int, Tensor]]:
    """Yields offsets in the image, each with the bytes that belong there. The gaps are zeros.

    If there are no `drafter_files`, the drafter's weights are read from the model's files.
    """
    image = layout(spec)
    yield from _read(image.weights, files, method_of(spec.format))
    if spec.drafter:
        yield from _read(image.drafter, drafter_files or files, method_of(spec.drafter.format))


def views(placed: list[tuple[Weight, int]], memory: Tensor) -> dict[str, Tensor]:
    """Each weight as a view of `memory`, by name."""
    return {
        weight.name: memory.narrow(0, offset, weight.size).view(TORCH_DTYPES[weight.dtype]).view(weight.shape)
        for weight, offset in placed
    }


def _read(
    placed: list[tuple[Weight, int]], files: Sequence[str], method: LinearMethod
) -> Iterator[tuple[int, Tensor]]:
    """Goes through the files one at a time, and sends each tensor to every place that wants a part of it."""
    places: dict[str, list[tuple[Weight, Part, int]]] = defaultdict(list)
    for weight, offset in placed:
        if weight.constants:
            yield offset, torch.tensor(weight.constants, dtype=TORCH_DTYPES[weight.dtype]).view(torch.uint8)
        for part in weight.parts:
            places[part.source].append((weight, part, offset))
            offset += part.elements * ITEM_SIZE[weight.dtype]
    for file in files:
        for name, tensor in _tensors(file, set(places)):
            for weight, part, offset in places.pop(name):
                for run in _runs(tensor, part):
                    data = method.repack(weight, run) if weight.repacked else run
                    data = data.to(TORCH_DTYPES[weight.dtype]).contiguous().flatten()
                    yield offset, (data + weight.plus if weight.plus else data).view(torch.uint8)
                    offset += data.nbytes
    if places:
        raise Unservable("CorruptWeights", f"the weight files lack the tensor {next(iter(places))}")


def _runs(tensor: Tensor, part: Part) -> Iterator[Tensor]:
    """The part, in runs of bounded size. `tensor` views a mapped file, so only the part's pages are read."""
    taken = tensor.view(part.view or part.stored)[part.cut]
    if taken.numel():
        yield from _bounded(taken.permute(part.order) if part.order else taken)


def _bounded(tensor: Tensor) -> Iterator[Tensor]:
    if rows := _RUN_ELEMENTS // tensor[0].numel():
        yield from torch.split(tensor, rows)
    else:
        for row in tensor.unbind():
            yield from _bounded(row)


def _tensors(file: str, wanted: set[str]) -> Iterator[tuple[str, Tensor]]:
    try:
        with safe_open(file, framework="pt") as tensors:
            for name in filter(wanted.__contains__, tensors.keys()):
                yield name, tensors.get_tensor(name)
    except (SafetensorError, OSError) as error:
        raise Unservable("CorruptWeights", f"cannot read {file}: {error}. Fetch it again.") from error
