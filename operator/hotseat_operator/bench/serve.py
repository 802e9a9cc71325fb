"""Puts a server under load, and sums up the latencies and the throughput that its clients see."""

import asyncio
import itertools
import random
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import msgspec

from hotseat_operator.bench.client import GREEDY, Client, Failure, Sampling, Streamed
from hotseat_operator.bench.prompts import Prompt
from hotseat_operator.bench.spread import percentile


@dataclass(frozen=True)
class Load:
    models: list[str]
    requests: int
    # These limit how many requests are open at once, and how many start in a second. None sets no limit.
    concurrency: int | None
    rate: float | None
    max_tokens: int
    ignore_eos: bool
    chat: bool
    sampling: Sampling = GREEDY


class Latency(msgspec.Struct, frozen=True):
    mean: float
    p50: float
    p90: float
    p99: float
    max: float


class Served(msgspec.Struct, frozen=True, rename="camel"):
    """The result of `bench serve`. Except for the failures, its figures cover completed requests only."""

    models: list[str]
    concurrency: int | None
    rate: float | None
    temperature: float
    top_p: float | None
    requests: int
    completed: int
    failures: int
    # How often each error message was seen.
    errors: dict[str, int]
    seconds: float
    prompt_tokens: int | None
    output_tokens: int
    # False where a server sent no usage, so that a chunk had to count as a token.
    counted_by_server: bool
    requests_per_second: float
    output_tokens_per_second: float
    total_tokens_per_second: float | None
    ttft_seconds: Latency | None
    tpot_seconds: Latency | None
    itl_seconds: Latency | None
    e2e_seconds: Latency | None


async def warm_up(client: Client, load: Load) -> None:
    """Loads each model, and finds a wrong name or key early. It uses none of the run's own prompts."""
    for model in load.models:
        try:
            await client.stream(model, "Hello", max_tokens=1, chat=load.chat, sampling=load.sampling)
        except Failure as failure:
            raise Failure(f"model {model}: {failure}") from failure


async def put_under_load(
    client: Client, load: Load, prompts: Iterator[Prompt], rng: random.Random, advance: Callable[[], None]
) -> Served:
    """Sends the requests to the models in rotation. It calls `advance` as each request ends."""
    answers: list[Streamed] = []
    errors: Counter[str] = Counter()
    slots = asyncio.Semaphore(load.concurrency or load.requests)

    async def ask(model: str, prompt: Prompt) -> None:
        most = prompt.max_tokens or load.max_tokens
        try:
            answers.append(
                await client.stream(
                    model,
                    prompt.content,
                    max_tokens=most,
                    chat=load.chat,
                    ignore_eos=load.ignore_eos,
                    sampling=load.sampling,
                )
            )
        except Failure as failure:
            errors[f"model {model}: {failure}"] += 1
        slots.release()
        advance()

    due = began = time.perf_counter()
    async with asyncio.TaskGroup() as tasks:
        for model in itertools.islice(itertools.cycle(load.models), load.requests):
            await asyncio.sleep(due - time.perf_counter())
            await slots.acquire()
            tasks.create_task(ask(model, next(prompts)))
            # The gap counts from when the last request was due, so that a slow client does not lower the
            # rate.
            due += rng.expovariate(load.rate) if load.rate else 0
    return summed(load, answers, errors, time.perf_counter() - began)


def summed(load: Load, answers: list[Streamed], errors: Counter[str], seconds: float) -> Served:
    output_counts = [
        len(each.arrivals) if each.output_tokens is None else each.output_tokens for each in answers
    ]
    prompt_counts = [answer.prompt_tokens for answer in answers if answer.prompt_tokens is not None]
    read = sum(prompt_counts) if len(prompt_counts) == len(answers) else None
    per_token = [
        (answer.ended - answer.arrivals[0]) / (count - 1)
        for answer, count in zip(answers, output_counts, strict=True)
        if count > 1
    ]
    gaps = [after - before for answer in answers for before, after in itertools.pairwise(answer.arrivals)]
    return Served(
        models=load.models,
        concurrency=load.concurrency,
        rate=load.rate,
        temperature=load.sampling.temperature,
        top_p=load.sampling.top_p,
        requests=load.requests,
        completed=len(answers),
        failures=errors.total(),
        errors=dict(errors.most_common()),
        seconds=seconds,
        prompt_tokens=read,
        output_tokens=sum(output_counts),
        counted_by_server=all(answer.output_tokens is not None for answer in answers),
        requests_per_second=len(answers) / seconds,
        output_tokens_per_second=sum(output_counts) / seconds,
        total_tokens_per_second=None if read is None else (read + sum(output_counts)) / seconds,
        ttft_seconds=_latency([answer.arrivals[0] for answer in answers]),
        tpot_seconds=_latency(per_token),
        itl_seconds=_latency(gaps),
        e2e_seconds=_latency([answer.ended for answer in answers]),
    )


def _latency(seconds: list[float]) -> Latency | None:
    if not seconds:
        return None
    ranked = sorted(seconds)
    return Latency(statistics.fmean(ranked), *(percentile(ranked, percent) for percent in (50, 90, 99, 100)))
