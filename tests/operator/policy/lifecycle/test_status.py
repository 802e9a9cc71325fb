import pytest

from hotseat_engine.contract import PROTOCOL, Problem, Report, State
from hotseat_operator.policy.lifecycle.sizing import sizing_from
from hotseat_operator.policy.lifecycle.status import SIZING, ReplicaFacts, summarize
from tests.operator.resources import model

BROKEN = Problem("CorruptWeights", "a file is cut off")


def replica(state, *, loaded=True, problem=None, current=True):
    report = Report(PROTOCOL, "i", state, loaded=loaded, problem=problem)
    return ReplicaFacts("pod", ("gpu",), "http://pod", report, 0, current)


def conditions(facts, unplaced=None, **spec):
    status = summarize(model(**spec), facts, unplaced=unplaced)
    return {condition.type: (condition.holds, condition.reason) for condition in status.conditions}


@pytest.mark.parametrize("state", [State.AWAKE, State.DOZING, State.ASLEEP, State.STOPPED, State.LOADING])
def test_a_model_that_has_loaded_is_ready_awake_or_not(state):
    assert conditions([replica(state)]) == {
        "Ready": (True, "Ready"),
        "Scheduled": (True, "Scheduled"),
        "Progressing": (False, "Complete"),
        "Degraded": (False, "AsExpected"),
    }


def test_a_model_on_its_way_is_progressing():
    assert conditions([], SIZING)["Progressing"] == (True, "Sizing")
    loading = conditions([replica(State.LOADING, loaded=False)])
    assert (loading["Ready"], loading["Progressing"]) == ((False, "Loading"), (True, "Loading"))


def test_a_failed_replica_gives_its_cause():
    failed = conditions([replica(State.FAILED, problem=BROKEN)])
    assert failed["Ready"] == failed["Progressing"] == (False, "CorruptWeights")


def test_an_old_replica_keeps_the_model_ready_when_the_new_spec_is_bad():
    found = conditions([replica(State.ASLEEP, current=False)], BROKEN)
    assert found["Ready"] == (True, "Ready")
    assert found["Progressing"] == (False, "CorruptWeights")
    assert found["Degraded"] == (True, "CorruptWeights")


def test_a_replica_on_the_plain_path_is_degraded():
    assert conditions([replica(State.AWAKE, problem=Problem("PlainPath", ""))])["Degraded"] == (
        True,
        "PlainPath",
    )


def test_a_model_with_zero_replicas_is_not_ready_and_says_scaled_to_zero():
    assert conditions([], replicas=0)["Ready"] == (False, "ScaledToZero")


def test_a_condition_keeps_its_time_while_its_status_stays():
    ready = model()
    first = summarize(ready, [replica(State.AWAKE)], unplaced=None)
    long_ago = [
        each.model_copy(update={"last_transition_time": "2020-01-01T00:00:00Z"}) for each in first.conditions
    ]
    ready = ready.model_copy(update={"status": first.model_copy(update={"conditions": long_ago})})
    later = summarize(ready, [replica(State.FAILED, problem=BROKEN)], unplaced=None)
    times = {each.type: each.last_transition_time for each in later.conditions}
    assert times["Scheduled"] == "2020-01-01T00:00:00Z" != times["Ready"]


@pytest.mark.parametrize(
    ("complaint", "status", "reason", "words"),
    [
        ("hotseat-engine: error: --nope is not supported", 2, "InvalidArguments", "spec.args: --nope"),
        ("Traceback\nMemoryError", 1, "SizingFailed", "MemoryError"),
        ("", 137, "SizingFailed", "status 137"),
    ],
)
def test_a_sizing_that_printed_no_json_still_names_its_cause(complaint, status, reason, words):
    problem = sizing_from("", complaint, status).problem
    assert problem.reason == reason
    assert words in problem.message


def test_a_model_whose_only_placed_replica_is_starting_is_under_way_though_another_has_no_place():
    starting = ReplicaFacts("m-0", ("g",), url=None, report=None, grant=0)
    status = summarize(model(replicas=2), [starting], unplaced=Problem("GPUOutOfService", "cordoned"))
    found = {each.type: (each.holds, each.reason) for each in status.conditions}
    assert (found["Progressing"], found["Scheduled"]) == ((True, "Starting"), (False, "GPUOutOfService"))
