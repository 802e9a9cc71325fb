"""Reads rows of a checkpoint's quantized matrix in the kernels' layout. No weight changes its value."""

import math
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from hotseat_engine.errors import Unservable
from hotseat_engine.models.formats.quantized.spec import Packing
from hotseat_engine.models.formats.quantized.storage import Storage, StoredTensor
from hotseat_kernels.interface.linear import Quantized

_LARGEST_FP8 = 448.0
# The nibble in which AWQ keeps each of eight consecutive rows.
_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)


class MatrixReader:
    """Reads one matrix, which may be an `expert` of a stack, for a rank that holds `columns` of it.

    It keeps only the columns' groups. `read` gives views of mapped files, so only the pages in use are read.
    """

    def __init__(
        self,
        storage: Storage,
        packing: Packing,
        columns: range,
        stem: str,
        expert: int | None,
        read: Callable[[str], Tensor],
    ) -> None:
        self._storage, self._packing, self._columns = storage, packing, columns
        self._stem, self._expert, self._read = stem, expert, read
        g_idx = self._g_idx()
        # The contents of the packing's tensor `order` or `column_groups`.
        self._shuffle = None
        if packing.shuffle == "order":
            self._shuffle = g_idx.argsort(stable=True).int()
        elif packing.shuffle:
            self._shuffle = g_idx[columns.start : columns.stop].int()
        # The stored group of each of the packing's groups.
        first = 0 if packing.shuffle else columns.start
        self._groups = (first + torch.arange(packing.groups) * packing.group) // storage.block[1]

    def rows(self, rows: Tensor) -> Quantized:
        """Takes the rows' indices, in ascending order."""
        storage, packing = self._storage, self._packing
        if storage.scales:
            codes, scales = self._codes(rows), self._scales(storage.scales, rows)
        else:
            codes, scales = self._quantized_now(rows)
        return Quantized(
            packing.encoding,
            codes,
            scales,
            packing.group,
            zeros=self._zeros(rows) if packing.zeros else None,
            row_scales=self._row_scales(rows) if packing.row_scales else None,
            order=self._shuffle if packing.shuffle == "order" else None,
            column_groups=self._shuffle if packing.shuffle == "column_groups" else None,
        )

    def _tensor(self, stored: StoredTensor) -> Tensor:
        """This matrix's part of a tensor. All the experts of a stack may share one scale."""
        tensor = self._read(self._stem + stored.suffix)
        return tensor if self._expert is None or tensor.numel() == 1 else tensor[self._expert]

    def _by_row(self, tensor: Tensor, *shape: int) -> Tensor:
        """The tensor with the outputs first, where it has `shape` if that is given."""
        if self._storage.transposed:
            return (tensor.reshape(shape[::-1]) if shape else tensor).T
        return tensor.reshape(shape) if shape else tensor.flatten(1)

    @cached_property
    def _stored_codes(self) -> Tensor:
        return self._by_row(self._tensor(self._storage.codes))

    def _codes(self, rows: Tensor) -> Tensor:
        storage, stored, columns = self._storage, self._stored_codes, self._columns
        if storage.awq:
            return _paired(_unpacked_rows(stored[:, columns.start : columns.stop], rows, 4, awq=True))
        # Whole elements of the stored tensor are read, and then cut to the columns.
        per_element = 8 * stored.element_size() // storage.bits
        first, skipped = divmod(columns.start, per_element)
        stored = stored if stored.dtype == torch.int32 else stored.view(torch.uint8)
        codes = _copied(_take(stored[:, first : -(-columns.stop // per_element)], rows)).view(torch.uint8)
        order = self._shuffle if self._packing.shuffle == "order" else None
        if storage.bits == 4 and order is None and not skipped % 2:
            return codes[:, skipped // 2 : (skipped + len(columns)) // 2]
        if storage.bits == 4:
            pairs = codes.short()
            codes = ((pairs | pairs << 4) & 0x0F0F).view(torch.uint8)
        codes = (
            codes[:, skipped : skipped + len(columns)]
            if order is None
            else codes.gather(1, order.long().expand_as(codes))
        )
        if storage.bits == 4:
            return _paired(codes)
        return codes ^ 128 if stored.dtype == torch.int32 else codes

    def _quantized_now(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Rounds plain rows to fp8. A scale follows from its whole row, however the ranks divide that."""
        values = _copied(_take(self._stored_codes, rows)).float()
        scales = values.abs().amax(1, keepdim=True).div_(_LARGEST_FP8).clamp_(min=2**-100)
        if not scales.isfinite().all():
            raise self._corrupt(self._storage.codes, "holds a number that is not finite")
        scales = scales.to(getattr(torch, self._packing.scale_type))
        scaled = values[:, self._columns.start : self._columns.stop].div_(scales.float())
        codes = scaled.clamp_(-_LARGEST_FP8, _LARGEST_FP8).to(torch.float8_e4m3fn)
        return codes.view(torch.uint8), scales.expand(-1, self._packing.groups)

    def _by_group(self, grid: Tensor, rows: Tensor) -> Tensor:
        """Spreads a number for each stored block over the rows and the packing's groups."""
        return grid.index_select(0, rows // self._storage.block[0]).index_select(1, self._groups)

    def _scales(self, stored: StoredTensor, rows: Tensor) -> Tensor:
        grid = self._by_row(self._tensor(stored), *self._storage.grid)
        scales = self._by_group(grid.view(torch.uint8) if grid.element_size() == 1 else grid, rows)
        if stored.dtype == "F8_E4M3":
            scales = scales.view(torch.float8_e4m3fn)
        if scales.dtype == torch.uint8 and self._packing.scale_type != "uint8":
            return torch.exp2(scales.float() - 127)
        return scales.to(getattr(torch, self._packing.scale_type))

    def _zeros(self, rows: Tensor) -> Tensor:
        storage = self._storage
        if not storage.zeros:
            zeros = torch.full((len(rows), self._packing.groups), 2 ** (storage.bits - 1), dtype=torch.uint8)
        elif storage.zeros.dtype == "I8":
            signed = self._by_group(self._by_row(self._tensor(storage.zeros), *storage.grid), rows)
            zeros = signed.view(torch.uint8) + 2 ** (storage.bits - 1)
        else:
            words = self._by_row(self._tensor(storage.zeros)).index_select(1, self._groups)
            if storage.zeros_too_low:
                # Writers subtract from the whole word, so a zero of 0 has borrowed from its neighbour.
                words = words + (0x11111111 if storage.bits == 4 else 0x01010101)
            zeros = _unpacked_rows(words, rows, storage.bits, awq=storage.awq)
        return zeros if storage.bits == 4 else (zeros ^ 128).view(torch.int8)

    def _row_scales(self, rows: Tensor) -> Tensor:
        storage = self._storage
        if not storage.global_scale:
            return torch.ones(len(rows))
        # A stack's gate and up may each have their own.
        scales = self._tensor(storage.global_scale).flatten().float()
        scales = scales[rows * len(scales) // storage.shape[-2]]
        return scales.reciprocal() if storage.global_scale_divides else scales

    def _g_idx(self) -> Tensor:
        storage = self._storage
        in_order = torch.arange(storage.shape[-1]) // storage.block[1]
        if not storage.g_idx or storage.grid[1] == 1:
            return in_order
        g_idx = self._tensor(storage.g_idx).long()
        # compressed-tensors fills one that is not in use with -1.
        if torch.equal(g_idx, in_order) or (g_idx == -1).all():
            return in_order
        if not torch.equal(g_idx.sort().values, in_order):
            raise self._corrupt(storage.g_idx, f"does not put {storage.block[1]} inputs in each group")
        if not storage.shuffled:
            raise Unservable(
                "InvalidModel",
                f"tensor {self._stem}{storage.g_idx.suffix} shuffles the inputs' groups, and the model's "
                "quantization config says that nothing does. Set desc_act to true there.",
            )
        return g_idx

    def _corrupt(self, stored: StoredTensor, fault: str) -> Unservable:
        return Unservable(
            "CorruptWeights", f"tensor {self._stem}{stored.suffix} {fault}. Fetch or make the model again."
        )


def _take(matrix: Tensor, rows: Tensor) -> Tensor:
    """These rows. Evenly spaced ones, which most are, need no copy."""
    first, last = int(rows[0]), int(rows[-1])
    step = math.gcd(*set(rows.diff().tolist())) or 1
    spaced = matrix[first : last + 1 : step]
    return spaced if len(spaced) == len(rows) else matrix.index_select(0, rows)


def _copied(matrix: Tensor) -> Tensor:
    """A contiguous copy. torch transposes tile by tile only if the source has no gaps, so it closes those."""
    compact = matrix.T.contiguous().T if matrix.stride(0) < matrix.stride(1) else matrix
    return compact.clone(memory_format=torch.contiguous_format)


def _paired(nibbles: Tensor) -> Tensor:
    """Puts each two neighbours into one byte. They are read as one int16, which is much faster."""
    pairs = _copied(nibbles).view(torch.int16)
    return (pairs | pairs >> 4).to(torch.uint8)


def _unpacked_rows(words: Tensor, rows: Tensor, bits: int, *, awq: bool) -> Tensor:
    """Some rows, as uint8, of a matrix whose int32 `words` each hold consecutive rows of a column."""
    per_word = 32 // bits
    first, places = int(rows[0]) // per_word, rows % per_word
    shifts = (torch.tensor(_AWQ_NIBBLES)[places] if awq else places) * bits
    # The words are transposed once, so that each row is then read from consecutive ones.
    used = _copied(words[first : int(rows[-1]) // per_word + 1])
    shifted = used.index_select(0, rows // per_word - first).bitwise_right_shift_(shifts.int().unsqueeze(1))
    return shifted.to(torch.uint8).bitwise_and_(2**bits - 1)
