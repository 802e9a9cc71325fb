"""A study's figures, as JSON and for a terminal."""

import math
from typing import Any

import msgspec
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from hotseat_operator.simulator.assumptions import as_text, assumptions
from hotseat_operator.simulator.outcome import Outcome
from hotseat_operator.simulator.replay import why_refused
from hotseat_operator.simulator.study import Study


def as_json(study: Study) -> dict[str, Any]:
    own, *baselines = msgspec.to_builtins(study.outcomes)
    document = {"simulated": True, "models": len(study.scenario.models), **own, "baselines": baselines}
    document["assumed"] = msgspec.to_builtins(assumptions(study.scenario, study.run))
    if search := study.search:
        tried = [{"gpus": gpus, "withinMaxWait": share} for gpus, share in search.tried.items()]
        document["fewestGpus"] = {"target": search.target, "gpus": search.gpus, "tried": tried}
    return document


def as_tables(study: Study) -> RenderableType:
    scenario, own = study.scenario, study.outcomes[0]
    title = (
        f"Simulated: {_many(own.requests, 'request')} for {_many(len(scenario.models), 'model')} "
        f"over {scenario.requests[-1].time:,.0f}s, on {_many(own.gpus, 'GPU')}"
    )
    table = Table("", box=None, pad_edge=False)
    for outcome in study.outcomes:
        table.add_column(outcome.policy, justify="right", overflow="fold")
    columns = list(map(_figures, study.outcomes))
    for name in columns[0]:
        table.add_row(name, *(column[name] for column in columns))
    notes = []
    if own.missed:
        worst = ", ".join(f"{model} ({count:,})" for model, count in list(own.missed.items())[:5])
        notes.append(f"Most misses: {worst}")
    if own.refused:
        notes.append(f"Refused: {_many(own.refused, 'request')}, counted as misses. {why_refused(study.run)}")
    if search := study.search:
        tried = ", ".join(f"{_percent(share)} on {gpus}" for gpus, share in search.tried.items())
        found = search.gpus or "none will do, not even one for each model"
        notes.append(f"Fewest GPUs for {100 * search.target:g}% within maxWait: {found} ({tried})")
    assumed = as_text(assumptions(scenario, study.run))
    return Group(Text(title), "", table, *([""] if notes else []), *map(Text, notes), "", assumed)


def _figures(outcome: Outcome) -> dict[str, str]:
    waits = outcome.wait_seconds
    lines = {f"{_many(outcome.lines, 'line')} done at": f"{outcome.lines_done_seconds:,.0f}s"}
    return {
        "Within maxWait": _percent(outcome.within_max_wait),
        "Wait, p50": f"{waits.p50:.2f}s",
        "Wait, p99": f"{waits.p99:.2f}s",
        "Wait, most": f"{waits.max:.2f}s",
        "Past timeout": f"{outcome.timed_out:,}",
        "Swaps": f"{outcome.swaps:,}",
        "Pauses": f"{outcome.pauses:,}",
        "Worker restarts": f"{outcome.restarts:,}",
        "Moves": f"{outcome.moves:,}",
        **(lines if outcome.lines else {}),
    }


def _percent(share: float) -> str:
    """Rounds down, so that a run with a miss never reads as 100%, or as having met its target."""
    return f"{math.floor(share * 10_000 + 1e-9) / 100:.2f}%"


def _many(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
