"""Head norms, the rotary embedding and the KV write. A task is a token."""

from dataclasses import replace

import torch
from torch import Tensor

from hotseat_kernels.cpu.language import Code, Pointer, Value
from hotseat_kernels.cpu.launch import Kernel
from hotseat_kernels.interface.attention import HeadNorms, Rotation


def rope_write(
    qkv: Tensor,
    rotation: Rotation | None,
    norms: HeadNorms | None,
    keys: Tensor,
    values: Tensor,
    rows: Tensor | None,
    kv_scales: Tensor | None = None,
) -> Tensor:
    (tokens, width), (_, kv_heads, dim) = qkv.shape, keys.shape
    heads = width // dim - (0 if rows is None else 2 * kv_heads)
    out = qkv.new_empty(tokens, heads, dim)
    _rope_write(
        tokens * width,
        qkv,
        *(rotation or (None, None)),
        norms.weights if norms else None,
        keys,
        values,
        rows,
        kv_scales,
        out,
        tokens,
        heads=heads,
        kv_heads=0 if rows is None else kv_heads,
        dim=dim,
        pairs=rotation[0].shape[1] if rotation else 0,
        eps=norms.eps if norms else 0.0,
        norm_values=bool(norms and norms.values),
    )
    return out


@Kernel
def _rope_write(
    code: Code,
    qkv: Pointer,
    cosines: Pointer | None,
    sines: Pointer | None,
    weights: Pointer | None,
    keys: Pointer,
    values: Pointer,
    rows: Pointer | None,
    kv_scales: Pointer | None,
    out: Pointer,
    tokens: Value,
    *,
    heads: int,
    kv_heads: int,
    dim: int,
    pairs: int,
    eps: float,
    norm_values: bool,
) -> None:
    def normed(x: Value) -> Value:
        return x * ((x * x).sum() / dim + eps).rsqrt()

    def rotate(token: Value, source: Pointer, target: Pointer, count: int, weights_at: int) -> None:
        for at in code.range(0, count * dim, dim):
            head = (source + at).load(dim)
            if weights is not None:
                head = normed(head) * (weights + weights_at).load(dim)
            if cosines is not None and sines is not None:
                cos, sin = ((each + token * pairs).load(pairs) for each in (cosines, sines))
                x, y = head.lanes(range(pairs)), head.lanes(range(pairs, 2 * pairs))
                (target + at).store(x * cos - y * sin)
                (target + at + pairs).store(y * cos + x * sin)
            if still := range(2 * pairs, dim):
                (target + at + still.start).store(head.lanes(still))

    def store(token: Value, source: Pointer, target_keys: Pointer, target_values: Pointer) -> None:
        rotate(token, source, target_keys, kv_heads, dim)
        for at in code.range(0, kv_heads * dim, dim):
            value = (source + kv_heads * dim + at).load(dim)
            (target_values + at).store(normed(value) if norm_values else value)

    # On their way to fp8, a token's keys and values are first rounded to the activations' type.
    staged = replace(code.scratch(2 * kv_heads * dim), dtype=qkv.dtype)
    for token in code.tasks(tokens):
        own = qkv + token * ((heads + 2 * kv_heads) * dim)
        rotate(token, own, out + token * (heads * dim), heads, 0)
        if rows is not None:
            row = rows[token] * (kv_heads * dim)
            if keys.dtype == torch.float8_e4m3fn:
                store(token, own + heads * dim, staged, staged + kv_heads * dim)
                for first, cache in ((0, keys), (kv_heads, values)):
                    for head in code.range(0, kv_heads):
                        x = (staged + (head + first) * dim).load(dim)
                        (cache + row + head * dim).store(
                            x if kv_scales is None else x / kv_scales[head + first]
                        )
            else:
                store(token, own + heads * dim, keys + row, values + row)
