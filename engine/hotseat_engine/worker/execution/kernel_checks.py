"""A trial for each way in which a model launches a kernel. Running them compiles all that serving needs."""

from collections.abc import Iterator
from functools import partial

import torch

from hotseat_engine.models.decoder import Decoder
from hotseat_engine.models.mixers.attention.layer import AttentionLayer
from hotseat_engine.models.mixers.delta_net.layer import DeltaNetLayer
from hotseat_engine.models.stack.stack import Stack
from hotseat_kernels.checks.trials import HeadShapes, StateShapes, Trial, Trials

# The short trials of attention reach this length, in a layer without a window.
_SHORT = 150


def trials_of(decoder: Decoder, device: torch.device, max_model_len: int) -> Iterator[tuple[str, Trial]]:
    """Each is made only when its turn comes, since together they could outgrow the grant."""
    trials, seen = Trials(decoder.cache.dtype, device), set()
    for stack in (decoder.stack, *([decoder.drafter.stack] if decoder.drafter else [])):
        for name, make in _uses(trials, stack, decoder.plan.state_blocks, max_model_len):
            key = name, *(each.shape if isinstance(each, torch.Tensor) else each for each in make.args)
            if key not in seen:
                seen.add(key)
                yield name, make()


def _uses(
    trials: Trials, stack: Stack, state_blocks: int, max_model_len: int
) -> Iterator[tuple[str, partial[Trial]]]:
    spec, norm_type = stack.spec, stack.tensors["norm"].dtype
    yield "add_norm", partial(trials.add_norm, spec.hidden_size, norm_type)
    if spec.sandwich_norms or spec.role == "mtp":
        yield "norm", partial(trials.norm, spec.hidden_size, norm_type)
    if size := spec.layer_embedding_size:
        yield "norm", partial(trials.norm, size, norm_type)
        yield "gate", partial(trials.gate, size, spec.activation)
    for layer in stack.layers:
        mixer, mlp, experts = layer.mixer, layer.feed.mlp, layer.feed.experts
        if isinstance(mixer, AttentionLayer):
            shapes = _head_shapes(mixer, spec.shard.count(mixer.spec.heads))
            # Beyond the window, so that it cuts, unless the twin would need much memory for that.
            past = min(shapes.window, 4096) + 20
            yield "rope_write", partial(trials.rope_write, shapes)
            yield "decode attention", partial(trials.attention, shapes, ((1, 1), (1, past + 130), (1, 32)))
            yield "prefill attention", partial(trials.attention, shapes, ((70, past + 70), (3, 3)))
            for name, sequences in _long_steps(max_model_len):
                yield name, partial(trials.attention, shapes, sequences)
        else:
            yield "delta_rule", partial(trials.delta_rule, _state_shapes(mixer, state_blocks))
            yield "norm", partial(trials.norm, len(mixer.head_norm), mixer.head_norm.dtype)
        if mlp:
            yield "gate", partial(trials.gate, mlp.down.weight.shape[1], spec.activation)
        if experts:
            top_k = experts.spec.top_k
            yield "experts", partial(trials.experts, experts.gate_up, experts.down, top_k, spec.activation)


def _long_steps(longest: int) -> Iterator[tuple[str, tuple[tuple[int, int], ...]]]:
    """Queries and lengths that take attention's loops round more often than their pipelines have stages."""
    if longest > _SHORT:
        length = min(900, longest)
        # Most of a long prompt's work is in the loop without masks, over the keys before its queries.
        yield "long prefill attention", ((length // 3, length),)
        # A lone decode has the most splits, and a crowd the fewest.
        yield "long decode attention", ((1, min(4200, longest)),)
        yield "crowded decode attention", tuple((1, min(1100, longest) - 8 * (i % 8)) for i in range(32))


def _head_shapes(layer: AttentionLayer, heads: int) -> HeadShapes:
    return HeadShapes(
        heads=heads,
        kv_heads=layer.pages.keys.shape[1],
        head_dim=layer.spec.head_dim,
        block_size=layer.pages.block_size,
        block_stride=layer.pages.block_stride,
        pairs=0 if layer.frequencies is None else len(layer.frequencies),
        window=layer.spec.window,
        cap=layer.spec.cap,
        norms=layer.norms.weights.dtype if layer.norms else None,
        norm_values=layer.spec.v_norm,
        writes=layer.spec.reads is None,
    )


def _state_shapes(layer: DeltaNetLayer, blocks: int) -> StateShapes:
    plan = layer.plan
    return StateShapes(
        key_heads=layer.key_heads,
        heads=layer.heads,
        key_dim=plan.width,
        value_dim=len(layer.head_norm),
        blocks=blocks,
        block_stride=plan.rows_per_block,
        spare=plan.spare,
    )
