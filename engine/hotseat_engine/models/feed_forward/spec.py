"""The sizes and tensors of a gated MLP and of a mixture of experts."""

from collections.abc import Iterator
from functools import partial

import msgspec

from hotseat_engine.models.scope import CommonSpec, Scope
from hotseat_engine.models.tensors import ALL, MatrixSlice, Part, Shard, Weight


class MlpNames(msgspec.Struct, frozen=True, kw_only=True):
    """The checkpoint's modules, within a layer."""

    # Either gate and up, or one module that holds both.
    gate_up: tuple[str, ...]
    down: str
    # A sigmoid gate on the output of a shared expert, if it has one.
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
    # The two tensors that hold all experts, if they are stacked. Their biases' names add `_bias`.
    stacked_gate_up: str
    stacked_down: str
    # The router's module, if it has another name beside stacked experts.
    stacked_router: str | None = None


class SigmoidRouting(msgspec.Struct, frozen=True, kw_only=True):
    """DeepSeek V3's routing: each expert's score is a sigmoid, instead of a part of a softmax."""

    # The checkpoint's tensor that is added to the scores for the choice, and not for the routing weights.
    correction: str
    # The experts form equal groups, and a token chooses only within its `top_groups` best.
    groups: int
    top_groups: int
    # A factor on every routing weight.
    scale: float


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
    sigmoid: SigmoidRouting | None = None
    # These two are for stacked experts. With `bias`, the router has one too.
    bias: bool = False
    # True if the checkpoint's rows of gate and up alternate. The image always has all of gate first.
    interleaved: bool = False

    def __post_init__(self) -> None:
        if not 0 < self.top_k <= self.count:
            raise ValueError(f"a token cannot choose {self.top_k} of {self.count} experts")
        if self.sigmoid and (groups := self.sigmoid.groups) != (best := self.sigmoid.top_groups):
            if not 0 < best < groups or self.count % groups or self.count < 2 * groups:
                raise ValueError(f"a token cannot choose {best} of {groups} groups of {self.count} experts")
            if self.top_k > best * self.count // groups:
                raise ValueError(f"{best} of {groups} groups hold fewer than {self.top_k} experts")

    def weights(self, scope: Scope) -> Iterator[Weight]:
        shard, hidden = scope.model.shard, scope.model.hidden_size
        own = shard.span(self.count) if shard.experts else slice(0, self.count)
        cut = slice(0, self.inner) if shard.experts else shard.span(self.inner)
        held, columns = own.stop - own.start, cut.stop - cut.start
        gate_up, down = (self._apart if scope.model.naming.experts == "apart" else self._stacked)(
            scope, own, cut
        )
        yield from self._router(scope)
        yield from scope.matrix("experts.gate_up", (held, 2 * columns, hidden), gate_up)
        yield from scope.matrix("experts.down", (held, hidden, columns), down)
        if self.bias:
            yield from self._biases(scope, own, cut)

    def divided(self, shard: Shard) -> dict[str, int]:
        return {"experts": self.count} if shard.experts else {"expert columns": self.inner}

    def numbers_per_token(self, model: CommonSpec) -> int:
        # Scores are in float32, and a sigmoid router also makes a float32 copy of its input.
        router = 2 * model.hidden_size + 8 * self.count if self.sigmoid else 4 * self.count
        return self.top_k * (4 * self.inner + 2 * model.hidden_size) + router

    def _router(self, scope: Scope) -> Iterator[Weight]:
        names, shape = self.names, (self.count, scope.model.hidden_size)
        apart = scope.model.naming.experts == "apart"
        module = names.router if apart else names.stacked_router or names.router
        if self.sigmoid:
            yield scope.weight("float_router", shape, "float32", [scope.part(f"{module}.weight", shape)])
            correction = scope.part(self.sigmoid.correction, (self.count,))
            yield scope.weight("router_correction", (self.count,), "float32", [correction])
        else:
            yield from scope.replicated("router", module, *shape)
            if self.bias:
                yield scope.tensor("router.bias", f"{module}.bias", self.count)

    def _apart(self, scope: Scope, own: slice, cut: slice) -> tuple[list[MatrixSlice], list[MatrixSlice]]:
        """The slices of gate and up, and those of down, for the experts `own` and their columns `cut`."""
        names, held, hidden = self.names, range(self.count)[own], scope.model.hidden_size
        halves = (module.format(index) for index in held for module in (names.gate, names.up))
        sources = (f"{scope.source_prefix}{names.down.format(index)}.weight" for index in held)
        return (
            [scope.rows(module, (self.inner,), cut) for module in halves],
            [MatrixSlice(source, (hidden,), self.inner, columns=cut) for source in sources],
        )

    def _stacked(self, scope: Scope, own: slice, cut: slice) -> tuple[list[MatrixSlice], list[MatrixSlice]]:
        inner, hidden, prefix = self.inner, scope.model.hidden_size, scope.source_prefix
        gate_up, down = prefix + self.names.stacked_gate_up, prefix + self.names.stacked_down
        stacked = partial(
            MatrixSlice, stack=(self.count, own), transposed=scope.model.naming.experts == "transposed"
        )
        halves = [stacked(gate_up, (2, inner), hidden, rows=(ALL, cut))]
        if self.interleaved:
            halves = [
                stacked(gate_up, (inner, 2), hidden, (cut, half), stack=(self.count, slice(index, index + 1)))
                for index in range(self.count)[own]
                for half in (slice(0, 1), slice(1, 2))
            ]
        return halves, [stacked(down, (hidden,), inner, columns=cut)]

    def _biases(self, scope: Scope, own: slice, cut: slice) -> Iterator[Weight]:
        model, count, inner, held = scope.model, self.count, self.inner, own.stop - own.start
        source, stored = f"{scope.source_prefix}{self.names.stacked_gate_up}_bias", (count, 2 * inner)
        if self.interleaved:
            gate_up = Part(source, stored, (own, cut), (count, inner, 2), (0, 2, 1))
        else:
            gate_up = Part(source, stored, (own, ALL, cut), (count, 2, inner))
        yield scope.weight("experts.gate_up.bias", (held, gate_up.elements // held), model.dtype, [gate_up])
        # The sum over the ranks must hold the bias once, so only the first rank of a sliced expert has it.
        down = scope.part(f"{self.names.stacked_down}_bias", (count, model.hidden_size), own)
        parts = [] if cut.start else [down]
        yield scope.weight("experts.down.bias", (held, model.hidden_size), model.dtype, parts)
