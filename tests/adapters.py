"""A LoRA adapter for the tiny model of `tests.models`, in PEFT's format. Writing it needs no torch."""

import json

import numpy as np
from safetensors.numpy import save_file

TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


def write_tiny_adapter(folder, *, seed=1, rank=4, inner=64, targets=TARGETS, change=None, **config):
    """Each seed gives other answers. `inner` is the model's, and `change` may edit the tensors by name."""
    folder.mkdir(parents=True, exist_ok=True)
    hidden, random = 32, np.random.default_rng(seed)
    settings = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": rank, "lora_alpha": rank}
    (folder / "adapter_config.json").write_text(json.dumps(settings | {"target_modules": targets} | config))
    shapes = {f"self_attn.{name}_proj": (hidden if name in "qo" else hidden // 2, hidden) for name in "qkvo"}
    shapes |= {f"mlp.{name}_proj": (inner, hidden) for name in ("gate", "up")}
    shapes["mlp.down_proj"] = (hidden, inner)
    tensors = {
        f"base_model.model.model.layers.{layer}.{module}.lora_{half}.weight": (
            random.standard_normal(shape, np.float32) * np.float32(shape[1] ** -0.5)
        )
        for layer in range(2)
        for module, (outputs, inputs) in shapes.items()
        if module.endswith(tuple(targets))
        for half, shape in (("A", (rank, inputs)), ("B", (outputs, rank)))
    }
    if change:
        change(tensors)
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder
