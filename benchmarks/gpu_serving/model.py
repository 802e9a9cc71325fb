"""A checkpoint of random weights, which Hotseat and transformers both load."""

import json
import shutil
import sys
from pathlib import Path

from hotseat_engine.models.feed_forward.spec import Mlp
from hotseat_engine.models.layout import layout
from hotseat_engine.models.mixers.attention.spec import Attention
from hotseat_engine.models.spec import ModelSpec
from hotseat_engine.selftest.random_model import write_weights
from hotseat_shared.sizes import format_size
from tests.models import write_tiny_model


def layer_of(spec: ModelSpec) -> tuple[Attention, Mlp]:
    """All layers of these models are alike."""
    layer = spec.layers[0]
    assert isinstance(layer.mixer, Attention) and layer.mlp
    return layer.mixer, layer.mlp


def write_model(parent: Path, spec: ModelSpec) -> Path:
    """A prompt has a token for each byte, and every token has a text. An earlier run's model is reused."""
    folder = parent.resolve() / f"random-{spec.hidden_size}-wide-{len(spec.layers)}-deep"
    if folder.exists():
        return folder
    parent.mkdir(parents=True, exist_ok=True)
    size, free = layout(spec).size, shutil.disk_usage(parent).free
    if size > free:
        sys.exit(
            f"the random model takes {format_size(size)}, and {parent} has {format_size(free)} free. "
            "Set TMPDIR to a folder on a larger disk."
        )
    print(f"writing {format_size(size)} to {folder}", flush=True)
    draft, (attention, mlp) = folder.with_suffix(".draft"), layer_of(spec)
    try:
        write_tiny_model(
            draft,
            dtype=spec.dtype,
            vocab_size=spec.vocab_size,
            hidden_size=spec.hidden_size,
            intermediate_size=mlp.inner,
            num_hidden_layers=len(spec.layers),
            num_attention_heads=attention.heads,
            num_key_value_heads=attention.kv_heads,
            max_position_embeddings=spec.max_positions,
        )
        write_weights(spec, draft)
        tokenizer = json.loads((draft / "tokenizer.json").read_text())
        tokenizer["model"]["vocab"] |= {"<end>": 256} | {f"w{n}": n for n in range(257, spec.vocab_size)}
        (draft / "tokenizer.json").write_text(json.dumps(tokenizer))
        return draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
