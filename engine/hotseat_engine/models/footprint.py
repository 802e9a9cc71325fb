"""Estimates a model's footprint before it has run. The estimates err high, and the worker measures."""

from msgspec.structs import replace

from hotseat_engine.contract import DeviceKind, Footprint
from hotseat_engine.models.block_plan import block_plan
from hotseat_engine.models.formats.dense.spec import Dense
from hotseat_engine.models.heads.spec import FEED_TOKENS
from hotseat_engine.models.layout import layout
from hotseat_engine.models.mixers.attention.spec import Attention
from hotseat_engine.models.spec import ModelSpec
from hotseat_engine.models.tensors import ITEM_SIZE

BLOCK_SIZE = 16
MiB = 2**20
# The least grant that serves has KV for an ordinary request, so that few requests have to ask for more.
_SERVING_TOKENS = 2048
# The reference's sampling sorts, with int64 indices and float64 sums. It takes this many bytes for a logit.
SORT_SCRATCH = 96
# What a process holds on a GPU outside torch's allocator: its context, kernels' code and graphs.
CUDA_CONTEXT = 1024 * MiB
# A CPU device counts the arena only. One page is booked all the same, so that on every device a grant
# of zero means no worker.
_CPU_OVERHEAD = 4096
# A step of more tokens keeps the GPU busy for longer than its launches take, and so gets no CUDA graph.
GRAPH_TOKENS = 512
# NCCL's ring takes 12Mi for each of some 32 channels, and its kernels need their code and stacks.
NCCL: dict[DeviceKind, int] = {"cpu": 0, "cuda": 1024 * MiB}


def estimate(
    spec: ModelSpec, kind: DeviceKind, *, max_model_len: int, max_num_seqs: int, max_batch_tokens: int
) -> Footprint:
    """The footprint of each rank."""
    weights = layout(spec).size
    activations = _pooling_activations if spec.pooler else _activations
    on_gpu = CUDA_CONTEXT + _resident(spec, max_model_len, max_num_seqs, max_batch_tokens)
    footprint = Footprint(
        overhead=(_CPU_OVERHEAD if kind == "cpu" else on_gpu) + NCCL[kind] * (spec.shard.ranks > 1),
        activations=0 if kind == "cpu" else activations(spec, max_model_len, max_num_seqs, max_batch_tokens),
        weights=weights,
        block_bytes=0,
        block_size=BLOCK_SIZE,
        chunk=_chunk(weights),
        max_model_len=max_model_len,
        max_num_seqs=max_num_seqs,
    )
    if spec.pooler:
        return footprint
    plan = block_plan(spec, BLOCK_SIZE)
    footprint = replace(
        footprint, block_bytes=plan.size, serving_tokens=_SERVING_TOKENS, windows=plan.windows
    )
    return replace(footprint, state_blocks=plan.state_blocks + footprint.window_blocks)


def sampled_together(vocab_size: int, kind: DeviceKind) -> int:
    """How many rows of logits the reference's sampler takes at once, which bounds all samplers' scratch."""
    return max((2**20 if kind == "cpu" else 2**23) // vocab_size, 1)


def _chunk(weights: int) -> int:
    """The unit in which the arena is mapped.

    It is about a hundredth of the model, so a wake makes few driver calls and little is lost to rounding.
    """
    return min(max(1 << (weights // 128).bit_length(), 2 * MiB), 256 * MiB)


def _resident(spec: ModelSpec, max_model_len: int, max_num_seqs: int, max_batch_tokens: int) -> int:
    """What torch's allocator keeps on a GPU through a sleep: the graphs' memory, and cuBLAS's workspaces."""
    graphs = 0
    if not spec.pooler:
        tokens, plan = min(max_batch_tokens, GRAPH_TOKENS), block_plan(spec, BLOCK_SIZE)
        # They share one pool, which holds the activations of the largest. Their buffers have its result, and
        # the block tables of a full batch.
        pool = tokens * _numbers_per_token(spec) * ITEM_SIZE[spec.dtype]
        output = tokens * spec.hidden_size * ITEM_SIZE[spec.dtype]
        tables = 8 * min(tokens, max_num_seqs) * (max_model_len // BLOCK_SIZE + plan.state_blocks)
        graphs = pool + output + tables
    return max(graphs + 256 * MiB, 512 * MiB)


def _numbers_per_token(model: ModelSpec) -> int:
    """The most activations that a pass through this model's layers holds at once, for each token."""
    widest = max(layer.numbers_per_token(model) for layer in set(model.layers))
    return widest + 4 * len(model.layers) * model.layer_embedding_size


def _activations(spec: ModelSpec, max_model_len: int, max_num_seqs: int, max_batch_tokens: int) -> int:
    if not spec.tower:
        return _decoder_activations(spec, max_model_len, max_num_seqs, max_batch_tokens)
    tokens = max(max_batch_tokens, spec.tower.max_tokens * spec.whole_tiles)
    # A step's features are uploaded a tile at a time, and then joined.
    features = 2 * tokens * spec.tower.width * ITEM_SIZE[spec.dtype]
    decoder = _decoder_activations(spec, max_model_len, max_num_seqs, tokens) + features
    # The tower runs in steps of its own.
    return max(decoder, spec.tower.activations(spec) + 128 * MiB)


def _decoder_activations(
    spec: ModelSpec, max_model_len: int, max_num_seqs: int, max_batch_tokens: int
) -> int:
    item = ITEM_SIZE[spec.dtype]
    models = [spec, spec.drafter] if spec.drafter else [spec]
    layers = [(model, layer) for model in models for layer in set(model.layers)]
    per_token = max(map(_numbers_per_token, models))
    # A worker whose fast kernels fail serves on the reference kernels, within the same footprint.
    scratch = max(
        layer.mixer.reference_scratch(model, max_model_len, max_num_seqs) for model, layer in layers
    )
    if any(not isinstance(model.format, Dense) for model in models):
        # A quantized product may unpack rows, reorder its input, and join the results of a fused layer.
        scratch += 16 * MiB + max_batch_tokens * per_token * item // 2
    rows = min(max_num_seqs * (1 + spec.draft_tokens), max_batch_tokens)
    sorted_rows = min(rows, sampled_together(spec.vocab_size, "cuda"))
    # The ranks' logits are gathered, and then put side by side.
    copies = 3 if spec.shard.ranks > 1 else 1
    sampling = spec.vocab_size * (copies * rows * item + sorted_rows * SORT_SCRATCH)
    return max_batch_tokens * per_token * item + scratch + sampling + 128 * MiB


def _pooling_activations(
    spec: ModelSpec, max_model_len: int, max_num_seqs: int, max_batch_tokens: int
) -> int:
    """A text is never split, so a step may be as long as the longest text."""
    assert spec.pooler
    tokens, item, hidden = max(max_batch_tokens, max_model_len), ITEM_SIZE[spec.dtype], spec.hidden_size
    count, branch, scratch = spec.shard.count, 0, 0

    def attention(heads: int, kv_heads: int, head_dim: int, *, rotated: bool = True) -> int:
        """The reference kernel rotates queries and keys in float32, with three copies of them."""
        queries, keys = count(heads) * head_dim, count(kv_heads) * head_dim
        return tokens * ((2 * queries + 4 * keys) * item + 12 * (queries + keys) * rotated)

    # A layer holds the tensors of its attention, and then those of its feed-forward.
    if encoder := spec.encoder:
        mlp = tokens * (2 + encoder.gated) * count(encoder.inner) * item
        heads = encoder.heads
        branch = max(attention(heads, heads, hidden // heads, rotated=bool(encoder.constants)), mlp)
    for layer in set(spec.layers):
        mixer = layer.mixer
        assert isinstance(mixer, Attention)
        numbers = sum(each.numbers_per_token(spec) for each in (layer.mlp, layer.experts) if each)
        feed_forward = min(tokens, FEED_TOKENS) * numbers * item
        branch = max(branch, attention(mixer.heads, mixer.kv_heads, mixer.head_dim), feed_forward)
        scratch = max(scratch, mixer.reference_scratch(spec, max_model_len, 1))
    if not isinstance(spec.format, Dense):
        scratch += 16 * MiB + branch // 2
    # It also holds the state that it was given and the one that it makes. The head makes copies in float32.
    stream = tokens * hidden * (6 * item + 8)
    widest = max(len(spec.pooler.modes) * hidden, spec.pooler.width(hidden))
    return stream + branch + scratch + 16 * max_num_seqs * widest + 128 * MiB
