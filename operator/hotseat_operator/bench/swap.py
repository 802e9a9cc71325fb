"""Times the switch between models: from a request for the other model to its first token."""

import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from hotseat_operator.bench.client import Client, Failure, Streamed
from hotseat_operator.bench.spread import Spread, spread


@dataclass(frozen=True)
class Asking:
    prompt: str
    max_tokens: int
    chat: bool


class Switches(msgspec.Struct, frozen=True, rename="camel"):
    models: list[str]
    rounds: int
    # How many rounds were timed. A round that follows a failure is left out if it needed no switch.
    switches: int
    failures: int
    # How often each error message was seen.
    errors: dict[str, int]
    prompt_tokens: int | None
    switch_seconds: Spread | None
    # These times are of a second request to the model that has just answered, which needs no switch.
    warm_seconds: Spread | None
    by_model: dict[str, Spread | None]
    # Each switch's seconds, model by model.
    samples: list[float]


async def chosen_models(client: Client, named: list[str]) -> list[str]:
    """Returns the named models, or else the first two that the server lists."""
    models = await client.named(list(dict.fromkeys(named))) if named else (await client.models())[:2]
    if len(models) < 2:
        source = "--model names" if named else "the server lists"
        raise Failure(f"a switch needs two models, and {source} {f'only {models[0]}' if models else 'none'}")
    return models


async def time_switches(
    client: Client, models: list[str], rounds: int, asking: Asking, advance: Callable[[], None]
) -> Switches:
    """Asks the next model in each round. It calls `advance` after each first load, and after each round."""
    numbers = itertools.count(1)

    async def ask(model: str) -> Streamed:
        # No two prompts begin alike, so a prefix cache has at most the chat template's opening.
        prompt = f"{next(numbers)}. {asking.prompt}"
        return await client.stream(model, prompt, max_tokens=asking.max_tokens, chat=asking.chat)

    # A first load may download or convert, which is no part of a switch.
    for model in models:
        try:
            prompt_tokens = (await ask(model)).prompt_tokens
        except Failure as failure:
            raise Failure(f"model {model}: {failure}") from failure
        advance()

    times: dict[str, list[float]] = {model: [] for model in models}
    warm: list[float] = []
    errors: Counter[str] = Counter()
    last = models[-1]
    for model in itertools.islice(itertools.cycle(models), rounds):
        try:
            first_token = (await ask(model)).arrivals[0]
            if model != last:
                times[model].append(first_token)
            last = model
            warm.append((await ask(model)).arrivals[0])
        except Failure as failure:
            errors[f"model {model}: {failure}"] += 1
        advance()
    every = [seconds for each in times.values() for seconds in each]
    return Switches(
        models=models,
        rounds=rounds,
        switches=len(every),
        failures=errors.total(),
        errors=dict(errors),
        prompt_tokens=prompt_tokens,
        switch_seconds=spread(every),
        warm_seconds=spread(warm),
        by_model={model: spread(each) for model, each in times.items()},
        samples=every,
    )
