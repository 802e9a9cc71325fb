"""Reads a rank's part of a checkpoint as the bytes of its weight image, a few million numbers at a time."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from hotseat_engine.errors import Unservable
from hotseat_engine.models.formats.interface import LinearMethod, Tensors, method_of
from hotseat_engine.models.layout import layout, matrices
from hotseat_engine.models.spec import ModelSpec
from hotseat_engine.models.tensors import ITEM_SIZE, Element, Part, Weight

TORCH_DTYPES: dict[Element, torch.dtype] = {name: getattr(torch, name) for name in ITEM_SIZE}
_RUN_ELEMENTS = 2**23
_OPEN_FILES = 3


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
    if spec.tower:
        yield from _read(image.tower, files, method_of(spec.tower.format))


def views(placed: list[tuple[Weight, int]], memory: Tensor) -> Tensors:
    """Each weight as a view of `memory`, by name."""
    tensors = {
        weight.name: memory.narrow(0, offset, weight.size).view(TORCH_DTYPES[weight.dtype]).view(weight.shape)
        for weight, offset in placed
    }
    return Tensors(tensors, matrices(weight for weight, _ in placed))


def _read(
    placed: list[tuple[Weight, int]], files: Sequence[str], method: LinearMethod
) -> Iterator[tuple[int, Tensor]]:
    stored = _WeightFiles(files)
    yield from _cuts(placed, stored)
    weights = {weight.name: weight for weight, _ in placed}
    offsets = {weight.name: offset for weight, offset in placed}
    for matrix in matrices(weights.values()).values():
        for name, run in method.load(matrix, stored.tensor):
            data = _as_bytes(run, weights[name])
            yield offsets[name], data
            offsets[name] += len(data)


class _WeightFiles:
    """Finds a checkpoint's tensors. It keeps only a few files mapped, since one matrix may span several.

    A file in a subfolder belongs to a stage of a pooling head, and its tensors' names begin with that folder.
    """

    def __init__(self, files: Sequence[str]) -> None:
        self._open: Callable[[str], Any] = lru_cache(_OPEN_FILES)(partial(safe_open, framework="pt"))
        # The file of each tensor, in the order of the files.
        self.file_of: dict[str, str] = {}
        for file in files:
            folder = Path(file).relative_to(Path(files[0]).parent).parent
            prefix = "".join(f"{part}/" for part in folder.parts)
            with _readable(file):
                self.file_of |= {prefix + name: file for name in self._names_in(file)}

    def tensor(self, name: str) -> Tensor:
        """A view of the mapped file."""
        if name not in self.file_of:
            raise Unservable("CorruptWeights", f"the weight files lack the tensor {name}")
        with _readable(self.file_of[name]):
            tensor: Tensor = self._open(self.file_of[name]).get_tensor(name.rpartition("/")[2])
        return tensor

    def _names_in(self, file: str) -> list[str]:
        names: list[str] = self._open(file).keys()
        return names


def _cuts(placed: list[tuple[Weight, int]], stored: _WeightFiles) -> Iterator[tuple[int, Tensor]]:
    """Goes through the files one at a time, and sends each tensor to every place that wants a part of it."""
    places: dict[str, list[tuple[Weight, Part, int]]] = defaultdict(list)
    for weight, offset in placed:
        if weight.constants:
            yield offset, torch.tensor(weight.constants, dtype=TORCH_DTYPES[weight.dtype]).view(torch.uint8)
        for part in weight.parts:
            places[part.source].append((weight, part, offset))
            offset += part.elements * ITEM_SIZE[weight.dtype]
    # A tensor that is missing comes first, and ends the reading.
    missing = [name for name in places if name not in stored.file_of]
    for name in (*missing, *filter(places.__contains__, stored.file_of)):
        tensor = stored.tensor(name)
        for weight, part, offset in places[name]:
            for run in _runs(tensor, part):
                data = _as_bytes(run, weight)
                yield offset, data
                offset += len(data)


def _as_bytes(run: Tensor, weight: Weight) -> Tensor:
    data = run.to(TORCH_DTYPES[weight.dtype]).contiguous().flatten()
    if weight.positive:
        data = data.where(data.isfinite() & (data > 0), 1.0)
    # A single number keeps the stride that it was cut with, and a view as bytes refuses that.
    return (data + weight.plus if weight.plus else data).as_strided((len(data),), (1,)).view(torch.uint8)


def _runs(tensor: Tensor, part: Part) -> Iterator[Tensor]:
    """The part, in runs of bounded size. `tensor` views a mapped file, so only the part's pages are read."""
    taken = tensor.view(part.view or part.stored or (1,))[part.cut]
    if taken.numel():
        yield from _bounded(taken.permute(part.order) if part.order else taken)


def _bounded(tensor: Tensor) -> Iterator[Tensor]:
    if rows := _RUN_ELEMENTS // tensor[0].numel():
        yield from torch.split(tensor, rows)
    else:
        for row in tensor.unbind():
            yield from _bounded(row)


@contextmanager
def _readable(file: str) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, OSError) as error:
        raise Unservable("CorruptWeights", f"cannot read {file}: {error}. Fetch it again.") from error
