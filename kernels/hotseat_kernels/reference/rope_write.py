"""Head norms, the rotary embedding and the KV write, in plain torch."""

import torch
from torch import Tensor

from hotseat_kernels.interface import HeadNorms, Rotation


def rope_write(
    qkv: Tensor,
    rotation: Rotation | None,
    norms: HeadNorms | None,
    keys: Tensor,
    values: Tensor,
    rows: Tensor | None,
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
        keys.index_copy_(0, rows, qk[:, heads:])
        values.index_copy_(0, rows, v)
    return qk[:, :heads]
