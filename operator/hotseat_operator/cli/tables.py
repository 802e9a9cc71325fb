"""An overview, as tables for a terminal."""

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from hotseat_engine.contract import format_size
from hotseat_operator.api.overview import ModelOverview, Overview


def overview_tables(overview: Overview) -> RenderableType:
    gpus = _table("GPU", "PRODUCT", "CAPACITY", "BOOKED", "CORDONED", "HOLDER", "TURNS")
    for gpu in overview.gpus:
        sizes = map(format_size, (gpu.capacity_bytes, sum(booking.bytes for booking in gpu.bookings)))
        _row(gpus, gpu.name, gpu.product, *sizes, _yes(gpu.cordoned), gpu.holder or "-", gpu.transitions)
    models = _table("MODEL", "READY", "STATE", "GPU", "GRANT", "REQUESTS")
    for model in overview.models:
        replicas = [
            (replica.state, ",".join(replica.gpus), format_size(replica.grant_bytes), str(replica.requests))
            for replica in model.replicas
        ]
        for cells in replicas or [("-",) * 4]:
            _row(models, title(model), _yes(model.ready), *cells)
    notes = [Text(f"{title(model)}: {model.message}") for model in overview.models if model.reason != "Ready"]
    return Group(gpus, "", models, *([Text(), *notes] if notes else []))


def title(model: ModelOverview) -> str:
    return model.name if model.namespace == "default" else f"{model.namespace}/{model.name}"


def _table(*headers: str) -> Table:
    table = Table(box=None, pad_edge=False)
    for header in headers:
        table.add_column(header, overflow="fold")
    return table


def _row(table: Table, *cells: object) -> None:
    table.add_row(*(Text(str(cell)) for cell in cells))


def _yes(value: bool) -> str:
    return "yes" if value else "no"
