"""Reads an adapter's weights, checks them, and lays them out as each rank's slot will hold them.

It blocks, so it runs in a thread. Reading and numpy's arithmetic leave the GIL to the event loop.
"""

import hashlib
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hotseat_engine.checkpoint.adapters.inspect import WEIGHTS, AdapterCheckpoint
from hotseat_engine.checkpoint.adapters.peft_config import CONFIG, INVALID, UNSUPPORTED
from hotseat_engine.checkpoint.tensors import MERGE_ADVICE
from hotseat_engine.errors import Unservable
from hotseat_engine.models.adapters import SlotLayout
from hotseat_engine.models.tensors import DType

_STORED = {"F32": np.float32, "F16": np.float16, "BF16": np.uint16}
# Tables are compared this many numbers at a time.
_RUN = 2**20


@dataclass(frozen=True)
class Packed:
    # The bytes of each rank's slot.
    slots: list[np.ndarray]
    rank: int
    # A hash of what the adapter computes, whatever its source and however many ranks there are.
    digest: str
    commit: str | None
    # A tensor by which it changes the vision tower, if it does.
    tower_tensor: str


class _TensorFile:
    """A safetensors file whose header has been checked. The library reads bfloat16 only with torch."""

    def __init__(self, path: Path) -> None:
        self._path, self._version = path, _version_of(path)
        with path.open("rb") as file:
            self.headers = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            self._start = file.tell()

    def matrix(self, name: str, *shape: int) -> np.ndarray:
        """`shape` is the one that the header had when it was checked."""
        if self.headers.get(name, {}).get("shape") != list(shape):
            raise self._changed()
        return self.numbers(name, 0, math.prod(shape)).reshape(shape)

    def numbers(self, name: str, first: int, count: int) -> np.ndarray:
        """Returns these of a tensor's numbers, as float32."""
        header = self.headers[name]
        stored = np.dtype(_STORED[header["dtype"]])
        offset = self._start + header["data_offsets"][0] + first * stored.itemsize
        read = np.fromfile(self._path, stored, count, offset=offset)
        # A trainer may save into the same folder again, and two checkpoints must not be mixed.
        if len(read) < count or _version_of(self._path) != self._version:
            raise self._changed()
        return (read.astype(np.uint32) << 16).view(np.float32) if stored == np.uint16 else read.astype("f4")

    def is_zero(self, name: str) -> bool:
        header = self.headers[name]
        runs = _runs(math.prod(header["shape"]))
        return header["dtype"] in _STORED and not any(self.numbers(name, *run).any() for run in runs)

    def _changed(self) -> Unservable:
        return Unservable(INVALID, f"{self._path} changed while it was read", transient=True)


def _runs(total: int) -> Iterator[tuple[int, int]]:
    return ((first, min(_RUN, total - first)) for first in range(0, total, _RUN))


def _version_of(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def pack(adapter: AdapterCheckpoint, layouts: list[SlotLayout], model_files: list[str]) -> Packed:
    """`layouts` has one for each rank, and `model_files` are the weights of the adapter's model."""
    file = _TensorFile(adapter.source.fetch([CONFIG, WEIGHTS], lambda done, total: None) / WEIGHTS)
    for copy, original in adapter.copies.items():
        _check_copy(file, copy, original, model_files)
    dtype, digest = layouts[0].spec.dtype, hashlib.blake2b(digest_size=16)
    places = [layout.place(adapter.rank_of) for layout in layouts]
    # The last rank may have fewer of the head's rows. Its slot is as large all the same.
    slots = [np.zeros(max(size for _, size in places), np.uint8) for _ in layouts]
    for slot, (table, _) in zip(slots, places, strict=True):
        _put(slot, 0, np.array(table, np.int64))
    for entry, first_ranks in enumerate(layouts[0].segments):
        if not (update := adapter.updates.get(first_ranks.module)):
            continue
        outputs, inputs = first_ranks.whole
        a, b = file.matrix(update.a, update.rank, inputs), file.matrix(update.b, outputs, update.rank)
        with np.errstate(all="ignore"):
            b *= np.float32(update.scale)
        for part in (first_ranks.module.encode(), a.data, b.data):
            digest.update(part)
        a, b = _converted(update.a, a, dtype), _converted(update.b, b, dtype)
        for layout, slot, (table, _) in zip(layouts, slots, places, strict=True):
            slices, (*_, a_at, b_at) = layout.segments[entry].slices, table[entry]
            rows = [b.reshape(*taken.outputs, -1)[taken.rows].reshape(-1, update.rank) for taken in slices]
            _put(slot, a_at, a[:, slices[0].columns])
            _put(slot, b_at, np.concatenate(rows).T)
    # PEFT starts one half of each update at zero, and training on text alone leaves the tower's so.
    trained = (names[-1] for names in adapter.tower if not any(map(file.is_zero, names)))
    return Packed(slots, adapter.rank, digest.hexdigest(), adapter.source.revision, next(trained, ""))


def _put(slot: np.ndarray, start: int, values: np.ndarray) -> None:
    slot.view(values.dtype)[start : start + values.size] = values.ravel()


def _converted(name: str, values: np.ndarray, dtype: DType) -> np.ndarray:
    """Returns the values in the model's type. numpy has no bfloat16, so those are given as their bits."""
    if not np.isfinite(values).all():
        raise Unservable(INVALID, f"tensor {name} holds NaN or infinity. Use an earlier checkpoint of it.")
    if dtype == "bfloat16":
        bits = values.view(np.uint32)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
    if np.abs(values).max() > np.finfo(dtype).max:
        raise Unservable(INVALID, f"tensor {name} overflows {dtype}. Serve the model in bfloat16 or float32.")
    return values.astype(dtype)


def _check_copy(file: _TensorFile, copy: str, original: str, model_files: list[str]) -> None:
    """PEFT would load a saved embedding or head in place of the model's, so it must be the model's."""
    holders = (each for each in map(_TensorFile, map(Path, model_files)) if original in each.headers)
    model, shape = next(holders, None), file.headers[copy]["shape"]
    if model and model.headers[original]["shape"] == shape and model.headers[original]["dtype"] in _STORED:
        runs = _runs(math.prod(shape))
        # The trainer may have loaded the model in 16 bits.
        if all(
            np.allclose(file.numbers(copy, *run), model.numbers(original, *run), 2**-7, 1e-7) for run in runs
        ):
            return
    raise Unservable(
        UNSUPPORTED,
        f"tensor {copy} differs from the model's {original}, as after training its tokens, "
        f"which is not supported. {MERGE_ADVICE}",
    )
