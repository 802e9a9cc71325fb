"""Eight stand-in GPUs fall sick in every way. The engines compute on the CPU."""

import json

import openai
import pytest

from e2e import product
from e2e.product import NAMESPACE, condition, wait_for_reason
from e2e.standins import gpus
from tests.asking import ask, under_load
from tests.models import write_tiny_model
from tests.operator.resources import manifest

QUICK = {"probeInterval": "1s", "cleanPeriod": "4s", "agentTimeout": "8s", "probeTimeout": "10s"}
WELL = "61.50 W"
# The GPUs that each model may use. It starts on the first.
ALLOWED = {"a": [4, 0, 1], "b": [5, 2, 3]}
AGENT = ["pods", "-n", NAMESPACE, "-l", "app.kubernetes.io/component=agent"]
OPERATOR = ["pods", "-n", NAMESPACE, "-l", "app.kubernetes.io/component=operator"]

pytestmark = pytest.mark.timeout(600)


class Fleet:
    def __init__(self, cluster, node, home):
        self.cluster, self.node, self.home = cluster, node, home
        self.names = [f"{node.name}-{uuid[4:12]}" for uuid in node.uuids]

    def gpus(self):
        found = {gpu["metadata"]["name"]: gpu for gpu in self.cluster.get("sharedgpus")["items"]}
        return [found[name] for name in self.names]

    def having(self, type, **wanted):
        return [at for at, gpu in enumerate(self.gpus()) if condition(gpu, type).items() >= wanted.items()]

    def wait(self, indexes, type, **wanted):
        self.cluster.wait_for(
            lambda: self.having(type, **wanted) == indexes, 90, f"{indexes}: {type} {wanted}"
        )

    def set(self, *indexes, **entries):
        with self.node.edit() as description:
            for target in [description["gpus"][index] for index in indexes] or [description]:
                target |= entries

    def allow(self, model, *indexes):
        """Labels GPUs, so that the model's selector takes them too."""
        self.cluster.kubectl("label", "sharedgpu", *(self.names[index] for index in indexes), f"{model}=yes")

    def places(self, model):
        replicas = self.cluster.get("hsmd", model, self.home)["status"]["replicas"]
        return [self.names.index(replica["gpus"][0]) for replica in replicas]

    def events(self, reason):
        found = self.cluster.get("events", namespace="default")["items"]
        names = {gpu["metadata"]["uid"]: gpu["metadata"]["name"] for gpu in self.gpus()}
        about = (event["involvedObject"]["uid"] for event in found if event["reason"] == reason)
        return {names[uid] for uid in about if uid in names}

    def hotseat(self, *arguments):
        return product.hotseat(self.cluster, *arguments)

    def metrics(self):
        (pod,) = product.pods_of(self.cluster, "operator")
        return product.fetch(self.cluster, pod, 8080, "/metrics")


@pytest.fixture(scope="module")
def installation(cluster, gpu_node, tmp_path_factory):
    cluster.models.add("small", write_tiny_model(tmp_path_factory.mktemp("small")))
    gpu_node.write(gpus.describe(8))
    with (
        product.installed(cluster, product.gpu_pool(cluster) | {"health": QUICK}),
        cluster.namespace() as home,
    ):
        cluster.give_models(home)
        fleet = Fleet(cluster, gpu_node, home)
        product.wait_until_reserved(cluster, 8)
        for model, (first, *_) in ALLOWED.items():
            fleet.allow(model, first)
            selector = {"selector": {"matchLabels": {model: "yes"}}}
            cluster.apply(manifest(model, home, model="pvc://models/small", gpu=selector))
        for model, (_, *others) in ALLOWED.items():
            wait_for_reason(cluster, home, model, "Ready", "Ready")
            fleet.allow(model, *others)
        yield fleet


@pytest.fixture
def fleet(cluster, installation):
    """Every GPU is well and in service, and each model has one replica."""
    fleet = installation
    fleet.node.write(gpus.describe(8))
    for index in fleet.having("Cordoned", status="True"):
        fleet.hotseat("uncordon", fleet.names[index], "--was-reset")
    fleet.wait(list(range(8)), "Cordoned", reason="InService")
    cluster.kubectl("scale", "hsmd", *ALLOWED, "-n", fleet.home, "--replicas=1")
    for model in ALLOWED:
        wait_for_reason(cluster, fleet.home, model, "Progressing", "Complete")
        product.only_engine(cluster, fleet.home, model)
    return fleet


def test_two_of_eight_gpus_show_err_under_load_and_only_they_leave_and_then_return(cluster, fleet):
    def node_conditions():
        conditions = cluster.get("node", fleet.node.name)["status"]["conditions"]
        return [each for each in conditions if each["type"].startswith("Hotseat")]

    reservations = [gpu["status"]["reservation"] for gpu in fleet.gpus()]
    used, told, conditions = (
        sorted(fleet.places("a") + fleet.places("b")),
        fleet.events("Cordoned"),
        node_conditions(),
    )
    with under_load(product.client(cluster), "ab"), product.every_lease(cluster) as leases:
        fleet.set(*used, power="ERR!")
        fleet.wait(used, "Cordoned", status="True")
        cluster.wait_for(lambda: not {*used} & {*fleet.places("a"), *fleet.places("b")}, what="both to move")
        for model, allowed in ALLOWED.items():
            wait_for_reason(cluster, fleet.home, model, "Progressing", "Complete")
            assert fleet.places(model)[0] in allowed
    assert all(product.booked(lease) <= product.ledger(lease)["capacity"] for lease in leases)

    assert fleet.having("Healthy", status="False") == fleet.having("Cordoned", status="True") == used
    sick = fleet.gpus()[used[0]]
    assert condition(sick, "Healthy")["message"] == "nvidia-smi shows ERR! for power"
    assert "Reset the GPU" in sick["status"]["remedy"]
    assert not sick.get("spec", {}).get("unschedulable")
    assert fleet.events("Cordoned") == told | {fleet.names[index] for index in used}
    assert [gpu["status"]["reservation"] for gpu in fleet.gpus()] == reservations
    cluster.wait_for(lambda: not fleet.gpus()[used[0]]["status"]["bookings"], what="the GPU to be empty")
    node = cluster.get("node", fleet.node.name)
    assert not node["spec"].get("unschedulable") and not node["spec"].get("taints")
    assert node_conditions() == conditions
    metrics = fleet.metrics().splitlines()
    assert sum(line.startswith("hotseat_gpu_cordoned") and line.endswith(" 1.0") for line in metrics) == 2
    assert "hotseat_breaker_open 0.0" in metrics
    assert "stays out of service" in fleet.hotseat("uncordon", product.name_of(sick)).stdout

    fleet.set(*used, power=WELL)
    fleet.wait([], "Cordoned", status="True")
    assert fleet.having("Healthy", status="True") == list(range(8))


def test_a_lost_gpu_stays_out_through_restarts_and_a_model_with_nowhere_to_go_says_so(cluster, fleet):
    (here,) = fleet.places("a")
    others = [index for index in ALLOWED["a"] if index != here]
    for index in others:
        assert fleet.hotseat("cordon", fleet.names[index]).stdout == f"{fleet.names[index]} cordoned\n"
    fleet.set(stopsAtLostGpu=True)
    fleet.set(here, lost=True)
    ready = wait_for_reason(cluster, fleet.home, "a", "Ready", "GPUOutOfService")
    assert (ready["status"], "cordoned" in ready["message"]) == ("False", True)
    for api in (product.client(cluster), product.client(cluster, fleet.home, "a")):
        with pytest.raises(openai.InternalServerError, match="cordoned") as refusal:
            ask(api.with_options(timeout=10), 1, model="a")
        assert refusal.value.status_code == 503
    assert fleet.having("Healthy", status="False") == [here]

    fleet.set(here, lost=False)
    cluster.kubectl("delete", *AGENT)
    cluster.kubectl("delete", *OPERATOR)
    # By the time that another GPU has left and returned, this one has been clean for as long.
    fleet.set(7, temperature="Unknown Error")
    fleet.wait([7], "Cordoned", reason="SensorError")
    fleet.set(7, temperature="34 C")
    fleet.wait([], "Cordoned", reason="SensorError")
    assert fleet.having("Cordoned", reason="Lost") == [here]
    assert "--was-reset" in fleet.gpus()[here]["status"]["remedy"]

    assert fleet.hotseat("uncordon", fleet.node.uuids[here], "--was-reset").returncode == 0
    wait_for_reason(cluster, fleet.home, "a", "Ready", "Ready")
    assert ask(product.client(cluster), 1, model="a").completion_tokens == 24
    for index in others:
        assert fleet.hotseat("uncordon", fleet.names[index]).stdout == f"{fleet.names[index]} uncordoned\n"


@pytest.mark.long
def test_a_gpu_that_keeps_relapsing_waits_for_a_person_and_says_so(cluster, fleet):
    name = fleet.names[6]
    for relapses in range(3):
        fleet.set(6, power="ERR!")
        fleet.wait([6], "Cordoned", status="True")
        remedy = fleet.gpus()[6]["status"]["remedy"]
        assert ("It returns" in remedy) == (relapses < 2)
        fleet.set(6, power=WELL)
        if relapses < 2:
            fleet.wait([], "Cordoned", status="True")
    assert f"stays out until you run `hotseat uncordon {name}`" in remedy
    cluster.wait_for(lambda: "no longer showing" in condition(fleet.gpus()[6], "Healthy")["message"])
    assert fleet.having("Cordoned", status="True") == [6]
    fleet.hotseat("uncordon", name)
    fleet.wait([], "Cordoned", status="True")


@pytest.mark.long
def test_a_cordon_by_hand_says_who_made_it_and_how_it_ends(fleet):
    fleet.hotseat("cordon", fleet.names[7])
    fleet.wait([7], "Cordoned", status="True", message="an administrator has taken it out of service")
    assert f"`hotseat uncordon {fleet.names[7]}`" in fleet.gpus()[7]["status"]["remedy"]


def test_when_every_gpu_turns_faulty_at_once_the_breaker_opens_and_nothing_moves(cluster, fleet):
    pods, everything = product.engines(cluster, fleet.home), list(range(8))
    fleet.set(*everything, power="ERR!")
    fleet.wait(everything, "Cordoned", status="False", reason="BreakerOpen")
    assert all(ask(product.client(cluster), 1, model=model).completion_tokens for model in "ab")
    assert "hotseat_breaker_open 1.0" in fleet.metrics()
    cluster.wait_for(lambda: fleet.events("BreakerOpen") == set(fleet.names), what="the alerts")
    fleet.set(*everything, power=WELL)
    fleet.wait(everything, "Cordoned", reason="InService")
    assert [pod["metadata"]["uid"] for pod in product.engines(cluster, fleet.home)] == [
        pod["metadata"]["uid"] for pod in pods
    ]


def test_a_broken_driver_or_a_silent_agent_cordons_nothing_and_stops_new_placements(cluster, fleet):
    everything = list(range(8))

    def node_fault():
        return condition(cluster.get("node", fleet.node.name), "HotseatGPUFault")

    fleet.set(says="Failed to initialize NVML: Driver/library version mismatch")
    fleet.wait(everything, "Healthy", status="Unknown", reason="Unobserved")
    cluster.wait_for(lambda: "version mismatch" in node_fault()["message"], what="the node's fault")
    with fleet.node.edit() as description:
        del description["says"]
    cluster.wait_for(lambda: node_fault()["status"] == "False", what="the node's fault to clear")

    away = {"spec": {"template": {"spec": {"nodeSelector": {"nowhere": "yes"}}}}}
    cluster.kubectl("patch", "daemonset/hotseat-agent", "-n", NAMESPACE, "-p", json.dumps(away))
    try:
        fleet.wait(everything, "Healthy", status="Unknown", reason="AgentSilent")
        cluster.kubectl("scale", "hsmd/a", "-n", fleet.home, "--replicas=2")
        unplaced = wait_for_reason(cluster, fleet.home, "a", "Scheduled", "GPUOutOfService")
        assert "silent" in unplaced["message"]
        assert fleet.having("Cordoned", status="True") == []
        assert ask(product.client(cluster), 1, model="a").completion_tokens == 24
    finally:
        cluster.kubectl("rollout", "undo", "daemonset/hotseat-agent", "-n", NAMESPACE)
    wait_for_reason(cluster, fleet.home, "a", "Scheduled", "Scheduled")
