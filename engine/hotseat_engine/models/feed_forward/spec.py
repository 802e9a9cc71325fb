"""The sizes and tensors of a gated MLP and of a mixture of experts."""

from collections.abc import Iterator
from functools import partial

import msgspec

from hotseat_engine.models.scope import CommonSpec, Scope
from hotseat_engine.models.tensors import ALL, MatrixSlice, Shard, Weight


class MlpNames(msgspec.Struct, frozen=True, kw_only=True):
    """The checkpoint's modules, within a layer."""

    # Either gate and up, or one module that holds both.
    gate_up: tuple[str, ...]
    down: str
    # A sigmoid gate on the MLP's output, if it has one.
    output_gate: str | None = None


class Mlp(msgspec.Struct, frozen=True):
    """A gated MLP. The ranks divide its inner columns."""

    names: MlpNames
    inner: int
    bias: bool = False

    def weights(self, scope: Scope) -> Iterator[Weight]:
        names, own = self.names, scope.model.shard.span(self.inner)
        outputs = (2 // len(names.gate_up), self.inner)
        gate_up = [scope.rows(module, outputs, ALL, own) for module in names.gate_up]
        yield from scope.column_parallel("gate_up", gate_up, bias=self.bias)
        yield from scope.row_parallel("down", names.down, self.inner, bias=self.bias)
        if names.output_gate:
            yield from scope.replicated("output_gate", names.output_gate, 1, scope.model.hidden_size)

    def divided(self, shard: Shard) -> dict[str, int]:
        return {"MLP columns": self.inner}

    def numbers_per_token(self, model: CommonSpec) -> int:
        return 4 * model.shard.count(self.inner)


class ExpertNames(msgspec.Struct, frozen=True, kw_only=True):
    """The checkpoint's names, within a layer. `Naming.experts` says which of the two sets it uses."""

    router: str
    # The modules of experts that are stored apart. `{}` stands for the expert's index.
    gate: str
    up: str
    down: str
    # The two tensors that hold all experts, if they are stacked.
    stacked_gate_up: str
    stacked_down: str


class Experts(msgspec.Struct, frozen=True, kw_only=True):
    """Gated MLPs, of which a router chooses `top_k` for each token.

    The ranks divide each expert's inner columns or, with expert parallelism, the experts themselves.
    """

    names: ExpertNames
    count: int
    top_k: int
    inner: int
    # True if the routing weights of the chosen experts are scaled to sum to 1.
    normalized: bool = True

    def __post_init__(self) -> None:
        if not 0 < self.top_k <= self.count:
            raise ValueError(f"a token cannot choose {self.top_k} of {self.count} experts")

    def weights(self, scope: Scope) -> Iterator[Weight]:
        names, shard, prefix = self.names, scope.model.shard, scope.source_prefix
        inner, hidden, storage = self.inner, scope.model.hidden_size, scope.model.naming.experts
        own, cut = (shard.span(self.count), slice(0, inner)) if shard.experts else (ALL, shard.span(inner))
        held = range(self.count)[own]
        if storage == "apart":
            halves = (module.format(index) for index in held for module in (names.gate, names.up))
            gate_up = [scope.rows(module, (inner,), cut) for module in halves]
            sources = (f"{prefix}{names.down.format(index)}.weight" for index in held)
            down = [MatrixSlice(source, (hidden,), inner, columns=cut) for source in sources]
        else:
            stacked = partial(MatrixSlice, stack=(self.count, own), transposed=storage == "transposed")
            gate_up = [stacked(prefix + names.stacked_gate_up, (2, inner), hidden, rows=(ALL, cut))]
            down = [stacked(prefix + names.stacked_down, (hidden,), inner, columns=cut)]
        columns = cut.stop - cut.start
        yield from scope.replicated("router", names.router, self.count, hidden)
        yield from scope.matrix("experts.gate_up", (len(held), 2 * columns, hidden), gate_up)
        yield from scope.matrix("experts.down", (len(held), hidden, columns), down)

    def divided(self, shard: Shard) -> dict[str, int]:
        return {"experts": self.count} if shard.experts else {"expert columns": self.inner}

    def numbers_per_token(self, model: CommonSpec) -> int:
        return self.top_k * (4 * self.inner + 2 * model.hidden_size) + 4 * self.count
