"""What a run took for granted: the machines, each model's size and settings, and the host memory needed."""

import msgspec
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from hotseat_operator.policy.placement.choice import host_memory
from hotseat_operator.simulator.replay import Run, Scenario
from hotseat_shared.sizes import format_size


class AssumedModel(msgspec.Struct, frozen=True, rename="camel"):
    """One model, as its first replica was placed. The sizes are for each of its GPUs, but for the host's."""

    sized_by: str
    replicas: int
    gpus: int
    max_wait_seconds: float
    max_model_len: int
    max_num_seqs: int
    weights_bytes: int
    context_bytes: int
    activations_bytes: int
    kv_per_token_bytes: int
    # The least grant of a turn, and that of a turn with a longest request.
    least_turn_bytes: int
    longest_turn_bytes: int
    kv_offloading_bytes: int
    host_memory_bytes: int
    decode_step_seconds: float
    prefill_rate: int


class Assumptions(msgspec.Struct, frozen=True, rename="camel"):
    gpu_memory_bytes: int
    gpus_per_host: int
    # What each host has, or None if it has enough for all, and the most that the fullest host needed.
    host_memory_bytes: int | None
    host_memory_needed_bytes: int
    copy_per_gib_seconds: float
    hand_over_seconds: float
    restart_seconds: float
    pod_start_seconds: float
    load_seconds: float
    models: dict[str, AssumedModel]


def assumptions(scenario: Scenario, run: Run) -> Assumptions:
    costs, models = scenario.costs, {}
    for name, placement in run.placements.items():
        model, footprint = scenario.models[name], placement.footprint
        spec, least = model.deployment.spec, model.terms.min_memory or 0
        models[name] = AssumedModel(
            sized_by=model.source,
            replicas=spec.replicas,
            gpus=spec.gpu.count,
            max_wait_seconds=model.terms.max_wait,
            max_model_len=footprint.max_model_len,
            max_num_seqs=footprint.max_num_seqs,
            weights_bytes=footprint.weights,
            context_bytes=footprint.overhead,
            activations_bytes=footprint.activations,
            kv_per_token_bytes=footprint.block_bytes // footprint.block_size,
            least_turn_bytes=max(footprint.minimum if model.terms.always_awake else footprint.serving, least),
            longest_turn_bytes=max(footprint.minimum, least),
            kv_offloading_bytes=footprint.host_kv,
            host_memory_bytes=host_memory(spec, placement, "cuda"),
            decode_step_seconds=model.decode_step,
            prefill_rate=model.prefill_rate,
        )
    return Assumptions(
        gpu_memory_bytes=costs.gpu_memory,
        gpus_per_host=costs.gpus_per_host,
        host_memory_bytes=costs.host_memory,
        host_memory_needed_bytes=max(run.host_memory.values(), default=0),
        copy_per_gib_seconds=costs.copy_per_gib,
        hand_over_seconds=costs.hand_over,
        restart_seconds=costs.restart,
        pod_start_seconds=costs.pod_start,
        load_seconds=costs.load,
        models=models,
    )


def as_text(assumed: Assumptions) -> RenderableType:
    """Models that are alike share a column, and a few columns make a table."""
    alike: dict[AssumedModel, list[str]] = {}
    for name, model in assumed.models.items():
        alike.setdefault(model, []).append(name)
    groups = list(alike.items())
    tables = [_table(groups[first : first + 3]) for first in range(0, len(groups), 3)]
    has = "enough" if assumed.host_memory_bytes is None else format_size(assumed.host_memory_bytes)
    needs = format_size(assumed.host_memory_needed_bytes)
    lines = [
        f"A GPU has {format_size(assumed.gpu_memory_bytes)}, and copies a GiB in "
        f"{_time(assumed.copy_per_gib_seconds)}. A hand-over takes {_time(assumed.hand_over_seconds)}.",
        f"A stopped worker starts in {_time(assumed.restart_seconds)}. A moved replica starts in "
        f"{_time(assumed.pod_start_seconds)}, and loads in {_time(assumed.load_seconds)}.",
        f"The fullest host needs {needs} of host memory, and has {has}.",
        f"A host has up to {assumed.gpus_per_host} GPUs.",
    ]
    return Group(*(part for table in tables for part in (table, "")), *map(Text, lines))


def _table(groups: list[tuple[AssumedModel, list[str]]]) -> Table:
    table = Table("Assumed", box=None, pad_edge=False)
    for _, (first, *others) in groups:
        title = f"{first} and {len(others)} more" if others else first
        table.add_column(Text(title), justify="right", overflow="fold")
    columns = [_rows(model) for model, _ in groups]
    for name in columns[0]:
        table.add_row(name, *(column[name] for column in columns))
    return table


def _rows(model: AssumedModel) -> dict[str, str]:
    return {
        "Sized by": "default (8B)" if model.sized_by == "default" else model.sized_by,
        "Replicas, GPUs each": f"{model.replicas}, {model.gpus}",
        "maxWait": _time(model.max_wait_seconds),
        "Longest request": f"{model.max_model_len:,} tokens",
        "Weights": format_size(model.weights_bytes),
        "Context, activations": _sizes(model.context_bytes, model.activations_bytes),
        "KV of a token": format_size(model.kv_per_token_bytes),
        "Turn, least and longest": _sizes(model.least_turn_bytes, model.longest_turn_bytes),
        "Host memory, its KV pool": _sizes(model.host_memory_bytes, model.kv_offloading_bytes),
        "Decode step, prefill": f"{_time(model.decode_step_seconds)}, {model.prefill_rate:,}/s",
    }


def _sizes(*sizes: int) -> str:
    return ", ".join(map(format_size, sizes))


def _time(seconds: float) -> str:
    return f"{1000 * seconds:g}ms" if 0 < seconds < 1 else f"{seconds:g}s"
