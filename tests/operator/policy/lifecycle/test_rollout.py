from dataclasses import replace

import pytest

from hotseat_engine.contract import PROTOCOL, Report, State
from hotseat_operator.policy.lifecycle.rollout import Start, to_retire, to_start
from hotseat_operator.policy.lifecycle.status import ReplicaFacts


def ready(replica):
    return replace(replica, report=Report(PROTOCOL, "i", State.ASLEEP, loaded=True))


def unready(replica):
    return replace(replica, report=None)


def interrupted(replica):
    return replace(unready(replica), has_served=True)


def starting(name, gpu, *, current):
    return ReplicaFacts(name, (gpu,), "http://pod", None, 0, current)


OLD, OLD_2 = ready(starting("old", "a", current=False)), ready(starting("old 2", "b", current=False))
NEW, NEW_2 = starting("new", "a", current=True), starting("new 2", "b", current=True)


def pinned(replica):
    return replace(replica, crowds=True)


@pytest.mark.parametrize(
    ("replicas", "wanted", "leaving"),
    [
        ([OLD, NEW], 1, []),
        ([OLD, ready(NEW)], 1, ["old"]),
        ([OLD, OLD_2, ready(NEW), NEW_2], 2, ["old 2"]),
        ([unready(OLD), NEW], 1, ["old"]),
        ([unready(OLD_2), interrupted(OLD), NEW], 1, ["old 2"]),
        ([interrupted(OLD), ready(NEW)], 1, ["old"]),
        ([NEW, ready(NEW_2)], 1, ["new"]),
        ([OLD, ready(NEW)], 0, ["new", "old"]),
        # An alwaysAwake one makes room for its successor, once there is one, and one at a time.
        ([pinned(OLD), pinned(OLD_2)], 2, []),
        ([pinned(OLD), NEW_2], 1, []),
        ([pinned(OLD), pinned(OLD_2), NEW, NEW_2], 2, ["old"]),
        ([pinned(OLD_2), NEW, NEW_2], 2, []),
        ([pinned(OLD_2), ready(NEW), NEW_2], 2, ["old 2"]),
    ],
)
def test_a_replica_leaves_only_when_the_model_can_do_without_it(replicas, wanted, leaving):
    assert list(to_retire(replicas, wanted, fits_elsewhere=True)) == leaving


def test_a_replica_on_a_cordoned_gpu_waits_for_a_successor_only_if_there_can_be_one():
    cordoned = [replace(OLD, closed_gpu="a")]
    assert to_retire(cordoned, 1, fits_elsewhere=True) == {}
    assert to_retire([*cordoned, NEW_2], 1, fits_elsewhere=False) == {}, (
        "its successor has taken the last room"
    )
    assert to_retire(cordoned, 1, fits_elsewhere=False) == {"old": "GPU a is out of service"}


def test_an_evicted_replica_stays_only_to_answer_for_a_model_that_has_nowhere_to_go():
    evicted = replace(unready(OLD), closed_gpu="a", evicted=True)
    assert to_retire([evicted], 1, fits_elsewhere=False) == {}
    assert list(to_retire([evicted], 1, fits_elsewhere=True)) == ["old"]
    assert list(to_retire([evicted], 0, fits_elsewhere=False)) == ["old"]
    assert list(to_retire([evicted, ready(NEW_2)], 2, fits_elsewhere=False)) == ["old"]


def test_a_replica_starts_while_too_few_are_current():
    assert [to_start([OLD, NEW], wanted) for wanted in (1, 2)] == [None, Start()]


def test_upgrades_go_one_at_a_time_from_the_newest():
    first, second = (replace(old, awaits_upgrade=True) for old in (OLD, OLD_2))
    assert to_start([first, second], 2) == Start(upgrades=second)
    assert to_start([first, second, NEW], 2) is None
