import pytest

from tests.chaos import storm
from tests.chaos.cases import OTHER_MODELS, TEXT_MODELS
from tests.chaos.faults import Chaos


@pytest.mark.parametrize(
    "models", [TEXT_MODELS, pytest.param(OTHER_MODELS, marks=pytest.mark.long)], ids=" ".join
)
def test_a_short_chaos_run_loses_nothing(tmp_path, models):
    outcome = storm.run(tmp_path, storm.Plan(requests=100, faults=6), models)
    assert outcome.passed, str(outcome)
    assert set(outcome.faults) == set(Chaos.FAULTS)
    assert outcome.turns > 10
    assert outcome.batch_lines
    assert outcome.steps_ahead or storm.RUNS_AHEAD not in models
    assert models != TEXT_MODELS or set(outcome.apis) == {"completions", "chat", "responses", "messages"}
