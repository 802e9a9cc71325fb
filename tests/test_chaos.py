import pytest

from tests import chaos


@pytest.mark.parametrize(
    "models", [chaos.TEXT_MODELS, pytest.param(chaos.OTHER_MODELS, marks=pytest.mark.long)], ids=" ".join
)
def test_a_short_chaos_run_loses_nothing(tmp_path, models):
    outcome = chaos.run(tmp_path, requests=100, faults=6, seed=0, models=models)
    assert outcome.passed, outcome
    assert set(outcome.faults) == set(chaos.Chaos.FAULTS)
    assert outcome.turns > 10
