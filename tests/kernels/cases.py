"""The shapes and steps that kernels are compared with their twins on, interpreted or on a GPU."""

import torch

from hotseat_kernels.trials import TOLERANCE, Shapes, Trials, distance
from hotseat_kernels.twins import TWINS

# hidden, inner, heads, kv_heads, head_dim, block_size, block_stride, rotary
SHAPES = {
    "groups of 3": (576, 1536, 6, 2, 64, 16, 96, True),
    "no groups, heads of 80, no rope": (100, 1030, 2, 2, 80, 16, 32, False),
    "one group of 17": (8, 8, 17, 1, 8, 16, 64, True),
}


def assert_match_twins(shape, dtype, device):
    from hotseat_kernels.fused import FUSED

    trials = Trials(Shapes(dtype, *SHAPES[shape]), torch.device(device))
    for name, trial in trials.each().items():
        error = distance(trial(FUSED), trial(TWINS))
        assert error <= TOLERANCE[dtype], (name, error)


def assert_attention_matches(sequences, dtype, device):
    from hotseat_kernels.fused import FUSED

    trial = Trials(Shapes(dtype, 8, 8, 2, 1, 16, 16, 32, True), torch.device(device)).attention(sequences)
    error = distance(trial(FUSED), trial(TWINS))
    assert error <= TOLERANCE[dtype], error


# Each sequence's queries and length.
STEPS = {
    "decodes around a block's and a tile's end": [(1, n) for n in (15, 16, 17, 64, 65)],
    "a decode with several tiles in each split": [(1, 4200)],
    "decodes beside prefills": [(1, 40), (1, 2), (64, 64), (65, 200), (2, 129)],
}
