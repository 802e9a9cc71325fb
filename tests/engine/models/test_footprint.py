"""The published models' sizes, and how they divide among ranks."""

import math
import weakref
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModel

from hotseat_engine.errors import Unservable
from hotseat_engine.models.footprint import estimate
from hotseat_engine.models.layout import stored_shapes
from hotseat_engine.models.sharding import sharded
from hotseat_engine.models.tensors import ITEM_SIZE
from hotseat_engine.selftest.random_model import llama_shaped
from hotseat_kernels.checks.trials import HeadShapes, Trials
from hotseat_kernels.reference import attention
from hotseat_kernels.reference.kernels import REFERENCE
from tests.engine.published import CONFIGS, published


def footprint(spec):
    return estimate(spec, "cuda", max_model_len=4096, max_num_seqs=128, max_batch_tokens=4096)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_published_model_has_the_weights_that_transformers_gives_it_and_a_rank_its_share(name):
    config, spec = published(name)
    with torch.device("meta"):
        tensors = AutoModel.from_config(config.get_text_config()).state_dict()
    count = sum(each.numel() for each in tensors.values())
    count += 0 if spec.tied_embeddings else tensors["embed_tokens.weight"].numel()
    assert sum(map(math.prod, stored_shapes(spec).values())) == count
    first, last = (footprint(sharded(spec, 8, experts=True).for_rank(rank)) for rank in (0, 7))
    assert first == last
    # Norms, routers and KV heads that are fewer than the ranks are held by several.
    assert 2 * count / 8 < first.weights < 1.1 * 2 * count / 8


def test_a_state_is_booked_for_each_request_and_wastes_less_than_a_block():
    sized = footprint(sharded(published("Qwen3-Next-80B-A3B")[1], 4))
    # 12 layers with a copy of one KV head; 36 with 8 matrices, and 3 inputs rounded up to 17 rows each.
    assert sized.block_bytes == 16 * 12 * 2 * 256 * 2
    assert 0 <= sized.state_blocks * sized.block_bytes - 36 * (8 * 128 + 3 * 17) * 128 * 4 < sized.block_bytes
    assert sized.blocks(sized.minimum) > 256 + sized.state_blocks
    assert sized.blocks(sized.maximum) > 128 * (256 + sized.state_blocks)
    assert sized.shortened(sized.minimum - 1).minimum < sized.minimum


@pytest.mark.parametrize(
    ("name", "ranks", "experts", "words"),
    [
        ("gemma-4-31B", 3, False, "is 3, .* the model's 32 attention heads. Use one of 1, 2, 4, 8, 16, 32.$"),
        ("Qwen3-Next-80B-A3B", 32, True, "16 linear attention key heads. Use one of 1, 2, 4, 8, 16.$"),
    ],
)
def test_ranks_that_do_not_divide_a_model_are_refused_with_those_that_do(name, ranks, experts, words):
    with pytest.raises(Unservable, match=words):
        sharded(published(name)[1], ranks, experts=experts)


class Allocations(TorchDispatchMode):
    """Records the most bytes that new tensors have held at once.

    It tells storages apart by identity, since on the meta device they all have the address 0.
    """

    def __init__(self):
        super().__init__()
        self.peak, self._live = 0, {}

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        given = {x.untyped_storage()._cdata for x in tree_leaves(args) if isinstance(x, torch.Tensor)}
        if isinstance(result, torch.Tensor) and (storage := result.untyped_storage())._cdata not in given:
            self._live[storage._cdata] = storage.nbytes()
            weakref.finalize(storage, self._live.pop, storage._cdata, None)
            self.peak = max(self.peak, sum(self._live.values()))
        return result


def memory_efficient_attention(q, k, v, visible, scale):
    """Allocates what torch's does on CUDA: the mask as a bias, a padded copy of that, and the result."""
    bias = torch.zeros(visible.shape, dtype=q.dtype)
    padded = torch.nn.functional.pad(bias, (0, 8))
    return q.new_empty(q.shape, dtype=padded.dtype)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(32, 8, 64), (32, 8, 128), (9, 3, 64)])
def test_the_attention_reference_needs_no_more_than_is_booked_for_it_however_many_sequences_are_long(
    heads, kv_heads, head_dim, dtype
):
    shape = {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim}
    spec, longest = llama_shaped(dtype, vocab=8, hidden=8, inner=8, layers=1, **shape), 8200

    def peak(*counts):
        trials = Trials(getattr(torch, dtype), torch.device("cpu"))
        trial = trials.attention(
            HeadShapes(heads, kv_heads, head_dim, 16, 32), [(n, longest) for n in counts]
        )
        with (
            mock.patch.object(attention, "scaled_dot_product_attention", memory_efficient_attention),
            Allocations() as allocations,
        ):
            (out,) = trial(REFERENCE)
        # The step's tokens are booked apart.
        return allocations.peak - 2 * out.nbytes

    rehearsed, crowded = peak(128), peak(1, 1, 128, 128)
    assert 2 * longest * kv_heads * head_dim * ITEM_SIZE[dtype] < rehearsed
    assert crowded <= min(1.05 * rehearsed, spec.layers[0].mixer.reference_scratch(spec, longest, 4))
