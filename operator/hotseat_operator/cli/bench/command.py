"""`hotseat bench`: measures any OpenAI server from outside."""

import asyncio
import contextlib
import itertools
import math
import random
from collections.abc import Callable, Coroutine, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import msgspec
import typer
from rich.console import Console

from hotseat_operator.cli.console import Format, Output, fail, note

if TYPE_CHECKING:
    from hotseat_operator.bench.serve import Served
    from hotseat_operator.bench.swap import Switches

app = typer.Typer(help="Measure any OpenAI server.", no_args_is_help=True)

_Result = TypeVar("_Result", "Served", "Switches")
_CONCURRENCY, _REQUESTS, _MOST_ERRORS = 8, 100, 10

Url = Annotated[str, typer.Option(help="The server, with or without /v1.")]
Chat = Annotated[
    bool, typer.Option("--chat/--completions", help="A model without a chat template needs the latter.")
]
ApiKey = Annotated[str | None, typer.Option(envvar="OPENAI_API_KEY")]
Timeout = Annotated[float, typer.Option(min=0.001, max=1e6, help="Seconds for each request.")]


@app.command()
def serve(
    url: Url,
    model: Annotated[
        list[str] | None,
        typer.Option("--model", "-m", help="Several get requests in turn. Default: the first of /v1/models."),
    ] = None,
    prompts: Annotated[
        Path | None, typer.Option(help="A JSONL file, or - for stdin. Default: random words.")
    ] = None,
    requests: Annotated[
        int | None,
        typer.Option("--requests", "--num-prompts", "-n", min=1, help=f"Default: each line, or {_REQUESTS}."),
    ] = None,
    concurrency: Annotated[
        int | None,
        typer.Option(
            "--concurrency",
            "--max-concurrency",
            "-c",
            min=1,
            help=f"The most requests open at once. Default: {_CONCURRENCY}, and with --rate no limit.",
        ),
    ] = None,
    rate: Annotated[
        float | None,
        typer.Option("--rate", "--request-rate", min=1e-6, help="Requests a second, at random times."),
    ] = None,
    words: Annotated[int, typer.Option(min=1, help="In a random prompt. Each is about a token.")] = 128,
    max_tokens: Annotated[int, typer.Option(min=1, help="Unless the prompt's line has its own.")] = 128,
    ignore_eos: Annotated[
        bool, typer.Option("--ignore-eos", help="Have each answer run to its most tokens.")
    ] = False,
    temperature: Annotated[float, typer.Option(help="0 decodes greedily.")] = 0,
    top_p: Annotated[
        float | None, typer.Option(help="Needs a --temperature above 0. Default: the server's own.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Repeats a run's prompts and arrivals.")] = None,
    chat: Chat = True,
    api_key: ApiKey = None,
    timeout: Timeout = 600,
    output: Output = Format.TEXT,
) -> None:
    """Measure latency and throughput under load."""
    from hotseat_operator.bench.client import Failure, Sampling, connected
    from hotseat_operator.bench.prompts import random_prompts, read_prompts
    from hotseat_operator.bench.serve import Load, put_under_load, warm_up
    from hotseat_operator.cli.bench.tables import show_served
    from hotseat_shared.http.sockets import allow_many_connections

    if not 0 <= temperature < math.inf:
        fail(f"--temperature is {temperature:g}; give a number from 0 up")
    if top_p is not None and not 0 < top_p <= 1:
        fail(f"--top-p is {top_p:g}; give a number above 0 and at most 1")
    if top_p is not None and not temperature:
        fail("--top-p does nothing in greedy decoding; add a --temperature above 0")

    async def measure() -> "Served":
        lines = read_prompts(prompts, chat=chat) if prompts else []
        count, rng = requests or len(lines) or _REQUESTS, random.Random(seed)
        if 0 < len(lines) < count:
            note(f"the {len(lines)} prompts repeat, which a prefix cache makes faster")
        async with connected(url, api_key=api_key, timeout=timeout) as client:
            if not (models := await client.named(model) if model else (await client.models())[:1]):
                raise Failure("the server lists no model; name one with --model")
            at_once = concurrency or (None if rate else _CONCURRENCY)
            load = Load(
                models, count, at_once, rate, max_tokens, ignore_eos, chat, Sampling(temperature, top_p)
            )
            note(f"sending {count} requests to {', '.join(models)} at {url}")
            await warm_up(client, load)
            asked = itertools.cycle(lines) if lines else random_prompts(words, rng)
            with _progress("serving", count, at_each_step=False) as advance:
                return await put_under_load(client, load, asked, rng, advance)

    allow_many_connections()
    _report(measure(), show_served, output, "the requests")


@app.command()
def swap(
    url: Url,
    model: Annotated[
        list[str] | None,
        typer.Option("--model", "-m", help="Give two or more. Default: the first two of /v1/models."),
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Switches to time.")] = 20,
    prompt: Annotated[str, typer.Option(help="Each request puts its number first.")] = "What is a GPU?",
    max_tokens: Annotated[int, typer.Option(min=1)] = 4,
    chat: Chat = True,
    api_key: ApiKey = None,
    timeout: Timeout = 600,
    output: Output = Format.TEXT,
) -> None:
    """Time the switch between models, from a request for the other model to its first token."""
    from hotseat_operator.bench.client import connected
    from hotseat_operator.bench.swap import Asking, chosen_models, time_switches
    from hotseat_operator.cli.bench.tables import show_switches

    async def measure() -> "Switches":
        async with connected(url, api_key=api_key, timeout=timeout) as client:
            models = await chosen_models(client, model or [])
            note(f"switching between {' and '.join(models)} at {url}")
            # The bar is drawn only between requests, so that drawing never slows a timed request.
            with _progress("switching", len(models) + rounds, at_each_step=True) as advance:
                return await time_switches(client, models, rounds, Asking(prompt, max_tokens, chat), advance)

    _report(measure(), show_switches, output, f"{rounds} rounds")


@contextlib.contextmanager
def _progress(doing: str, total: int, *, at_each_step: bool) -> Iterator[Callable[[], None]]:
    """Shows a bar, and yields the function that advances it. It is drawn at each step, or twice a second."""
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    with Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=console,
        auto_refresh=not at_each_step,
        refresh_per_second=2,
        transient=True,
        disable=not console.is_terminal,
    ) as bar:
        task = bar.add_task(doing, total=total)
        yield lambda: bar.update(task, advance=1, refresh=at_each_step)


def _report(
    measuring: Coroutine[None, None, _Result], show: Callable[[_Result], None], output: Format, whole: str
) -> None:
    from hotseat_operator.bench.client import Failure

    try:
        result = asyncio.run(measuring)
    except Failure as failure:
        fail(str(failure))
    if output == Format.JSON:
        print(msgspec.json.format(msgspec.json.encode(result)).decode())
    else:
        show(result)
    if result.failures:
        errors = list(result.errors.items())[:_MOST_ERRORS]
        fail(*(f"{count} of {whole}: {message}" for message, count in errors))
