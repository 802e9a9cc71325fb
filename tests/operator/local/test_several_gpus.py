"""`hotseat up` with a model on two CPU devices, each of which it shares with a model of one."""

import pytest

from tests.asking import ask
from tests.models import write_tiny_model
from tests.operator.commands import hotseat
from tests.operator.local.machines import cordon_beforehand, states, status, write
from tests.operator.resources import manifest
from tests.processes import serving


@pytest.fixture(scope="module")
def up(tmp_path_factory):
    """A third device is cordoned. No two models fit on one together."""
    folder = tmp_path_factory.mktemp("up")
    cordon_beforehand(folder, 2)
    common = {"model": str(write_tiny_model(folder / "m", inner=8192)), "maxModelLen": 512}
    common["sharing"] = {"maxWait": "300ms"}
    file = write(
        folder, *(manifest(name, **common) for name in "ab"), manifest("wide", gpu={"count": 2}, **common)
    )
    with serving(folder, "hotseat", "up", "-f", file, *["--device=cpu:9Mi"] * 3) as up:
        up.wait_until(lambda: [model["ready"] for model in status(up)["models"]] == [True] * 3)
        yield up


def answer(up, model):
    return ask(up.api, 3, model=model, tokens=6)


def places(up):
    return {model["name"]: [each["gpus"] for each in model["replicas"]] for model in status(up)["models"]}


def turns(up):
    return [gpu["transitions"] for gpu in status(up)["gpus"][:2]]


def test_a_two_gpu_model_swaps_with_two_one_gpu_models(up):
    found = places(up)
    assert (found["wide"], sorted(found["a"] + found["b"])) == ([["cpu-0", "cpu-1"]], [["cpu-0"], ["cpu-1"]])
    first = {name: answer(up, name) for name in ("wide", "a", "b")}
    before = turns(up)
    for _ in range(3):
        assert answer(up, "wide") == first["wide"]
        up.wait_until(lambda: states(up) == {"a": ["Asleep"], "b": ["Asleep"], "wide": ["Awake"]})
        assert [answer(up, name) for name in "ab"] == [first["a"], first["b"]]
        up.wait_until(lambda: states(up) == {"a": ["Awake"], "b": ["Awake"], "wide": ["Asleep"]})
    assert turns(up) == [each + 6 for each in before]


def test_a_cordon_of_one_of_its_gpus_moves_it(up):
    before = answer(up, "wide")
    assert hotseat("uncordon", "cpu-2", "--url", up.url).exit_code == 0
    assert hotseat("cordon", "cpu-1", "--url", up.url).exit_code == 0
    assert answer(up, "wide") == before
    up.wait_until(lambda: places(up)["wide"] == [["cpu-0", "cpu-2"]])
    assert answer(up, "wide") == before
