"""`hotseat simulate`: its flags, and where its results go."""

import enum
import io
import json
import re
import sys
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import TypeAdapter, ValidationError
from rich.console import Console

from hotseat_operator.api.fields import Duration, seconds
from hotseat_operator.api.model_deployment import Sharing, Spec
from hotseat_operator.cli.console import Format, Output, fail, note
from hotseat_operator.policy.terms import Terms
from hotseat_operator.simulator.costs import Costs
from hotseat_shared.sizes import parse_size


class TimeUnit(enum.StrEnum):
    S = "s"
    MS = "ms"
    US = "us"
    NS = "ns"


def _seconds(text: str) -> float:
    """Parses a duration as a manifest writes it, or a plain number of seconds."""
    if re.fullmatch(r"\d{1,9}(\.\d+)?s?|0ms", text):
        return float(text.rstrip("ms"))
    try:
        return seconds(TypeAdapter(Duration).validate_python(text))
    except ValidationError:
        raise typer.BadParameter(f"{text!r} is not a duration; write it like 500ms, 5s or 30m") from None


def _some_seconds(text: str) -> float:
    if (duration := _seconds(text)) < 1e-6:
        raise typer.BadParameter(f"{text!r} is too short; it must be above zero")
    return duration


def _size(text: str) -> int:
    try:
        if text[-1:].isalpha() and (size := parse_size(text.removesuffix("B"))):
            return size
    except ValueError:
        pass
    raise typer.BadParameter(f"{text!r} is not a size above zero with a unit; write it like 128Ki or 79Gi")


def _share(text: str) -> float:
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)%|(0?\.\d+|1\.0+)", text):
        share = float(Decimal(match[1]) / 100 if match[1] else match[2])
        if 0 < share <= 1:
            return share
    raise typer.BadParameter(f"{text!r} is not a share of the requests; write it like 99.5% or 0.995")


def _cost(parser: Any, help: str) -> Any:
    metavar = "SIZE" if parser is _size else "TIME"
    return typer.Option(parser=parser, metavar=metavar, help=help, rich_help_panel="Costs")


def _drawing(help: str, **more: Any) -> Any:
    return typer.Option(help=help, rich_help_panel="Timeline", **more)


def _flag(value: float) -> Any:
    """Formats a default as a user would type it, because Typer passes the default through the parser too."""
    if isinstance(value, float):
        return f"{value:g}s"
    return f"{value / 2**30:.3g}Gi" if value >= 2**30 else f"{value // 2**10}Ki"


def simulate(
    trace: Annotated[
        Path, typer.Option(help="A CSV with time, model, prompt_tokens and output_tokens, or - for stdin.")
    ],
    gpus: Annotated[
        int | None, typer.Option(min=1, max=1000, help="Default: the fewest for --target.")
    ] = None,
    target: Annotated[
        float | None,
        typer.Option(
            parser=_share, metavar="SHARE", help="Find the fewest GPUs with so many within maxWait."
        ),
    ] = None,
    max_wait: Annotated[
        list[str] | None, typer.Option(metavar="[MODEL=]TIME", help="For all models, or one. Default: 5s.")
    ] = None,
    time_unit: Annotated[TimeUnit, typer.Option(help="Of the numbers in the time column.")] = TimeUnit.S,
    baselines: Annotated[bool, typer.Option(help="Run the two simpler policies too.")] = True,
    moves: Annotated[bool, typer.Option(help="Move replicas off a GPU that keeps missing maxWait.")] = True,
    output: Output = Format.TEXT,
    timeline: Annotated[
        bool, typer.Option("--timeline", help="Draw turns.", rich_help_panel="Timeline")
    ] = False,
    svg: Annotated[Path | None, _drawing("Draw them in this file.")] = None,
    start: Annotated[
        float | None, _drawing("Default: the busiest stretch.", parser=_seconds, metavar="TIME")
    ] = None,
    span: Annotated[float, _drawing("How much to draw.", parser=_some_seconds, metavar="TIME")] = _flag(60.0),
    gpu_memory: Annotated[int, _cost(_size, "What a GPU can grant.")] = _flag(Costs.gpu_memory),
    weights: Annotated[int, _cost(_size, "A model's weights.")] = _flag(Costs.weights),
    context: Annotated[int, _cost(_size, "What a sleeping worker holds.")] = _flag(Costs.context),
    min_kv: Annotated[int, _cost(_size, "The least KV of an awake model.")] = _flag(Costs.min_kv),
    kv_per_token: Annotated[int, _cost(_size, "One token's KV.")] = _flag(Costs.kv_per_token),
    copy_per_gib: Annotated[float, _cost(_some_seconds, "Host to GPU.")] = _flag(Costs.copy_per_gib),
    decode_step: Annotated[float, _cost(_some_seconds, "Whatever the batch.")] = _flag(Costs.decode_step),
    hand_over: Annotated[float, _cost(_seconds, "A swap's two ledger writes.")] = _flag(Costs.hand_over),
    restart: Annotated[float, _cost(_seconds, "A stopped worker's start.")] = _flag(Costs.restart),
    pod_start: Annotated[float, _cost(_seconds, "A moved replica's Pod.")] = _flag(Costs.pod_start),
    load: Annotated[float, _cost(_seconds, "A moved replica's first load.")] = _flag(Costs.load),
    prefill_rate: Annotated[
        int, typer.Option(min=1, max=10**12, help="Tokens a second.", rich_help_panel="Costs")
    ] = Costs.prefill_rate,
    max_num_seqs: Annotated[
        int, typer.Option(min=1, max=10**6, help="Requests in a step.", rich_help_panel="Costs")
    ] = Costs.max_num_seqs,
    kv_offload: Annotated[
        bool, typer.Option(help="Copy paused requests' KV, and recompute none.", rich_help_panel="Costs")
    ] = Costs.kv_offload,
) -> None:
    """Replay a trace through the real policy in virtual time, to see how many GPUs it needs."""
    from hotseat_operator.simulator import timeline as drawing
    from hotseat_operator.simulator.figures import as_json, as_tables
    from hotseat_operator.simulator.replay import Scenario
    from hotseat_operator.simulator.study import Study
    from hotseat_operator.simulator.trace import Unusable, read_trace

    if gpus is None and target is None:
        fail("give --gpus N, or --target 99.5% to find the fewest", status=2)
    costs = Costs(
        gpu_memory=gpu_memory,
        weights=weights,
        context=context,
        min_kv=min_kv,
        kv_per_token=kv_per_token,
        max_num_seqs=max_num_seqs,
        copy_per_gib=copy_per_gib,
        decode_step=decode_step,
        prefill_rate=prefill_rate,
        hand_over=hand_over,
        restart=restart,
        pod_start=pod_start,
        load=load,
        kv_offload=kv_offload,
    )
    terms = dict(map(_terms, max_wait or []))
    try:
        requests = read_trace(sys.stdin.buffer.read() if str(trace) == "-" else trace.read_bytes(), time_unit)
        scenario = Scenario(requests, costs, terms.pop("", Terms()), terms, moves)
        if unknown := sorted(terms.keys() - scenario.models):
            fail(f"--max-wait names {unknown[0]!r}, and the trace has no such model", status=2)
        study = Study.of(scenario, gpus, target, baselines=baselines)
    except OSError as error:
        fail(f"cannot read {trace}: {error.strerror}")
    except Unusable as error:
        fail(f"{trace}: {error}")

    if isinstance(sys.stdout, io.TextIOWrapper):
        # Model names and the timeline may hold characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="replace")
    console, as_text = Console(), output == Format.TEXT
    if as_text:
        console.print(as_tables(study))
    else:
        print(json.dumps(as_json(study), indent=2))
    if timeline or svg:
        turns = drawing.timeline(
            study.run, drawing.busiest_start(study.run, span) if start is None else start, span
        )
        if timeline:
            print("\n" + drawing.as_text(turns, console.width), file=sys.stdout if as_text else sys.stderr)
        if svg:
            _write(svg, drawing.as_svg(turns))
    if study.search and study.search.gpus is None:
        fail("no number of GPUs meets --target; lower it, or raise --max-wait")


def _terms(flag: str) -> tuple[str, Terms]:
    model, _, duration = flag.rpartition("=")
    try:
        sharing = Sharing.model_validate({"maxWait": f"{_some_seconds(duration):f}s"})
    except (typer.BadParameter, ValidationError):
        fail(f"--max-wait is {flag!r}; write it like 5s or batch=30m, from 1ms to 240h", status=2)
    return model, Terms.of(Spec(model="simulated", sharing=sharing))


def _write(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        fail(f"cannot write {path}: {error.strerror}")
    note(f"the timeline is in {path}")
