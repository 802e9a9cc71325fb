"""Head norms, the rotary embedding and the KV write. A program takes one token and a run of its heads."""

import triton
import triton.language as tl
from torch import Tensor

from hotseat_kernels.interface.attention import HeadNorms, Rotation
from hotseat_kernels.triton.kv_numbers import launchable, store_kv

_RUN_ELEMENTS = 1024


@triton.jit
def _rope_write(
    qkv: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    weights: tl.tensor,
    rows: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    kv_scales: tl.tensor,
    eps: tl.float32,
    NORM_VALUES: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    WIDTH: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * RUN + tl.arange(0, RUN)[:, None]
    dims = tl.arange(0, WIDTH)[None, :]
    real = (head < HEADS + 2 * KV_HEADS) & (dims < DIM)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS

    # For each number in `x`, `y` holds the other number of its rotary pair.
    rotates = real & ~is_value & (dims < 2 * PAIRS)
    partners = tl.where(dims < PAIRS, dims + PAIRS, dims - PAIRS)
    source = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * DIM
    x = tl.load(source + dims, real, 0.0).to(tl.float32)
    y = tl.load(source + partners, rotates, 0.0).to(tl.float32)
    if weights is not None:
        factor = tl.rsqrt(tl.sum(x * x, 1) / DIM + eps)[:, None]
        if not NORM_VALUES:
            factor = tl.where(is_value, 1.0, factor)
        own = weights + tl.where(is_query, 0, DIM)
        x *= factor * tl.load(own + dims, real & ~is_value, 1.0).to(tl.float32)
        y *= factor * tl.load(own + partners, rotates, 1.0).to(tl.float32)
    if cosines is not None:
        angles = token * PAIRS + dims % PAIRS
        cos = tl.load(cosines + angles, dims < 2 * PAIRS, 0.0)
        sin = tl.load(sines + angles, dims < 2 * PAIRS, 0.0)
        x = tl.where(rotates, x * cos + y * tl.where(dims < PAIRS, -sin, sin), x)

    tl.store(queries + (token * HEADS + head) * DIM + dims, x, real & is_query)
    if rows is not None:
        cached = (tl.load(rows + token) * KV_HEADS + head - HEADS) * DIM + dims
        # On their way to fp8, keys and values are first rounded to the activations' type.
        x = x.to(qkv.dtype.element_ty).to(tl.float32)
        if kv_scales is not None:
            x = tl.div_rn(
                x, tl.load(kv_scales + head - HEADS, ~is_query & (head < HEADS + 2 * KV_HEADS), 1.0)
            )
        store_kv(keys + cached, x, real & ~is_query & ~is_value)
        store_kv(values + cached - KV_HEADS * DIM, x, real & is_value)


def rope_write(
    qkv: Tensor,
    rotation: Rotation | None,
    norms: HeadNorms | None,
    keys: Tensor,
    values: Tensor,
    rows: Tensor | None,
    kv_scales: Tensor | None = None,
) -> Tensor:
    kv_heads, head_dim = 0 if rows is None else keys.shape[1], keys.shape[2]
    tokens, all_heads = qkv.shape[0], qkv.shape[1] // head_dim
    heads, width = all_heads - 2 * kv_heads, triton.next_power_of_2(head_dim)
    queries = qkv.new_empty(tokens, heads, head_dim)
    cosines, sines = rotation or (None, None)
    weights, eps, norm_values = (norms.weights, norms.eps, norms.values) if norms else (None, 0.0, False)
    run = max(_RUN_ELEMENTS // width, 1)
    # Left to itself, ptxas may spill to stay within 32 registers.
    _rope_write[(tokens, triton.cdiv(all_heads, run))](
        qkv, cosines, sines, weights, rows, queries, launchable(keys), launchable(values), kv_scales,
        eps, norm_values, heads, kv_heads, head_dim, rotation[0].shape[1] if rotation else 0, width, run,
        maxnreg=128,
    )  # fmt: skip
    return queries
