"""The shapes and steps that kernels are compared with their references on, interpreted or on a GPU."""

import torch

from hotseat_kernels.checks.recurrent import StateShapes
from hotseat_kernels.checks.trials import TOLERANCE, HeadShapes, Trials, distance
from hotseat_kernels.interface.attention import PackedHeads
from hotseat_kernels.reference.kernels import REFERENCE

DECODES, PREFILLS = [(1, 1), (1, 150), (1, 32)], [(70, 90), (3, 3)]


def dense(hidden, inner, shapes, activation="silu"):
    return lambda trials, dtype, device: [
        trials.add_norm(hidden, shapes.norms or dtype),
        trials.norm(hidden, shapes.norms or dtype),
        trials.gate(inner, activation),
        trials.rope_write(shapes),
        trials.attention(shapes, DECODES),
        trials.attention(shapes, PREFILLS),
    ]


def packed(heads, kv_heads, head_dim, cap=0.0, **more):
    shape = PackedHeads(heads, kv_heads, head_dim, 1.0, cap)
    return lambda trials, *_: [trials.packed_attention(shape, **more)]


def encoder(trials, dtype, device):
    return [
        trials.add_layer_norm(100, dtype, True),
        trials.layer_norm(384, torch.float32, False),
        trials.gate(72, "exact_gelu"),
        trials.activate(1030, "exact_gelu"),
        trials.activate(8, "relu"),
    ]


def spans(trials, dtype, device):
    steps = {0: [(1, 20), (20, 60), (3, 3)], 9: [(20, 20) if dtype == torch.float32 else (140, 160)]}
    return [
        trials.attention(HeadShapes(1, 1, 16, 16, 32, window=window, spans=True), sequences)
        for window, sequences in steps.items()
    ]


def drafts(trials, dtype, device):
    """The rows fill two tiles. A window begins, and a sequence ends, between one token and the next."""
    wide = HeadShapes(17, 1, 8, 16, 32, width=4)
    odd = HeadShapes(6, 2, 24, 16, 32, window=140, cap=1.5, sinks=True, fp8=True, scaled=True, width=4)
    return [
        trials.attention(wide, [(4, 514 if dtype == torch.float16 else 130), (1, 20)]),
        trials.attention(odd, [(3, 3), (0, 0), (4, 200), (5, 9), (0, 0), (1, 2)]),
    ]


def experts(trials, dtype, device):
    random = torch.Generator().manual_seed(0)
    gate_up, down = (torch.randn(5, *shape, generator=random) / 8 for shape in ((80, 72), (72, 40)))
    # Too few tokens to be ordered, and then enough for two tiles.
    steps = [(2, 1), (17, 1)]
    return [trials.experts(gate_up.to(device, dtype), down.to(device, dtype), 3, "silu", None, steps)]


def recurrent(shapes, shared=False):
    return lambda trials, dtype, device: [
        trials.recurrent.convolution(shapes),
        trials.recurrent.scan(shapes),
        trials.recurrent.gated_norm(shapes, dtype if shapes.delta else torch.float32, shared),
    ]


# Heads, KV heads, their size, and a block's size and stride.
SHAPES = {
    "groups of 3": dense(576, 1536, HeadShapes(6, 2, 64, 16, 96, pairs=32)),
    "no groups, heads of 80, no rope": dense(100, 1030, HeadShapes(2, 2, 80, 16, 32)),
    "one group of 17": dense(8, 8, HeadShapes(17, 1, 8, 16, 64, pairs=4)),
    "a window, a cap, head norms and partial rope": dense(
        24, 40, HeadShapes(2, 1, 24, 16, 32, pairs=3, window=9, cap=1.5, norms=torch.float32), "gelu"
    ),
    "heads of 512, and normed values": dense(
        8, 8, HeadShapes(1, 1, 512, 16, 32, pairs=256, window=40, norms=torch.float32, norm_values=True)
    ),
    "sinks, heads of 64": dense(8, 8, HeadShapes(4, 2, 64, 16, 32, pairs=32, window=128, sinks=True)),
    "fp8 with scales": dense(
        8, 8, HeadShapes(4, 2, 24, 16, 32, pairs=3, norms=torch.float32, fp8=True, scaled=True)
    ),
    "queries alone": lambda trials, *_: [
        trials.rope_write(HeadShapes(2, 1, 16, 16, 32, pairs=8, norms=torch.float32, writes=False))
    ],
    "spans of images": spans,
    "drafts and empty slots": drafts,
    "LayerNorm and plain activations": encoder,
    "packed, heads of 72": packed(1, 1, 72),
    "packed, a window, rope and biases": packed(2, 2, 32, window=9, pairs=16, reach=5),
    "packed, causal groups, a cap and sinks": packed(
        2, 1, 16, 1.5, causal=True, norms=torch.float32, sinks=True
    ),
    "experts": experts,
    # A head's rows span blocks, and neither of its sides is a power of two.
    "DeltaNet": recurrent(StateShapes(1, 2, 6, 7, 9, 10, spare=2, delta=True)),
    "Mamba-2": recurrent(
        StateShapes(1, 1, 24, 8, 2, 9, spare=0, delta=False, taps=3, biased=True), shared=True
    ),
}


def assert_match_references(shape, dtype, device):
    _assert_match(SHAPES[shape](Trials(dtype, torch.device(device)), dtype, device), dtype)


def assert_attention_matches(sequences, dtype, device):
    _assert_match(
        [Trials(dtype, torch.device(device)).attention(HeadShapes(2, 1, 16, 16, 32), sequences)], dtype
    )


def _assert_match(trials, dtype):
    from hotseat_kernels.triton.kernels import TRITON

    for index, trial in enumerate(trials):
        error = distance(trial(TRITON), trial(REFERENCE))
        assert error <= TOLERANCE[dtype], (index, error)


# Each sequence's queries and length.
STEPS = {
    "decodes around a block's and a tile's end": [(1, n) for n in (15, 16, 17, 64, 65)],
    "a decode with more splits than are merged at once": [(1, 4200)],
    "decodes beside prefills": [(1, 40), (1, 2), (64, 64), (65, 200), (2, 129), (129, 150)],
}
