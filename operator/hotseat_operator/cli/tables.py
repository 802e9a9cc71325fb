"""An overview, as tables for a terminal."""

from collections import defaultdict

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from hotseat_engine.contract import AdapterState, State
from hotseat_operator.api.views.overview import ModelOverview, Overview
from hotseat_operator.policy.lifecycle.status import ADAPTER_FAILURE
from hotseat_shared.sizes import format_size

# Of a model's adapters that are ready, this many are named.
_MOST_NAMES = 8


def overview_tables(overview: Overview) -> RenderableType:
    gpus = new_table("GPU", "PRODUCT", "BOOKED", "HEALTH", "TURNS", "HOLDER", "WAITING")
    waiting = _waiting(overview)
    for gpu in overview.gpus:
        sizes = map(format_size, (sum(booking.bytes for booking in gpu.bookings), gpu.capacity_bytes))
        add_row(
            gpus,
            gpu.name,
            gpu.product,
            "/".join(sizes),
            gpu.health + ", cordoned" * gpu.cordoned + ", not pooled" * (not gpu.pooled),
            gpu.transitions,
            gpu.holder or "-",
            ", ".join(waiting[gpu.name]) or "-",
        )
    models = new_table("MODEL", "READY", "STATE", "GPU", "GRANT", "REQUESTS", "TASK", "ROLLOUT")
    for model in overview.models:
        replicas = [
            (
                replica.state + ", draining" * replica.draining,
                ",".join(replica.gpus),
                format_size(replica.grant_bytes),
                str(replica.requests),
            )
            for replica in model.replicas
        ]
        for cells in replicas or [(model.reason if model.ready else "-", "-", "-", "-")]:
            add_row(models, title(model), _yes(model.ready), *cells, _task(model), model.rollout or "-")
    notes = [Text(f"{gpu.name}: {gpu.message}. {gpu.remedy or ''}") for gpu in overview.gpus if gpu.message]
    notes += [Text(f"{title(model)}: {remark}") for model in overview.models for remark in _remarks(model)]
    warning = [Text(f"Warning: {overview.warning}", style="red"), Text()] if overview.warning else []
    adapters: list[RenderableType] = (
        ["", _adapters(overview)] if any(model.adapters for model in overview.models) else []
    )
    return Group(*warning, gpus, "", models, *adapters, *([Text(), *notes] if notes else []))


def _remarks(model: ModelOverview) -> list[str]:
    """What the tables do not say already."""
    said = model.reason in ("Ready", "Idle", ADAPTER_FAILURE)
    return list(filter(None, [None if said else model.message, model.note]))


def _adapters(overview: Overview) -> Table:
    """A model's adapters that are in one state, for one cause, share a row."""
    table = new_table("ADAPTERS", "MODEL", "STATE", "CAUSE")
    for model in overview.models:
        alike = defaultdict(list)
        for adapter in model.adapters:
            alike[adapter.state, f"{adapter.reason}: {adapter.message}" if adapter.reason else "-"].append(
                adapter.name
            )
        for (state, cause), names in alike.items():
            shown = names[:_MOST_NAMES] if state == AdapterState.READY and cause == "-" else names
            rest = f" and {len(names) - len(shown)} more" if shown != names else ""
            add_row(table, ", ".join(shown) + rest, title(model), state, cause)
    return table


def _waiting(overview: Overview) -> defaultdict[str, list[str]]:
    """For each GPU, the models that have requests there and are not awake, with how many."""
    waiting = defaultdict(list)
    for model in overview.models:
        for replica in (each for each in model.replicas if each.requests and each.state != State.AWAKE):
            for gpu in replica.gpus:
                waiting[gpu].append(f"{title(model)} ({replica.requests})")
    return waiting


def title(model: ModelOverview) -> str:
    return model.name if model.namespace == "default" else f"{model.namespace}/{model.name}"


def new_table(*headers: str) -> Table:
    table = Table(box=None, pad_edge=False)
    for header in headers:
        table.add_column(header, overflow="fold")
    return table


def add_row(table: Table, *cells: object) -> None:
    table.add_row(*(cell if isinstance(cell, Text) else Text(str(cell)) for cell in cells))


def _task(model: ModelOverview) -> str:
    return f"{model.task}, images" if model.images else model.task or "-"


def _yes(value: bool) -> str:
    return "yes" if value else "no"
