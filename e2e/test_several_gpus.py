"""A model on both stand-in GPUs takes turns with one model on each. Its ranks compute on the CPU."""

from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

import pytest

from e2e import product
from e2e.product import name_of, wait_for_reason
from tests.asking import ask
from tests.models import write_tiny_model
from tests.operator.resources import manifest

pytestmark = pytest.mark.timeout(600)


def test_a_two_gpu_model_swaps_with_two_one_gpu_models(cluster, gpu_node, namespace, tmp_path):
    cluster.models.add("small", write_tiny_model(tmp_path))
    cluster.give_models(namespace)
    with product.installed(cluster, product.gpu_pool(cluster)), product.every_lease(cluster) as leases:
        product.wait_until_reserved(cluster, 2)
        counts = {"left": 1, "right": 1, "wide": 2}
        cluster.apply(
            [
                manifest(name, namespace, model="pvc://models/small", gpu={"count": count})
                for name, count in counts.items()
            ]
        )
        for name in counts:
            wait_for_reason(cluster, namespace, name, "Ready", "Ready")
        places = {
            name: cluster.get("hsmd", name, namespace)["status"]["replicas"][0]["gpus"] for name in counts
        }
        assert sorted(places["left"] + places["right"]) == places["wide"]
        pod = product.only_engine(cluster, namespace, "wide")
        log = cluster.kubectl("logs", name_of(pod), "-n", namespace)
        assert all(f"stand-in GPU {uuid}" in log for uuid in gpu_node.uuids)

        api, order = product.client(cluster), ["wide", "left", "right"] * 3
        expected = ask(api, 3, model="left")
        for name in order:
            assert ask(api, 3, model=name) == expected
        with ThreadPoolExecutor(len(order)) as pool:
            assert set(pool.map(lambda name: ask(api, 3, model=name), order)) == {expected}
        assert product.restarts(cluster, namespace) == 0
    assert all(product.booked(lease) <= product.ledger(lease)["capacity"] for lease in leases)
    for gpu in places["wide"]:
        holders = [lease["spec"].get("holderIdentity") or "" for lease in leases if name_of(lease) == gpu]
        turns = [wide for wide, _ in groupby("/wide-" in holder for holder in holders)]
        assert turns.count(True) >= 3
