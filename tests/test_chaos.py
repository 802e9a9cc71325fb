from tests import chaos


def test_a_short_chaos_run_loses_nothing(tmp_path):
    outcome = chaos.run(tmp_path, requests=100, faults=6, seed=0)
    assert outcome.passed, outcome
    assert set(outcome.faults) == set(chaos.Chaos.FAULTS)
    assert outcome.turns > 10
