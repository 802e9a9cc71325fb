"""Swaps under `hotseat up`, between a model with default settings and one that sleeps on disk and stops."""

import json

import pytest

from tests.asking import ask
from tests.models import write_tiny_model
from tests.operator.commands import hotseat
from tests.operator.local.machines import states, status, write
from tests.operator.resources import manifest
from tests.processes import serving


@pytest.fixture(scope="module")
def up(tmp_path_factory):
    folder = tmp_path_factory.mktemp("up")
    model = str(write_tiny_model(folder / "model", inner=16384))
    file = write(
        folder,
        manifest("a", model=model),
        manifest(
            "b", model=model, sharing={"sleepLevel": 2, "stopAfter": "1s"}, args=["--kv-offloading-size", "0"]
        ),
    )
    with serving(folder, "hotseat", "up", "-f", file, "--device=cpu:20Mi") as up:
        up.wait_until(lambda: [model["ready"] for model in status(up)["models"]] == [True, True])
        yield up


def test_a_long_prompt_is_still_cached_after_a_swap_only_where_kv_is_offloaded(up):
    api = up.api
    answers = [api.completions.create(model=name, prompt="x" * 170, temperature=0) for name in "abab"]
    assert [answer.usage.prompt_tokens_details.cached_tokens for answer in answers] == [0, 0, 160, 0]
    assert len({answer.choices[0].text for answer in answers}) == 1


def test_an_idle_model_is_stopped_stays_ready_and_answers_as_before(up):
    before = ask(up.api, 1, model="b")
    up.wait_until(lambda: states(up)["b"] == ["Stopped"])
    assert (len(up.workers), status(up)["models"][1]["ready"]) == (1, True)
    assert ask(up.api, 1, model="b") == before


def test_each_round_of_bench_swap_is_a_turn(up):
    turns = status(up)["gpus"][0]["transitions"]
    result = hotseat("bench", "swap", "--url", up.url, "--rounds=6", "--completions", "-o", "json")
    shown = json.loads(result.stdout)
    assert (result.exit_code, shown["models"], shown["switches"], shown["failures"]) == (0, ["a", "b"], 6, 0)
    assert 0 < shown["switchSeconds"]["p50"] <= shown["switchSeconds"]["p99"]
    assert status(up)["gpus"][0]["transitions"] >= turns + 6
