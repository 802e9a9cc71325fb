"""Divides a model among ranks, or says which numbers of ranks would divide it."""

from collections.abc import Iterator

from hotseat_engine.errors import Unservable
from hotseat_engine.models.spec import ModelSpec
from hotseat_engine.models.tensors import Shard

_MOST_RANKS = 64


def sharded(spec: ModelSpec, ranks: int, *, experts: bool = False) -> ModelSpec:
    """Returns rank 0's spec. With `experts`, each rank holds whole experts."""
    if undivided := next(_undivided(spec, ranks, experts), None):
        fitting = [size for size in range(1, _MOST_RANKS + 1) if not any(_undivided(spec, size, experts))]
        raise Unservable(
            "InvalidArguments",
            f"gpu.count (--tensor-parallel-size) is {ranks}, which does not divide {undivided}. "
            f"Use one of {', '.join(map(str, fitting))}.",
        )
    return spec.with_shard(Shard(0, ranks, experts))


def _undivided(spec: ModelSpec, ranks: int, experts: bool, owner: str = "the model's") -> Iterator[str]:
    """Names each count that `ranks` does not divide."""
    layers = [layer.divided(Shard(0, ranks, experts)) for layer in dict.fromkeys(spec.layers)]
    for counts in [spec.encoder.divided()] if spec.encoder else layers:
        yield from (f"{owner} {count} {things}" for things, count in counts.items() if count % ranks)
    if spec.drafter:
        yield from _undivided(spec.drafter, ranks, experts, "the drafter's")
