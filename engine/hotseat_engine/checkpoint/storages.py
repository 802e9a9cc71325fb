"""Tells from a checkpoint's headers how each of a model's matrices is stored, and so gives its format."""

import math
from collections.abc import Iterable, Iterator
from functools import lru_cache

from msgspec.structs import replace

from hotseat_engine.checkpoint.quantization import INSTEAD, METHODS, Declared
from hotseat_engine.checkpoint.sources.interface import Headers
from hotseat_engine.errors import Unservable
from hotseat_engine.models.formats import Format
from hotseat_engine.models.formats.dense.spec import Dense
from hotseat_engine.models.formats.quantized.spec import SCALE_TYPES, Quantization
from hotseat_engine.models.formats.quantized.storage import Encoding, Storage, StoredTensor, stem_of
from hotseat_engine.models.layout import matrices
from hotseat_engine.models.spec import ModelSpec
from hotseat_engine.models.tensors import FLOATS, MatrixSlice, Shape, Shard, Weight

# The writers' names for a matrix's tensors. Each follows its module's name after a dot. Where plain experts
# are stacked in a tensor that is no module's `weight`, it may follow that tensor's name after an underscore.
_NAMES = {
    "codes": ("weight_packed", "qweight", "blocks", "weight"),
    "scales": ("weight_scale", "weight_scale_inv", "scale_inv", "scales", "scale", "qscale_weight"),
    "zeros": ("weight_zero_point", "qzeros"),
    "g_idx": ("weight_g_idx", "g_idx"),
    "global_scale": ("weight_global_scale", "weight_scale_2"),
}
_OF_MODULE = tuple((role, f".{name}") for role, names in _NAMES.items() for name in names)
_OF_STACK = (("codes", ""), *_OF_MODULE, *((role, f"_{suffix[1:]}") for role, suffix in _OF_MODULE))
# Products are of quantized weights and plain activations, so they need none of these.
_UNREAD = (
    r".*[._](input_(global_)?scale|activation_scale|qscale_act|(output|prob|q)_scale|[kv]_bias"
    r"|(input|output|weight|[qkv]|kv|prob)_zero_point|weight_shape)"
)
# Early GPTQ and AWQ writers gave every layer a bias, of zeros if the model has none.
_ADDED_BIASES = r".*\.bias"
# These are small or decide much, and so stay plain when a model is quantized as it loads.
_KEPT_PLAIN = ("head", "router", "output_gate")
_USUAL_BLOCK = (128, 128)
_AGAIN = "Fetch or make the model again."
_Tensors = tuple[tuple[str, StoredTensor], ...]


def codes_of(found: Headers, source: str) -> str | None:
    """The tensor that holds the numbers of the matrix that a plain checkpoint calls `source`."""
    stem = source.removesuffix(".weight")
    names = (stem + suffix for role, suffix in _OF_STACK if role == "codes")
    return next(filter(found.__contains__, names), None)


def with_format(model: str, spec: ModelSpec, found: Headers, declared: Declared | None) -> ModelSpec:
    """Returns the spec with the format that the headers show, which is dense if no matrix is quantized."""
    if not declared:
        return spec
    format = format_of(model, spec.with_shard(Shard()).weights(), found, declared)
    unread = (*spec.naming.unread, _UNREAD, *([_ADDED_BIASES] if declared.method in ("gptq", "awq") else []))
    return replace(spec, format=format, naming=replace(spec.naming, unread=unread))


def format_of(model: str, weights: Iterable[Weight], found: Headers, declared: Declared) -> Format:
    """The format in which the checkpoint holds these weights of a whole model, or of its vision tower."""
    storages: dict[tuple[str, Shape], Storage | None] = {}
    for _, taken in _slices(weights):
        if (key := (taken.source, taken.whole_shape)) not in storages:
            try:
                storages[key] = _storage(_tensors(found, taken), key[1], taken.transposed, declared)
            except Unservable as error:
                message = f"{stem_of(taken)} of model {model} {error}"
                raise Unservable(error.problem.reason, message) from None
    return Quantization.of(storages) if any(storages.values()) else Dense()


def as_asked(
    model: str, spec: ModelSpec, found: Headers, declared: Declared | None, asked: str | None
) -> ModelSpec:
    """Holds a model's format against its config and --quantization, which may make a plain one fp8."""
    if isinstance(spec.format, Quantization):
        assert declared
        all_fp8 = all(storage.encoding == "fp8" for storage in spec.format.storages)
        if not asked or declared.method in METHODS[asked] or (asked == "fp8" and all_fp8):
            return spec
        raise Unservable(
            "InvalidArguments",
            f"quantization (--quantization) is {asked}, and model {model} is already quantized with "
            f"{declared.method}. Leave it out: a quantized checkpoint needs no setting.",
        )
    if declared and declared.has_weights:
        raise Unservable(
            "UnsupportedQuantization",
            f"config.json of model {model} says {declared.method} quantization, but none of its matrices is "
            "stored that way. If its weights are meant to be plain, remove quantization_config.",
        )
    if asked == "fp8":
        return replace(spec, format=_fp8_at_load(spec, found))
    if asked:
        raise Unservable(
            "InvalidArguments",
            f"quantization (--quantization) is {asked}, and model {model} is not quantized. Only fp8 can be "
            f"made as a model loads: use that, or name the model's {METHODS[asked][0]} release.",
        )
    return spec


def _fp8_at_load(spec: ModelSpec, found: Headers) -> Quantization:
    """Takes a plain spec that has been checked against the headers."""
    storages: dict[tuple[str, Shape], Storage | None] = {}
    for name, taken in _slices(spec.with_shard(Shard()).weights()):
        header, shape = found[taken.source], taken.whole_shape
        codes = StoredTensor(taken.source.removeprefix(stem_of(taken)), header.shape, header.dtype)
        storage = Storage(
            shape=shape,
            encoding="fp8",
            codes=codes,
            scales=None,
            block=(1, taken.inputs),
            transposed=taken.transposed,
        )
        storages[taken.source, shape] = None if name.rpartition(".")[2] in _KEPT_PLAIN else storage
    return Quantization.of(storages)


def _slices(weights: Iterable[Weight]) -> Iterator[tuple[str, MatrixSlice]]:
    """What the weights take from the checkpoint, each with the name of its matrix in the image."""
    return ((matrix.name, taken) for matrix in matrices(weights).values() for taken in matrix.slices)


def _tensors(found: Headers, taken: MatrixSlice) -> _Tensors:
    stem = stem_of(taken)
    return tuple(
        (role, StoredTensor(suffix, header.shape, header.dtype))
        for role, suffix in (_OF_STACK if stem == taken.source else _OF_MODULE)
        if (header := found.get(stem + suffix))
    )


@lru_cache(256)
def _storage(tensors: _Tensors, shape: Shape, transposed: bool, declared: Declared) -> Storage | None:
    """None if the matrix is plain or absent. An error's message follows the matrix's name."""
    roles = dict(reversed(tensors))
    codes, scales = roles.get("codes"), roles.get("scales")
    if codes and scales and codes.dtype in FLOATS:
        raise Unservable(
            "UnsupportedQuantization",
            "has scales, but its weights are not compressed. Save the model with save_compressed=True.",
        )
    if not codes or codes.dtype in FLOATS:
        return None
    by_input = codes.suffix == ".qweight"
    needed = {"scales"} | ({"zeros"} if declared.has_zeros and codes.dtype in ("I32", "I8") else set())
    if scales and codes.dtype == "U8" and scales.dtype == "F8_E4M3":
        needed.add("global_scale")
    if missing := sorted(needed - roles.keys()):
        what = missing[0].replace("_", " ")
        raise Unservable("CorruptWeights", f"is stored as {codes.dtype}, and lacks its {what}. {_AGAIN}")
    # Packed experts need not lie as the model's plain ones would.
    for flipped in (True,) if by_input else (transposed, not transposed) if len(shape) == 3 else (False,):
        if storage := _fitted(roles, shape, flipped and codes.suffix != "_blocks", declared):
            if declared.has_g_idx and storage.grid[1] > 1 and not storage.g_idx:
                raise Unservable("CorruptWeights", f"lacks its g_idx, which desc_act needs. {_AGAIN}")
            return storage
    stored = ", ".join(
        f"{each.suffix[1:] or 'weight'} {each.dtype} {list(each.shape)}" for _, each in tensors
    )
    raise Unservable(
        "UnsupportedQuantization",
        f"is stored as {stored}, which is no supported {declared.method} layout of a matrix of "
        f"{list(shape)} under its quantization config. If the files are damaged, fetch them again. {INSTEAD}",
    )


def _fitted(
    roles: dict[str, StoredTensor], shape: Shape, transposed: bool, declared: Declared
) -> Storage | None:
    """The storage, if all of the tensors' types and shapes agree with one."""
    codes, scales, (*stack, outputs, inputs) = roles["codes"], roles["scales"], shape
    awq = declared.method == "awq" and codes.suffix == ".qweight"

    def stored(rows: int, columns: int) -> Shape:
        return (*stack, columns, rows) if transposed else (*stack, rows, columns)

    layouts: dict[tuple[str, Shape], Encoding] = {
        ("F8_E4M3", stored(outputs, inputs)): "fp8",
        ("I8", stored(outputs, inputs)): "int8",
        ("I32", stored(outputs, -(-inputs // 4))): "int8",
        ("I32", stored(outputs, -(-inputs // 8))): "int4",
        ("U8", stored(outputs, inputs // 2)): "fp4",
        ("U8", (*stack, outputs, inputs // 32, 16)): "fp4",
    }
    if awq:
        layouts = {("I32", stored(-(-outputs // 8), inputs)): "int4"}
    encoding = layouts.get((codes.dtype, codes.shape))
    block = _block(_grid(scales.shape, stack, transposed), shape, declared)
    if not encoding or not block or scales.dtype not in SCALE_TYPES:
        return None
    g_idx, global_scale = None if awq else roles.get("g_idx"), roles.get("global_scale")
    storage = Storage(
        shape=shape,
        encoding=encoding,
        codes=codes,
        scales=scales,
        block=block,
        transposed=transposed,
        awq=awq,
        # Some writers give floats a zero point, which is then zero.
        zeros=roles.get("zeros") if encoding in ("int8", "int4") else None,
        zeros_too_low=declared.zeros_too_low,
        g_idx=g_idx,
        shuffled=declared.shuffled and g_idx is not None,
        global_scale=global_scale,
        global_scale_divides=bool(global_scale and "global" in global_scale.suffix),
    )
    if storage.bits == 4 and inputs % 2:
        return None
    if zeros := storage.zeros:
        packed = ("I32", stored(-(-outputs * storage.bits // 32), storage.grid[1]), 1)
        plain = zeros.dtype == "I8" and _grid(zeros.shape, stack, transposed) == storage.grid
        if not plain and (zeros.dtype, zeros.shape, block[0]) != packed:
            return None
    if g_idx and (g_idx.shape != (*stack, inputs) or g_idx.dtype not in ("I32", "I64")):
        return None
    if global_scale and _grid(global_scale.shape, stack, False) not in ((1, 1), (1 + len(stack), 1)):
        return None
    return storage


def _grid(stored: Shape, stack: list[int], transposed: bool) -> Shape | None:
    """The numbers of blocks down and across, from the shape of a tensor with a number for each."""
    if math.prod(stored) == 1:
        return 1, 1
    if list(stored[: len(stack)]) != stack:
        return None
    match stored[len(stack) :]:
        case ():
            return 1, 1
        case (rows,):
            return rows, 1
        case (first, second) | (first, 1, second, 1):
            return (second, first) if transposed else (first, second)
    return None


def _block(grid: Shape | None, shape: Shape, declared: Declared) -> tuple[int, int] | None:
    """The size of a block: a declared one if that gives this grid, or else the one that divides evenly."""
    if not grid or not all(grid):
        return None
    *stack, outputs, inputs = shape
    even = (max(outputs // grid[0], 1), max(inputs // grid[1], 1))
    evenly = [even] if (even[0] * grid[0], even[1] * grid[1]) == (outputs, inputs) else []
    # transformers stacks fp8 experts with the scales that gate and up had apart, whose blocks may be short.
    strict = declared.only_blocks and not (stack and declared.method == "fp8")
    others = () if strict else (*evenly, _USUAL_BLOCK)
    # Several declared sizes may give the grid, and one that divides evenly is then the likeliest.
    for rows, columns in (*sorted(declared.blocks, key=lambda size: size != even), *others):
        if (-(-outputs // rows), -(-inputs // columns)) == grid:
            return rows, min(columns, inputs)
    return None
