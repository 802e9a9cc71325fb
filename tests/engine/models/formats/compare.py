"""Compares a quantized checkpoint with the plain one that its format's own reader makes of it."""

from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from hotseat_engine.scheduler.batch import ScheduledChunk
from hotseat_kernels.checks.trials import distance
from tests.engine.tiny import GREEDY, on_ranks, prompts, setup_of

# Small layers that gptqmodel packed. `writers.py` renews them.
SAMPLES = Path(__file__).parent / "samples"
(PROMPT,) = prompts(20)
# Groups of 32 divide every matrix, but not every rank's part of one.
SIZES = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16}
EXPERTS = SIZES | {"moe_intermediate_size": 96, "num_experts": 4, "num_experts_per_tok": 2}
# A cut is a way to shard a model: the number of ranks, and whether each rank holds whole experts.
DENSE_CUTS = ((1, False), (2, False), (4, False))
EXPERT_CUTS = (*DENSE_CUTS, (2, True), (4, True))
FEW_CUTS = ((4, False), (2, True))


def logits(model):
    """Returns the logits after a prefill and after a decode."""
    state = list(range(3, 3 + model.decoder.plan.state_blocks))
    chunks = (
        ScheduledChunk(PROMPT[:-1], 0, [1, 2], GREEDY, state=state),
        ScheduledChunk(PROMPT[-1:], len(PROMPT) - 1, [1, 2], GREEDY, state=state),
    )
    return torch.cat([model.logits([chunk]) for chunk in chunks])


def reference_logits(folder, **options):
    sees = hasattr(AutoConfig.from_pretrained(folder), "vision_config")
    auto = AutoModelForImageTextToText if sees else AutoModelForCausalLM
    with torch.no_grad():
        model = auto.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager", **options)
        return model(torch.tensor([PROMPT]), use_cache=False).logits[0, -2:]


def assert_serves(folder, expected, cuts=DENSE_CUTS, **options):
    for ranks, experts in cuts:
        found = on_ranks(setup_of(folder, ranks=ranks, experts=experts, **options), logits)[0]
        assert distance([found], [expected]) < 1e-4, (ranks, experts)
        assert torch.equal(found.argmax(1), expected.argmax(1))


def encodings(folder, **options):
    """How each piece of each matrix lies in the image, by its name. None stands for plain floats."""
    spec = setup_of(folder, **options).spec
    matrices = {weight.matrix.name: weight.matrix for weight in spec.weights() if weight.matrix}
    return {
        name: [piece.packing and piece.packing.encoding for piece in spec.format.pieces(matrix)]
        for name, matrix in matrices.items()
    }
