"""Makes a model of any shape on the spot, from random numbers."""

from pathlib import Path

import torch
from safetensors.torch import save_file

from hotseat_engine.contract import DeviceKind
from hotseat_engine.core.setup import Setup
from hotseat_engine.models.decoder import TORCH_DTYPES
from hotseat_engine.models.footprint import estimate
from hotseat_engine.models.rope import rope_from
from hotseat_engine.models.spec import DType, ModelSpec, layout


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
    return ModelSpec(
        dtype=dtype,
        vocab_size=vocab,
        hidden_size=hidden,
        intermediate_size=inner,
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        max_positions=2**17,
        norm_eps=1e-5,
        rope=rope_from({"rope_theta": 1e4}, head_dim),
        tied_embeddings=False,
        attention_scale=head_dim**-0.5,
    )


def write_weights(spec: ModelSpec, folder: Path) -> list[str]:
    """Matrices keep their input's scale, so that activations stay near 1 at any depth."""
    random = torch.Generator().manual_seed(0)
    tensors = {}
    for slot in layout(spec).slots:
        for name, shape in slot.sources.items():
            noise = torch.randn(shape, generator=random)
            values = 1 + noise / 10 if len(shape) == 1 else noise / shape[1] ** 0.5
            tensors[name] = values.to(TORCH_DTYPES[spec.dtype])
    save_file(tensors, folder / "model.safetensors")
    return [str(folder / "model.safetensors")]


def setup_for(
    spec: ModelSpec,
    files: list[str],
    device: str,
    *,
    max_model_len: int,
    max_num_seqs: int,
    max_batch_tokens: int,
) -> Setup:
    """A setup whose grants may reach all that the model can use."""
    kind: DeviceKind = "cpu" if device == "cpu" else "cuda"
    footprint = estimate(
        spec, kind, max_model_len=max_model_len, max_num_seqs=max_num_seqs, max_batch_tokens=max_batch_tokens
    )
    return Setup(spec, files, device, footprint, footprint.maximum, max_batch_tokens)
