"""Whatever fails, bookings fit, awake models serve on, and the GPU changes hands again afterwards."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from e2e import faults, product, swapping
from e2e.faults import frozen, main_process
from e2e.product import NAMESPACE, condition, name_of

pytestmark = pytest.mark.timeout(600)

STEPS = ["demand", "shrink", "confirmation", "growth"]


@pytest.fixture(scope="module")
def pair(cluster):
    with swapping.pair(cluster) as models:
        yield models
        assert product.restarts(cluster, models.home) == 0


@pytest.fixture
def text(cluster, pair):
    """What both answer, with `a` left awake. After the test they still do, from the same Pods."""
    pods, said = [name_of(pair.pod(name)) for name in "ab"], pair.say("b")
    assert pair.say("a") == said
    with product.every_lease(cluster) as leases:
        cluster.wait_for(lambda: leases, what="the watch to begin")
        yield said
        assert [pair.say(name) for name in "bab"] == [said] * 3
    assert max(map(product.booked, leases)) <= swapping.CAPACITY
    assert [name_of(pair.pod(name)) for name in "ab"] == pods


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("harm", ["killed", "frozen"])
def test_a_swap_is_finished_by_another_leader(cluster, pair, text, harm, step):
    """Frozen fronts hold the swap at the step. The leader fails there, and they go on."""
    old = pair.leader()
    leader, sleeper, waker = main_process(cluster, old), pair.front("a"), pair.front("b")
    term, asleep = pair.ledger()["term"], pair.entry("b")["grant"]
    with ThreadPoolExecutor() as pool, ExitStack() as thawing:
        if step == "demand":
            thawing.enter_context(frozen(leader))
            assert pair.say("a") == text, "an awake model needs no operator"
        with frozen(sleeper):
            answer = pool.submit(pair.say, "b")
            if step != "demand":
                cluster.wait_for(lambda: (a := pair.entry("a"))["grant"] < a["booking"], what="the shrink")
            if step in ("shrink", "confirmation"):
                thawing.enter_context(frozen(leader))
            if step == "shrink" and harm == "killed":
                leader.kill()
            if step == "shrink":
                cluster.wait_for(lambda: pair.ledger()["term"] > term, 90, "a new term")
                assert pair.entry("b")["grant"] == asleep, "the new leader waits for the confirmation too"
            if step == "growth":
                waker.suspend()
        if step == "growth":
            try:
                cluster.wait_for(lambda: pair.entry("b")["grant"] > asleep, what="the growth")
                thawing.enter_context(frozen(leader))
            finally:
                waker.resume()
        if harm == "killed" and step != "shrink":
            leader.kill()
        assert answer.result() == text
        assert pair.say("a") == text
    assert pair.ledger()["term"] == term + 1
    if harm == "frozen":
        leader.wait(60)
        assert name_of(product.leader(cluster)) != name_of(old)
    if product.restarts(cluster, NAMESPACE) or harm == "frozen":
        pair.replace(old)


def test_a_leader_that_is_told_to_end_hands_its_lease_over(cluster, pair, text):
    old = pair.leader()
    path = f"/apis/coordination.k8s.io/v1/namespaces/{NAMESPACE}/leases?watch=1"
    with product.watched(cluster, path, lambda lease: name_of(lease) == "hotseat-operator") as versions:
        cluster.wait_for(lambda: versions)
        pair.replace(old)
        assert pair.say("b") == text
        cluster.wait_for(lambda: versions[-1]["spec"].get("holderIdentity") not in (None, name_of(old)))
    assert None in [lease["spec"].get("holderIdentity") for lease in versions]
    new = pair.leader()
    for pod in product.pods_of(cluster, "operator"):
        leads = name_of(pod) == name_of(new)
        assert f"hotseat_operator_leader {leads:.1f}" in product.fetch(cluster, pod, 8080, "/metrics")


def test_a_swap_waits_for_the_api_server_to_return_while_the_awake_model_serves(cluster, pair, text):
    with ThreadPoolExecutor() as pool:
        with faults.api_server_down(cluster):
            answer = pool.submit(pair.say, "b")
            assert [pair.say("a") for _ in range(3)] == [text] * 3
            assert not answer.done(), "nothing is granted that is not written first"
        assert answer.result() == text
    assert sum(entry["booking"] for entry in pair.ledger()["replicas"].values()) <= swapping.CAPACITY


@pytest.mark.long
def test_watches_that_die_in_silence_fail_the_liveness_probe_and_reconciles_go_on(cluster, pair, text):
    old = pair.leader()
    leader = main_process(cluster, old)
    # Nothing is sent on a watch. The operator's other connections are in use, or are closed when idle.
    cluster.wait_for(lambda: len(faults.quiet_ports(leader, 16)) >= 8, what="8 watches")
    # If an earlier test has restarted the API server, some watches reconnect a retry or two later.
    time.sleep(6)
    ports = faults.quiet_ports(leader, 16)
    rules = [f"-p tcp -d {old['status']['podIP']} --dport {port}" for port in ports]
    with faults.dropping("n1", *rules, chain="OUTPUT"):
        assert pair.say("b") == text
        cluster.kubectl("delete", "service", "a", "-n", pair.home)
        cluster.wait_for(lambda: cluster.get("service", "a", pair.home), what="the Service to be made again")
        leader.wait(120)
    events = cluster.get("events", namespace=NAMESPACE)["items"]
    about = [each["message"] for each in events if each["involvedObject"]["name"] == name_of(old)]
    assert any("Liveness probe failed" in message and "503" in message for message in about)


def test_a_node_swaps_without_the_api_server_and_keeps_its_bookings_when_cut_off(cluster, pair, text):
    with faults.dropping("n2", f"-p tcp -s {faults.API_ADDRESS} --sport 6443"):
        cluster.wait_for(
            lambda: condition(pair.pod("a"), "Ready")["status"] == "False", 90, "n2 to be missed"
        )
        assert [pair.say(name) for name in "aba"] == [text] * 3
        before = pair.entry("a")["booking"]
        with ThreadPoolExecutor() as pool:
            with faults.dropping("n2", "-i eth0"):
                answer = pool.submit(pair.say, "b")
                product.wait_for_reason(cluster, pair.home, "a", "Ready", "Starting")
                assert pair.entry("a")["booking"] == before, "silence frees nothing"
            assert answer.result() == text
    cluster.kubectl("wait", "--for=condition=Ready", "node/n2", "--timeout=120s")
