"""`helm upgrade` from the last release, while two models that do not fit together are in use.

The first try names a wrong engine image.
"""

import itertools
import os
from pathlib import Path

import pytest

from e2e import product
from e2e.product import name_of
from tests.asking import under_load
from tests.models import write_tiny_model
from tests.operator.resources import manifest

pytestmark = pytest.mark.timeout(900)


@pytest.fixture
def release():
    """Its chart, and the values that name its images."""
    chart = os.environ.get("E2E_RELEASED_CHART")
    if not chart or not Path(chart).is_dir():
        pytest.skip("needs the harness's own cluster, and a clone that has the released commit")
    images = {part: os.environ[f"E2E_RELEASED_{part.upper()}_IMAGE"] for part in ("operator", "engine")}
    return Path(chart), {"images": images}


def turns_of(leases, term):
    """The replicas that got the GPU, in their order, from the operator of this term."""
    holders = [(product.ledger(lease)["term"], lease["spec"].get("holderIdentity")) for lease in leases]
    return [
        holder.rpartition("/")[2]
        for (_, before), (writer, holder) in itertools.pairwise(holders)
        if writer == term and holder and holder != before
    ]


def survive_a_wrong_image(cluster, home, values, pods):
    """The first model to be upgraded loses its Pod. Returns its name, and the Pod that has replaced that."""
    wrong = f"{cluster.images.standin_engine.rpartition(':')[0]}:wrong"
    product.install(cluster, values | {"images": {"engine": wrong}})

    def stuck():
        models = cluster.get("hsmd", namespace=home)["items"]
        return [name_of(model) for model in models if model["status"].get("rollout") == "Stuck"]

    (name,) = cluster.wait_for(stuck, 120, "a stuck rollout")
    cluster.kubectl("delete", "pod", name_of(pods[name]), "-n", home, "--wait=false")
    passed, output = product.helm_test(cluster)
    assert not passed
    assert f"that of model {home}/{name} is stuck" in output
    replacement = product.only_engine(cluster, home, name, other_than=pods[name])
    product.say(product.client(cluster), name)
    return {name: replacement}


def test_released_engines_take_turns_under_the_new_operator_until_they_are_replaced(
    cluster, release, tmp_path
):
    chart, released_images = release
    values = product.tiny_pool(cluster, "20Mi", node="n2")
    cluster.models.add("tiny", write_tiny_model(tmp_path, inner=16384))
    with product.installed(cluster, values | released_images, chart), cluster.namespace() as home:
        cluster.give_models(home)
        cluster.apply([manifest(name, home, model="pvc://models/tiny") for name in "ab"])
        cluster.kubectl("wait", "--for=condition=Ready", "hsmd", "--all", "-n", home, "--timeout=300s")
        old = {name: product.only_engine(cluster, home, name) for name in "ab"}
        (before,) = product.ledger_leases(cluster)

        # The load fails the test if a request is lost, or gets another answer than it did from the release.
        with (
            product.every_lease(cluster) as leases,
            under_load(product.client(cluster), "ab", tokens=20, pause=0.3),
        ):
            old |= survive_a_wrong_image(cluster, home, values, old)
            product.install(cluster, values)
            new = [product.only_engine(cluster, home, name, other_than=pod) for name, pod in old.items()]
        assert product.restarts(cluster, home, product.NAMESPACE) == 0

    first, last = product.ledger(before), product.ledger(leases[-1])
    assert last["origin"] == first["origin"], "the new operator goes on with the released ledger"
    assert last["term"] > first["term"]
    assert set(turns_of(leases, last["term"])) == set(map(name_of, [*old.values(), *new]))
    assert all(product.booked(lease) <= first["capacity"] for lease in leases)
    images = [pod["spec"]["containers"][0]["image"] for pod in [*old.values(), *new]]
    assert images == 2 * [released_images["images"]["engine"]] + 2 * [cluster.images.standin_engine]
