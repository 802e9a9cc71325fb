"""The rotary embedding and the KV write, in plain torch."""

import torch
from torch import Tensor

from hotseat_kernels.interface import Rotation


def rope_write(qkv: Tensor, rotation: Rotation | None, keys: Tensor, values: Tensor, rows: Tensor) -> Tensor:
    _, kv_heads, head_dim = keys.shape
    heads = qkv.view(qkv.shape[0], -1, head_dim)
    qk = heads[:, :-kv_heads]
    if rotation is not None:
        cos, sin = rotation[0].unsqueeze(1), rotation[1].unsqueeze(1)
        x, y = qk.float().chunk(2, dim=2)
        qk = torch.cat((x * cos - y * sin, y * cos + x * sin), dim=2).to(qkv.dtype)
    keys.index_copy_(0, rows, qk[:, -kv_heads:])
    values.index_copy_(0, rows, heads[:, -kv_heads:])
    return qk[:, :-kv_heads]
