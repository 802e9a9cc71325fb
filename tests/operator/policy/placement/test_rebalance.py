import math
from dataclasses import replace

import pytest

from hotseat_engine.contract import Problem
from hotseat_operator.control.rebalancer import Mover
from hotseat_operator.policy.placement.gpu_load import Resident
from hotseat_operator.policy.placement.rebalance import CALM_SECONDS, STAY_SECONDS, rebalance
from hotseat_operator.policy.usage import Usage
from tests.operator.policy.placement.test_placement import FOOTPRINT, SIZE, GiB, site
from tests.operator.resources import model

MODELS = {f"default/{name}": (model(name), SIZE) for name in "ab"}


def resident(name, busy=0.9, misses=2, age=STAY_SECONDS):
    usage = Usage(busy=busy, busy_now=busy, misses=misses, age=age)
    return Resident(f"default/{name}", FOOTPRINT.minimum, False, f"{name}-0", GiB, usage)


CROWDED, EMPTY = site("crowded", 30, resident("a"), resident("b")), site("other", 30)


def test_a_replica_leaves_a_gpu_that_keeps_missing_for_one_with_room():
    move = rebalance([CROWDED, EMPTY], MODELS, CALM_SECONDS)
    assert (move.model, move.replica, move.source, move.to.gpu) == ("default/a", "a-0", "crowded", "other")


@pytest.mark.parametrize(
    "sites",
    [
        pytest.param([site("c", 30, resident("a", misses=0), resident("b")), EMPTY], id="few misses"),
        pytest.param([site("c", 30, resident("a", age=9), resident("b", age=9)), EMPTY], id="newcomers"),
        pytest.param([site("c", 30, resident("a", misses=9)), EMPTY], id="no better there"),
        pytest.param(
            [site("c", 30, *(replace(resident(name), multi_gpu=True) for name in "ab")), EMPTY],
            id="several GPUs",
        ),
        pytest.param([CROWDED, site("o", 30, resident("x", misses=0))], id="busy there"),
        pytest.param([CROWDED, replace(EMPTY, free_host_memory=GiB)], id="no host memory"),
        pytest.param([CROWDED, site("o", 80, resident("a", 0, 0), resident("b", 0, 0))], id="siblings there"),
    ],
)
def test_nothing_moves_unless_it_helps(sites):
    assert rebalance(sites, MODELS, math.inf) is None


def test_moves_are_spaced_out():
    assert rebalance([CROWDED, EMPTY], MODELS, CALM_SECONDS - 1) is None


def test_a_move_heeds_the_selector():
    tied = MODELS | {"default/a": (model("a", gpu={"selector": {"matchLabels": {"x": "y"}}}), SIZE)}
    assert rebalance([CROWDED, EMPTY], tied, math.inf).replica == "b-0"


def test_a_move_goes_where_it_was_planned_and_one_that_fails_is_not_tried_again_soon():
    mover, sites, only_a = Mover(), [CROWDED, EMPTY], {"default/a": MODELS["default/a"]}
    move = mover.review(sites, only_a, 0)
    assert mover.place(*only_a["default/a"], sites, moving=True).gpu == "other"
    assert isinstance(mover.place(*only_a["default/a"], [CROWDED], moving=True), Problem)
    starting = [CROWDED, site("other", 30, resident("a", misses=0))]
    assert mover.review(starting, only_a, 1000) == move
    assert mover.review(starting, only_a, 2000) is None is mover.review(sites, only_a, 9000)
    assert mover.review(sites, only_a, 90_000) == move
