"""A real engine under an arbiter: its grant follows its requests, and a long prompt can be paused."""

import asyncio
import random

import openai
import pytest

from hotseat_engine.contract import REACH_TOKENS, Patience, State
from tests.engine.front.controlled import OVERHEAD, dialled, started
from tests.models import write_tiny_model


@pytest.fixture(scope="module")
def running(tmp_path_factory, saboteur):
    """A chunk of its arena holds the KV of 1,024 tokens."""
    folder = tmp_path_factory.mktemp("engine")
    model = write_tiny_model(folder / "model", head_dim=128, max_position_embeddings=8192)
    with started(folder, model, **saboteur.environment) as server_and_url:
        yield server_and_url


@pytest.fixture
async def engine(running):
    async with dialled(*running) as engine:
        await engine.send(Patience(600))
        await engine.grant(engine.report.footprint.serving)
        yield engine


def ask(engine, length, tokens=4, seed=0):
    prompt = random.Random(seed).choices(range(256), k=length)
    settings = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "extra_body": {"ignore_eos": True}}
    return asyncio.create_task(asyncio.to_thread(engine.server.api.completions.create, model="m", **settings))


async def test_the_least_grant_serves_an_ordinary_request_and_a_long_one_asks_for_more(engine):
    sizes = engine.report.footprint
    assert sizes.dozing < sizes.serving < sizes.minimum / 1.5
    assert (await ask(engine, 100)).usage.completion_tokens == 4
    long = ask(engine, 4000)
    report = await engine.until(lambda report: report.demand.longest == 4004 and not report.serving)
    assert report.state == State.AWAKE
    await engine.offer(sizes.floor(report.demand.longest))
    assert (await long).usage.completion_tokens == 4


async def test_a_request_that_outgrows_its_grant_goes_on_with_no_token_computed_twice(engine):
    sizes, before = engine.report.footprint, engine.server.metric("hotseat_computed_tokens_total")
    prompt = sizes.shortened(sizes.serving).max_model_len - REACH_TOKENS
    growing = ask(engine, prompt, REACH_TOKENS + 40, seed=1)
    report = await engine.until(lambda report: report.demand.longest > prompt + REACH_TOKENS)
    assert not report.serving
    await engine.grant(OVERHEAD)
    await engine.offer(sizes.floor(report.demand.longest))
    assert engine.server.metric("vllm:generation_tokens_total") >= REACH_TOKENS
    usage = (await growing).usage
    assert engine.server.metric("hotseat_computed_tokens_total") - before == usage.total_tokens - 1


async def test_only_the_long_request_times_out_and_those_behind_it_are_then_served(engine):
    await engine.send(Patience(0.5))
    long = ask(engine, 4000, seed=2)
    await engine.until(lambda report: report.demand.longest == 4004)
    assert (await ask(engine, 100)).usage.completion_tokens == 4
    with pytest.raises(openai.InternalServerError, match="did not get its device"):
        await long


async def test_a_long_prompt_is_paused_between_short_steps_and_loses_nothing(engine, saboteur):
    sizes, metric = engine.report.footprint, engine.server.metric
    computed, made = metric("hotseat_computed_tokens_total"), metric("vllm:generation_tokens_total")
    await engine.send(Patience(600, step_seconds=0.001))
    await engine.grant(OVERHEAD)
    saboteur.plan({"sleep": 0.05})
    long = ask(engine, 2000, seed=3)
    await engine.until(lambda report: report.demand.prefill == 2000)
    for _ in range(3):
        await engine.offer(sizes.serving)
        await engine.until(lambda report: report.serving)
        await engine.grant(OVERHEAD)
    assert metric("vllm:generation_tokens_total") == made
    saboteur.plan()
    await engine.send(Patience(600))
    await engine.offer(sizes.serving)
    assert (await long).usage.total_tokens - 1 == metric("hotseat_computed_tokens_total") - computed
    assert (await engine.until(lambda report: not report.demand.requests)).prefill_rate > 0
