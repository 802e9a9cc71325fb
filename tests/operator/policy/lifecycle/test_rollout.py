from dataclasses import replace

import pytest

from hotseat_operator.policy.lifecycle.rollout import Standing, to_retire

OLD, OLD_2 = (
    Standing("old", "a", current=False, ready=True),
    Standing("old 2", "b", current=False, ready=True),
)
NEW, NEW_2 = (
    Standing("new", "a", current=True, ready=False),
    Standing("new 2", "b", current=True, ready=False),
)


def ready(replica):
    return replace(replica, ready=True)


def pinned(replica):
    return replace(replica, crowds=True)


@pytest.mark.parametrize(
    ("replicas", "wanted", "leaving"),
    [
        ([OLD, NEW], 1, []),
        ([OLD, ready(NEW)], 1, ["old"]),
        ([OLD, OLD_2, ready(NEW), NEW_2], 2, ["old 2"]),
        ([replace(OLD, ready=False), NEW], 1, ["old"]),
        ([replace(OLD_2, ready=False), replace(OLD, ready=False, interrupted=True), NEW], 1, ["old 2"]),
        ([replace(OLD, ready=False, interrupted=True), ready(NEW)], 1, ["old"]),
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
    cordoned = [replace(OLD, gpu_in_service=False)]
    assert to_retire(cordoned, 1, fits_elsewhere=True) == {}
    assert to_retire([*cordoned, NEW_2], 1, fits_elsewhere=False) == {}, (
        "its successor has taken the last room"
    )
    assert to_retire(cordoned, 1, fits_elsewhere=False) == {"old": "GPU a is out of service"}


def test_an_evicted_replica_stays_only_to_answer_for_a_model_that_has_nowhere_to_go():
    evicted = replace(OLD, ready=False, gpu_in_service=False, evicted=True)
    assert to_retire([evicted], 1, fits_elsewhere=False) == {}
    assert list(to_retire([evicted], 1, fits_elsewhere=True)) == ["old"]
    assert list(to_retire([evicted], 0, fits_elsewhere=False)) == ["old"]
    assert list(to_retire([evicted, ready(NEW_2)], 2, fits_elsewhere=False)) == ["old"]
