"""Head norms, the rotary embedding and the KV write, in plain torch."""

import torch
from torch import Tensor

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
    kv_heads, head_dim = 0 if rows is None else keys.shape[1], keys.shape[2]
    every = qkv.view(qkv.shape[0], -1, head_dim)
    heads = every.shape[1] - 2 * kv_heads
    qk, v = every[:, : heads + kv_heads].float(), every[:, heads + kv_heads :]
    if norms is not None:
        qk = torch.rms_norm(qk, (head_dim,), None, norms.eps)
        qk[:, :heads] *= norms.weights[0]
        qk[:, heads:] *= norms.weights[-1]
        if norms.values:
            v = torch.rms_norm(v, (head_dim,), None, norms.eps)
    if rotation is not None:
        cos, sin, pairs = rotation[0].unsqueeze(1), rotation[1].unsqueeze(1), rotation[0].shape[1]
        x, y, still = qk.split_with_sizes((pairs, pairs, head_dim - 2 * pairs), dim=2)
        qk = torch.cat((x * cos - y * sin, y * cos + x * sin, still), dim=2)
    qk = qk.to(qkv.dtype)
    if rows is not None:
        k_scales, v_scales = (None, None) if kv_scales is None else kv_scales.unbind()
        _store(keys, rows, qk[:, heads:], k_scales)
        _store(values, rows, v, v_scales)
    return qk[:, :heads]


def _store(cache: Tensor, rows: Tensor, x: Tensor, scales: Tensor | None) -> None:
    if cache.dtype == torch.float8_e4m3fn:
        largest = torch.finfo(cache.dtype).max
        x = (x if scales is None else x / scales[:, None]).clamp(-largest, largest).to(cache.dtype)
        # torch copies no rows of fp8.
        cache, x = cache.view(torch.uint8), x.view(torch.uint8)
    cache.index_copy_(0, rows, x)
