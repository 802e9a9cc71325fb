"""Whole engines on a real GPU, as users run them. These need no network."""

import json

import pytest
import yaml

from tests.asking import at_once, under_load
from tests.operator.resources import manifest
from tests.processes import engine_alone, run, serving

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def expected(tmp_path_factory, tiny_model):
    with engine_alone(tmp_path_factory.mktemp("cpu"), tiny_model, "--device=cpu:64Mi") as engine:
        return at_once(engine.api, 8)


def test_an_engine_gives_the_cpus_answers_also_after_sleeps_and_a_killed_worker(
    tmp_path, tiny_model, expected
):
    with engine_alone(tmp_path, tiny_model, "--device=cuda:0", "--enable-sleep-mode") as engine:
        assert (at_once(engine.api, 8), engine.metric("hotseat_degraded")) == (expected, 0)
        for level in (1, 2):
            assert [engine.http(path, b"")[0] for path in (f"/sleep?level={level}", "/wake_up")] == [200, 200]
            assert at_once(engine.api, 8) == expected
        with under_load(engine.api, ["m"]):
            engine.worker.kill()
            assert at_once(engine.api, 8) == expected


def test_hotseat_up_finds_the_gpu_healthy_and_serves_two_models_on_it(tmp_path, tiny_model, expected):
    assert run("hotseat", "health").returncode == 0
    file = tmp_path / "models.yaml"
    file.write_text(yaml.safe_dump_all(manifest(name, model=str(tiny_model)) for name in "ab"))
    with serving(tmp_path, "hotseat", "up", "-f", file, "--device=cuda:0") as up:
        up.wait_until(lambda: [m["ready"] for m in json.loads(up.http("/status")[1])["models"]] == [True] * 2)
        assert [at_once(up.api, 8, model=name) for name in "ab"] == [expected] * 2
