"""Work for each kernel at the shapes of real models, large enough to time, and the least that it costs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter

import torch
from torch import Tensor
from torch.nn.functional import normalize

from hotseat_engine.models.footprint import BLOCK_SIZE
from hotseat_kernels.checks.lora import random_batch
from hotseat_kernels.checks.matrices import SCHEMES
from hotseat_kernels.checks.trials import Trial
from hotseat_kernels.interface.attention import PackedHeads, Packing, Paging
from hotseat_kernels.interface.feed_forward import Choices
from hotseat_kernels.interface.kernels import Kernels
from hotseat_kernels.interface.linear import Matrix, Site
from hotseat_kernels.interface.recurrence import DeltaRule, Recurrence

_ADAPTERS, _LORA_RANK = 8, 16


@dataclass(frozen=True)
class Heads:
    count: int
    kv: int
    size: int
    window: int = 0
    sinks: bool = False
    fp8: bool = False


@dataclass(frozen=True)
class Sizes:
    """The defaults are Granite 8B's dense layers, Gemma 4 31B's attention, and Qwen3-Next's layers."""

    # The length of a prefill, and of each of the `sequences` that decode.
    tokens: int = 4096
    sequences: int = 64
    hidden: int = 4096
    inner: int = 12800
    heads: dict[str, Heads] = field(
        default_factory=lambda: {
            "Granite": Heads(32, 8, 128),
            "Granite, fp8 KV": Heads(32, 8, 128, fp8=True),
            "gpt-oss": Heads(64, 8, 64, sinks=True),
            "Gemma sliding": Heads(32, 16, 256, window=1024),
            "Gemma full": Heads(32, 4, 512),
            "Qwen3-Next": Heads(16, 2, 256),
        }
    )
    # The heads of the delta rule, where `kv` counts the key heads.
    delta: Heads = Heads(32, 16, 128)
    # Granite 4 H Small's Mamba-2 heads, where `kv` counts the groups. A state is twice as wide as a head.
    mamba: Heads = Heads(128, 1, 64)
    experts: int = 512
    top_k: int = 10
    expert_hidden: int = 2048
    expert_inner: int = 512
    # The kinds of quantized matrix, as `SCHEMES` names them. The experts take the last.
    schemes: tuple[str, ...] = ("fp8", "fp8 blocks", "int8", "AWQ", "NVFP4", "MXFP4")
    # Heads that attend in both directions, each with the number of sequences that share the `tokens`.
    packed: dict[str, tuple[Heads, int]] = field(
        default_factory=lambda: {
            "MiniLM": (Heads(12, 12, 32), 32),
            "ModernBERT": (Heads(12, 12, 64, window=65), 4),
            "Qwen3-VL's tower": (Heads(16, 16, 72), 1),
        }
    )


@dataclass(frozen=True)
class Load:
    name: str
    run: Trial
    # The bytes that a run must read or write, and its operations in matrix products.
    moved: int
    operations: int = 0
    # What a run changes and the next one would read.
    state: Tensor | None = None


class Loads:
    """Makes one `Load` at a time, so that the device holds the inputs of only the current ones."""

    def __init__(self, sizes: Sizes, dtype: torch.dtype, device: torch.device) -> None:
        self._sizes, self._dtype, self._device = sizes, dtype, device

    def __iter__(self) -> Iterator[Load]:
        sizes = self._sizes
        yield self._add_norm()
        yield self._add_layer_norm()
        yield self._gate()
        yield self._activate()
        heads = next(iter(sizes.heads.values()))
        yield self._rope_write("rope_write", heads, self._dtype)
        yield self._rope_write("rope_write, fp8 KV", heads, torch.float8_e4m3fn)
        for model, heads in sizes.heads.items():
            yield self.attention(f"decode attention, {model}", heads, sizes.sequences, 1)
            yield self.attention(f"prefill attention, {model}", heads, 1, sizes.tokens)
        for model, (heads, sequences) in sizes.packed.items():
            yield self.packed_attention(f"packed attention, {model}", heads, sequences)
        for step, sequences, new_tokens in (("decode", sizes.sequences, 1), ("prefill", 1, sizes.tokens)):
            yield self.experts(f"experts, {step}", sequences * new_tokens)
            yield self._lora(f"lora, {step}", [1 + i % _ADAPTERS for i in range(sequences)] * new_tokens)
            yield self.experts(
                f"{sizes.schemes[-1]} experts, {step}", sequences * new_tokens, sizes.schemes[-1]
            )
            yield self.delta_rule(f"delta_rule, {step}", sequences, new_tokens)
            yield self.selective_scan(f"selective_scan, {step}", sequences, new_tokens)
        for scheme in sizes.schemes:
            yield self.quantized(f"{scheme} product, one token", 1, scheme)
            yield self.quantized(f"{scheme} product, prefill", sizes.tokens, scheme)

    def _add_norm(self) -> Load:
        x, update = self._normal(2, self._sizes.tokens, self._sizes.hidden)
        scales = self._normal(self._sizes.hidden)
        return Load("add_norm", lambda kernels: kernels.add_norm(x, update, 1.0, scales, 1e-5), 4 * x.nbytes)

    def _add_layer_norm(self) -> Load:
        x, update = self._normal(2, self._sizes.tokens, self._sizes.hidden)
        scales, bias = self._normal(2, self._sizes.hidden)
        return Load(
            "add_layer_norm",
            lambda kernels: kernels.add_layer_norm(x, update, scales, bias, 1e-5),
            4 * x.nbytes,
        )

    def _activate(self) -> Load:
        x = self._normal(self._sizes.tokens, self._sizes.inner)
        return Load("activate", lambda kernels: [kernels.activate(x, "exact_gelu")], 2 * x.nbytes, state=x)

    def _gate(self) -> Load:
        gate_up = self._normal(self._sizes.tokens, 2 * self._sizes.inner)
        return Load("gate", lambda kernels: [kernels.gate(gate_up, "silu")], gate_up.nbytes * 3 // 2)

    def _rope_write(self, name: str, heads: Heads, kv_type: torch.dtype) -> Load:
        tokens = self._sizes.tokens
        qkv = self._normal(tokens, (heads.count + 2 * heads.kv) * heads.size)
        angles = self._normal(tokens, heads.size // 2).float()
        rotation, rows = (angles.cos(), angles.sin()), self._shuffled(tokens)
        keys, values = self._normal(2, tokens, heads.kv, heads.size).to(kv_type)
        return Load(
            name,
            lambda kernels: [kernels.rope_write(qkv, rotation, None, keys, values, rows)],
            qkv.nbytes + tokens * heads.count * heads.size * qkv.itemsize + 2 * keys.nbytes,
        )

    def attention(self, name: str, heads: Heads, sequences: int, new_tokens: int) -> Load:
        """Attention for the last `new_tokens` of each sequence. Fewer than all are a decode, with drafts."""
        length = self._sizes.tokens
        decoding = new_tokens < length
        blocks, starts = -(-length // BLOCK_SIZE), torch.arange(sequences + 1, device=self._device)
        cache = self._normal(sequences * blocks * 2 * BLOCK_SIZE, heads.kv, heads.size)
        cache = cache.to(torch.float8_e4m3fn) if heads.fp8 else cache
        sinks = self._normal(heads.count).float() + 4 if heads.sinks else None
        paging = Paging(
            lengths=starts.new_full((sequences,), length),
            query_starts=starts * new_tokens,
            table_starts=starts[:-1] * blocks,
            tables=self._shuffled(sequences * blocks),
            decodes=sequences if decoding else 0,
            width=new_tokens if decoding else 1,
            longest_query=new_tokens,
            block_size=BLOCK_SIZE,
            block_stride=2 * BLOCK_SIZE,
            window=heads.window,
        )
        queries = self._normal(sequences * new_tokens, heads.count, heads.size)
        seen = [min(stop + 1, heads.window or length) for stop in range(length - new_tokens, length)]
        rows = sequences * min(seen[0] + new_tokens - 1, length)
        return Load(
            name,
            lambda kernels: [
                kernels.attention(paging)(queries, cache, cache[BLOCK_SIZE:], heads.size**-0.5, 0.0, sinks)
            ],
            2 * queries.nbytes + 2 * rows * cache[0].nbytes,
            4 * sequences * sum(seen) * heads.count * heads.size,
        )

    def packed_attention(self, name: str, heads: Heads, sequences: int) -> Load:
        length = -(-self._sizes.tokens // sequences)
        packing = Packing(
            torch.arange(sequences + 1, device=self._device) * length, length, False, heads.window
        )
        shape = PackedHeads(heads.count, heads.kv, heads.size, heads.size**-0.5)
        qkv = self._normal(sequences * length, (heads.count + 2 * heads.kv) * heads.size)
        queries, seen = len(qkv) * heads.count * heads.size, min(2 * (heads.window or length) - 1, length)
        return Load(
            name,
            lambda kernels: [kernels.packed_attention(packing)(qkv, shape)],
            qkv.nbytes + queries * qkv.itemsize,
            4 * queries * seen,
        )

    def quantized(self, name: str, tokens: int, scheme: str) -> Load:
        """The matrix is twice an MLP's first, so that even with 4 bits it outgrows a GPU's cache."""
        outputs, inputs = 4 * self._sizes.inner, self._sizes.hidden
        weight, x = SCHEMES[scheme].random((outputs, inputs), self._device), self._normal(tokens, inputs)
        return Load(
            name,
            lambda kernels: [kernels.quantized_linear(x, weight)],
            weight.nbytes + tokens * (inputs + outputs) * x.itemsize,
            2 * tokens * inputs * outputs,
        )

    def experts(self, name: str, tokens: int, scheme: str | None = None) -> Load:
        sizes = self._sizes
        count, hidden, inner = sizes.experts, sizes.expert_hidden, sizes.expert_inner

        def stack(*shape: int) -> Matrix:
            if scheme:
                return SCHEMES[scheme].random(shape, self._device)
            return self._normal(*shape).mul_(shape[-1] ** -0.5)

        gate_up, down, x = (
            stack(count, 2 * inner, hidden),
            stack(count, hidden, inner),
            self._normal(tokens, hidden),
        )
        shares, chosen = self._normal(tokens, count).topk(sizes.top_k)
        choices = Choices(chosen.int(), shares.float(), chosen.numel() / count)
        return Load(
            name,
            lambda kernels: [kernels.experts(x, gate_up, down, choices, "silu")],
            2 * x.nbytes + len(set(chosen.flatten().tolist())) * 3 * down[0].nbytes,
            6 * chosen.numel() * hidden * inner,
        )

    def delta_rule(self, name: str, sequences: int, new_tokens: int) -> Load:
        heads = self._sizes.delta
        return self._recurrent(name, attrgetter("delta_rule"), heads, heads.size, sequences, new_tokens)

    def selective_scan(self, name: str, sequences: int, new_tokens: int) -> Load:
        heads = self._sizes.mamba
        return self._recurrent(
            name, attrgetter("selective_scan"), heads, 2 * heads.size, sequences, new_tokens
        )

    def _recurrent(
        self,
        name: str,
        kernel: Callable[[Kernels], Callable[[Recurrence], DeltaRule]],
        heads: Heads,
        key_dim: int,
        sequences: int,
        new_tokens: int,
    ) -> Load:
        starts = torch.arange(sequences + 1, device=self._device)
        rows, tokens = heads.count * heads.size, sequences * new_tokens
        qkv = self._normal(tokens, 2 * heads.kv * key_dim + rows)
        unit = qkv[:, :-rows].view(tokens, -1, key_dim)
        unit.copy_(normalize(unit, dim=2))
        gates = self._normal(tokens, 2, heads.count).float().sigmoid()
        gates[:, 0].log_()
        states = self._normal(sequences * rows, key_dim).float()
        step = Recurrence(
            query_starts=starts * new_tokens,
            starts=starts.new_ones(sequences),
            replays=starts.new_zeros(sequences),
            drafts=starts.new_zeros(sequences),
            tables=self._shuffled(sequences).unsqueeze(1),
            tokens=tokens,
            longest_query=new_tokens,
            spare=0,
            taps=4,
            block_stride=rows,
        )
        return Load(
            name,
            lambda kernels: [kernel(kernels)(step)(qkv, gates, states, 0, heads.kv)],
            2 * states.nbytes + qkv.nbytes + tokens * rows * qkv.itemsize,
            state=states,
        )

    def _lora(self, name: str, slots: list[int]) -> Load:
        """The adapters' updates of a gated MLP's first product, for tokens that use these slots."""
        hidden, inner = self._sizes.hidden, self._sizes.inner
        site, x = Site(0, hidden, 2 * inner, (inner, inner)), self._normal(len(slots), hidden)
        batch = random_batch(site, slots, dict.fromkeys(slots, _LORA_RANK), x)

        def run(kernels: Kernels) -> list[Tensor]:
            out = x.new_zeros(len(x), site.outputs)
            kernels.lora(batch)(out, x, site)
            return [out]

        numbers = 2 * _LORA_RANK * (hidden + inner)
        moved = x.nbytes + (3 * len(x) * site.outputs + len(set(slots)) * numbers) * x.itemsize
        return Load(name, run, moved, 2 * len(x) * numbers)

    def _shuffled(self, count: int) -> Tensor:
        return torch.randperm(count, device=self._device)

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self._dtype, device=self._device)
