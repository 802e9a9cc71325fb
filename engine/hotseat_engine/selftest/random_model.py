"""Makes a model of any shape on the spot, from random numbers."""

import math
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from hotseat_engine.contract import DeviceKind
from hotseat_engine.ipc.worker_setup import WorkerSetup
from hotseat_engine.models.families.llama import ATTENTION, MLP, NAMING, NORMS
from hotseat_engine.models.feed_forward.spec import Mlp
from hotseat_engine.models.footprint import estimate
from hotseat_engine.models.layout import layout, stored_shapes
from hotseat_engine.models.mixers.attention.spec import Attention
from hotseat_engine.models.rope import rope_from
from hotseat_engine.models.spec import ModelSpec
from hotseat_engine.models.stack.spec import PreNorm
from hotseat_engine.models.tensors import DType
from hotseat_engine.models.weights import TORCH_DTYPES

# A large matrix repeats this many numbers. It is prime, so that no two rows are equal.
_PERIOD = 1_048_573


def llama_shaped(
    dtype: DType,
    *,
    vocab: int,
    hidden: int,
    inner: int,
    layers: int,
    heads: int,
    kv_heads: int,
    head_dim: int,
) -> ModelSpec:
    rope = rope_from({"rope_theta": 1e4}, head_dim)
    attention = Attention(
        names=ATTENTION, heads=heads, kv_heads=kv_heads, head_dim=head_dim, scale=head_dim**-0.5, rope=rope
    )
    return ModelSpec(
        dtype=dtype,
        vocab_size=vocab,
        hidden_size=hidden,
        layers=(PreNorm(NORMS, attention, Mlp(MLP, inner)),) * layers,
        max_positions=2**17,
        norm_eps=1e-5,
        tied_embeddings=False,
        naming=NAMING,
    )


def write_weights(spec: ModelSpec, folder: Path) -> list[str]:
    random, dtype = torch.Generator().manual_seed(0), TORCH_DTYPES[spec.dtype]
    tensors = {name: _weight(shape, dtype, random) for name, shape in stored_shapes(spec).items()}
    save_file(tensors, folder / "model.safetensors")
    return [str(folder / "model.safetensors")]


def random_parts(spec: ModelSpec) -> Iterator[tuple[int, Tensor]]:
    """A weight image that needs no checkpoint, and so no disk."""
    random = torch.Generator().manual_seed(0)
    for weight, offset in layout(spec).weights:
        dtype = TORCH_DTYPES[weight.dtype]
        given = torch.tensor(weight.constants, dtype=dtype)
        values = given if weight.constants else _weight(weight.shape, dtype, random)
        yield offset, values.flatten().view(torch.uint8)


def _weight(shape: tuple[int, ...], dtype: torch.dtype, random: torch.Generator) -> Tensor:
    """Random values. A matrix keeps its input's scale, so that activations stay near 1 at any depth."""
    count = math.prod(shape)
    noise = torch.randn(min(count, _PERIOD), generator=random)
    values = 1 + noise / 10 if len(shape) == 1 else noise / shape[-1] ** 0.5
    return values.to(dtype).repeat(-(-count // _PERIOD))[:count].view(shape)


def setup_for(
    spec: ModelSpec,
    files: list[str],
    device: str,
    *,
    max_model_len: int,
    max_num_seqs: int,
    max_batch_tokens: int,
) -> WorkerSetup:
    """A setup whose grants may reach all that the model can use."""
    kind: DeviceKind = "cpu" if device == "cpu" else "cuda"
    footprint = estimate(
        spec, kind, max_model_len=max_model_len, max_num_seqs=max_num_seqs, max_batch_tokens=max_batch_tokens
    )
    return WorkerSetup(spec, files, device, footprint, footprint.maximum, max_batch_tokens)
