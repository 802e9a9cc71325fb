"""Granite 4's Mamba-2 layers, in the settings that the published models do not use."""

import pytest

from hotseat_engine.errors import Unservable
from hotseat_kernels.checks.trials import distance
from tests.engine.models.test_decoder import logits_at_cuts, reference_at_cuts
from tests.engine.references import save_tiny
from tests.engine.tiny import on_ranks, setup_of

VARIANTS = {
    "a group for each rank, and other biases": {
        "mamba_n_groups": 4,
        "mamba_proj_bias": True,
        "mamba_conv_bias": False,
    },
    "a bounded time step, and two taps": {"time_step_limit": (0.4, 1.1), "mamba_d_conv": 2},
    "experts without a shared MLP": {
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "shared_intermediate_size": 0,
    },
}


@pytest.mark.filterwarnings("ignore:Initializing zero-element tensors")
@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_equal_transformers_on_two_ranks(variant, tmp_path):
    expected = reference_at_cuts(save_tiny("granite 4 hybrid", tmp_path, **VARIANTS[variant]))
    assert distance(on_ranks(setup_of(tmp_path, ranks=2), logits_at_cuts), [expected] * 2) < 1e-4


def test_ranks_that_would_split_a_group_unevenly_are_refused(tmp_path):
    save_tiny("granite 4 hybrid", tmp_path, mamba_n_heads=12, mamba_n_groups=3)
    with pytest.raises(Unservable, match="does not divide the model's 3 Mamba groups"):
        setup_of(tmp_path, ranks=2)
