"""`hotseat simulate`: its flags, and where its results go."""

import enum
import io
import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from hotseat_operator.cli.console import Format, Output, fail, note
from hotseat_operator.cli.simulate.flags import any_seconds, share, some_seconds, some_size
from hotseat_operator.simulator.costs import Costs
from hotseat_shared.sizes import format_size


class TimeUnit(enum.StrEnum):
    S = "s"
    MS = "ms"
    US = "us"
    NS = "ns"


def _machine(parser: Any, help: str) -> Any:
    metavar = "SIZE" if parser is some_size else "TIME"
    return typer.Option(parser=parser, metavar=metavar, help=help, rich_help_panel="Machines")


def _model(metavar: str, help: str) -> Any:
    """A flag for all models, or for one. `flags.by_model` reads it."""
    return typer.Option(metavar=f"[MODEL=]{metavar}", help=help, rich_help_panel="Models")


def _drawing(help: str, **more: Any) -> Any:
    return typer.Option(help=help, rich_help_panel="Timeline", **more)


def _flag(value: float) -> Any:
    """Formats a default as a user would type it, because Typer passes the default through the parser too."""
    return f"{value:g}s" if isinstance(value, float) else format_size(value)


def simulate(
    ctx: typer.Context,
    trace: Annotated[
        Path, typer.Option(help="A CSV with time, model, prompt_tokens and output_tokens, or - for stdin.")
    ],
    more_files: Annotated[list[Path] | None, typer.Argument(hidden=True, metavar="")] = None,
    files: Annotated[
        list[Path] | None,
        typer.Option("--filename", "-f", help="Manifests that give models their sizes and settings."),
    ] = None,
    gpus: Annotated[
        int | None, typer.Option(min=1, max=1000, help="Default: the fewest for --target.")
    ] = None,
    target: Annotated[
        float | None,
        typer.Option(parser=share, metavar="SHARE", help="Find the fewest GPUs with so many within maxWait."),
    ] = None,
    time_unit: Annotated[TimeUnit, typer.Option(help="Of the numbers in the time column.")] = TimeUnit.S,
    baselines: Annotated[bool, typer.Option(help="Run the two simpler policies too.")] = True,
    moves: Annotated[bool, typer.Option(help="Move replicas off a GPU that keeps missing maxWait.")] = True,
    output: Output = Format.TEXT,
    max_wait: Annotated[list[str] | None, _model("TIME", "Default: 5s.")] = None,
    weights: Annotated[list[str] | None, _model("SIZE", "On each GPU. Default: an 8B model's, 15Gi.")] = None,
    context: Annotated[list[str] | None, _model("SIZE", "What a sleeping worker holds.")] = None,
    activations: Annotated[list[str] | None, _model("SIZE", "What an awake one needs for a step.")] = None,
    kv_per_token: Annotated[list[str] | None, _model("SIZE", "One token's KV. Default: 128Ki.")] = None,
    min_kv: Annotated[list[str] | None, _model("SIZE", "The least KV of a turn.")] = None,
    kv_offloading_size: Annotated[list[str] | None, _model("SIZE", "Host memory for KV.")] = None,
    kv_offload: Annotated[
        bool | None,
        typer.Option(help="Keep paused requests' KV in host memory. Default: on.", rich_help_panel="Models"),
    ] = None,
    max_model_len: Annotated[list[str] | None, _model("N", "The longest request. Default: 131072.")] = None,
    max_num_seqs: Annotated[list[str] | None, _model("N", "Requests in a step. Default: 128.")] = None,
    decode_step: Annotated[list[str] | None, _model("TIME", "Whatever the batch. Default: 7ms.")] = None,
    prefill_rate: Annotated[list[str] | None, _model("N", "Tokens a second. Default: 30000.")] = None,
    gpu_memory: Annotated[int, _machine(some_size, "What a GPU can grant.")] = _flag(Costs.gpu_memory),
    host_memory: Annotated[int | None, _machine(some_size, "Of each host. Default: enough.")] = None,
    gpus_per_host: Annotated[
        int,
        typer.Option(min=1, max=1000, help="They share its memory.", rich_help_panel="Machines"),
    ] = Costs.gpus_per_host,
    copy_per_gib: Annotated[float, _machine(some_seconds, "Host to GPU.")] = _flag(Costs.copy_per_gib),
    hand_over: Annotated[float, _machine(any_seconds, "A swap's ledger writes.")] = _flag(Costs.hand_over),
    restart: Annotated[float, _machine(any_seconds, "A stopped worker's start.")] = _flag(Costs.restart),
    pod_start: Annotated[float, _machine(any_seconds, "A moved replica's Pod.")] = _flag(Costs.pod_start),
    load: Annotated[float, _machine(any_seconds, "A moved replica's first load.")] = _flag(Costs.load),
    timeline: Annotated[
        bool, typer.Option("--timeline", help="Draw turns.", rich_help_panel="Timeline")
    ] = False,
    svg: Annotated[Path | None, _drawing("Draw them in this file.")] = None,
    start: Annotated[
        float | None, _drawing("Default: the busiest stretch.", parser=any_seconds, metavar="TIME")
    ] = None,
    span: Annotated[float, _drawing("How much to draw.", parser=some_seconds, metavar="TIME")] = _flag(60.0),
) -> None:
    """Replay a trace through the real arbiter in virtual time, to see how many GPUs it needs."""
    from hotseat_operator.cli.simulate.inputs import read_inputs
    from hotseat_operator.simulator import timeline as drawing
    from hotseat_operator.simulator.figures import as_json, as_tables
    from hotseat_operator.simulator.replay import Scenario
    from hotseat_operator.simulator.study import Study
    from hotseat_operator.simulator.trace import Unusable

    if gpus is None and target is None:
        fail("give --gpus N, or --target 99.5% to find the fewest", status=2)
    if more_files and not files:
        fail(
            f"{more_files[0]} follows no flag; give manifests with -f, and a trace with --trace",
            status=2,
        )
    costs = Costs(
        gpu_memory=gpu_memory,
        host_memory=host_memory,
        gpus_per_host=gpus_per_host,
        copy_per_gib=copy_per_gib,
        hand_over=hand_over,
        restart=restart,
        pod_start=pod_start,
        load=load,
    )
    try:
        requests, models = read_inputs(trace, time_unit, [*(files or []), *(more_files or [])], ctx.params)
        study = Study.of(Scenario(requests, models, costs, moves), gpus, target, baselines=baselines)
    except Unusable as error:
        fail(str(error))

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


def _write(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        fail(f"cannot write {path}: {error.strerror}")
    note(f"the timeline is in {path}")
