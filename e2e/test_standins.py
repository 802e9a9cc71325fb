"""The harness itself: its images, network and models volume, and the stand-ins for a GPU node's software."""

import json
import os
import subprocess
import sys
import urllib.request
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import pytest

from e2e.cluster import Cluster, Manifest
from e2e.gpu_node import GpuNode
from e2e.standins import gpus, nvidia_smi
from e2e.standins.cdi import DEVICE_KIND, MANAGEMENT_KIND

UUIDS = "nvidia-smi --query-gpu=uuid --format=csv,noheader"
SMI_OR_NOT = "command -v nvidia-smi || echo absent"
UNKNOWN = "GPU-00000000-0000-0000-0000-000000000000"
ONE_GPU = {"limits": {"nvidia.com/gpu": 1}}
MODEL = "SmolLM2-135M-Instruct"
RESTRICTED = {
    "runAsNonRoot": True,
    "readOnlyRootFilesystem": True,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}


class Pods:
    """Shell scripts, each run in a restricted Pod of one namespace."""

    def __init__(self, cluster: Cluster, namespace: str) -> None:
        self.cluster = cluster
        self.namespace = namespace
        self.count = 0

    def container(self, script: str, name: str = "main", **fields: Any) -> Manifest:
        return {
            "name": name,
            "image": self.cluster.images.operator,
            "imagePullPolicy": "IfNotPresent",
            "command": ["sh", "-ec", script],
            "securityContext": RESTRICTED,
            "volumeMounts": [{"name": "tmp", "mountPath": "/tmp"}],
        } | fields

    def start(self, container: Manifest, annotations: dict[str, str] | None = None, **spec: Any) -> str:
        self.count += 1
        name = f"pod-{self.count}"
        metadata = {"name": name, "labels": {"pod": name}, "annotations": annotations}
        spec = {
            "containers": [container],
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 1,
            "volumes": [{"name": "tmp", "emptyDir": {}}],
        } | spec
        self.cluster.apply(
            {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}, self.namespace
        )
        return name

    def status(self, name: str) -> Manifest:
        return self.cluster.get("pod", name, self.namespace)["status"]

    def reaches(self, name: str, *phases: str) -> Manifest:
        self.cluster.wait_for(lambda: self.status(name)["phase"] in phases, 120, f"{name} to be in {phases}")
        return self.status(name)

    def output(self, name: str, phase: str = "Succeeded") -> str:
        status = self.reaches(name, "Succeeded", "Failed")
        log = self.cluster.kubectl("logs", name, "--namespace", self.namespace)
        assert status["phase"] == phase, f"{log}\n{status['containerStatuses']}"
        return log.strip()

    def execute(self, name: str, script: str) -> str:
        return self.cluster.kubectl(
            "exec", name, "--namespace", self.namespace, "--", "sh", "-ec", script
        ).strip()


@pytest.fixture
def pods(cluster: Cluster, namespace: str) -> Iterator[Pods]:
    yield Pods(cluster, namespace)
    cluster.kubectl("delete", "pods", "--all", "--namespace", namespace)  # waits, so that their GPUs are free


def visible(devices: str) -> list[dict[str, str]]:
    return [{"name": "NVIDIA_VISIBLE_DEVICES", "value": devices}]


def by_annotation(device: str) -> dict[str, str]:
    return {"nvidia.cdi.k8s.io/container.main": device}


def start_error(pods: Pods, name: str) -> str:
    ended = pods.reaches(name, "Succeeded", "Failed")["containerStatuses"][0]["state"]["terminated"]
    assert ended["reason"] == "StartError"
    return ended["message"]


def test_operator_image_has_the_operator_and_no_torch(pods: Pods) -> None:
    script = """
        python3 -c 'import hotseat_operator, kopf, importlib.util as u; assert not u.find_spec("torch")'
        command -v hotseat sleep >/dev/null
        id -un
    """
    assert pods.output(pods.start(pods.container(script))) == "hotseat"


def test_engine_image_imports_torch_and_compiles_extensions_under_any_uid(pods: Pods) -> None:
    script = """
        python3 -c 'import getpass, hotseat_engine, hotseat_kernels, torch, triton; getpass.getuser()'
        include=$(python3 -c 'import sysconfig; print(sysconfig.get_path("include"))')
        echo '#include <Python.h>' | gcc -shared -fPIC -I"$include" -x c -o ~/launcher.so -
        command -v hotseat-engine >/dev/null
        id -u
    """
    container = pods.container(script, image=pods.cluster.images.engine)
    assert pods.output(pods.start(container, securityContext={"runAsUser": 1000770000})) == "1000770000"


def test_service_answers_tests_and_pods(cluster: Cluster, pods: Pods) -> None:
    server = pods.container(
        "cd /tmp; printf hello >index.html; exec python3 -m http.server 8000",
        readinessProbe={"tcpSocket": {"port": 8000}, "periodSeconds": 1},
    )
    spec = {"selector": {"pod": pods.start(server)}, "ports": [{"port": 80, "targetPort": 8000}]}
    cluster.apply(
        {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "web"}, "spec": spec}, pods.namespace
    )

    def page() -> bytes | None:
        with (
            suppress(OSError),
            urllib.request.urlopen(cluster.service_url(pods.namespace, "web"), timeout=2) as r,
        ):
            return r.read()
        return None

    assert cluster.wait_for(page, what="the Service to answer") == b"hello"
    client = 'import urllib.request as u; print(u.urlopen("http://web", timeout=20).read().decode())'
    assert pods.output(pods.start(pods.container(f"python3 -c '{client}'"))) == "hello"


def read_from_models(pods: Pods, file: str, **spec: Any) -> str:
    reader = pods.container(f"cat /models/{file}", volumeMounts=[{"name": "models", "mountPath": "/models"}])
    volume = {"name": "models", "persistentVolumeClaim": {"claimName": "models", "readOnly": True}}
    return pods.output(pods.start(reader, volumes=[volume], **spec))


def test_models_claim_holds_the_real_models(cluster: Cluster, pods: Pods) -> None:
    cluster.give_models(pods.namespace)
    assert cluster.model_ref(pods.namespace, MODEL) == f"pvc://models/{MODEL}"
    assert json.loads(read_from_models(pods, f"{MODEL}/config.json"))["model_type"] == "llama"


def test_added_model_is_readable_on_every_node(cluster: Cluster, pods: Pods, tmp_path: Path) -> None:
    (tmp_path / "note").write_text("added")
    (tmp_path / "note").chmod(0o600)
    assert cluster.models.add("added", tmp_path) == f"{cluster.models.node_path}/added"
    cluster.give_models(pods.namespace)
    for node in ("n1", "n2"):
        assert read_from_models(pods, "added/note", nodeSelector={"kubernetes.io/hostname": node}) == "added"


def test_reservations_keep_their_init_containers_gpus_and_keep_others_off(
    pods: Pods, gpu_node: GpuNode
) -> None:
    report = pods.container(f"{UUIDS} >/dev/termination-log", "report", resources=ONE_GPU)
    hold = pods.container("exec sleep infinity", resources=ONE_GPU)
    reserved = {}
    for name in [pods.start(hold, initContainers=[report]) for _ in gpu_node.uuids]:
        status = pods.reaches(name, "Running")
        reserved[name] = status["initContainerStatuses"][0]["state"]["terminated"]["message"].strip()
        assert pods.execute(name, UUIDS) == reserved[name]
    assert sorted(reserved.values()) == sorted(gpu_node.uuids)

    ordinary = pods.start(pods.container(UUIDS, resources=ONE_GPU))
    refusal = pods.cluster.wait_for(
        lambda: pods.status(ordinary)["conditions"][0]["message"], what="a refusal"
    )
    assert "Insufficient nvidia.com/gpu" in refusal

    name, uuid = reserved.popitem()
    pods.cluster.kubectl("delete", "pod", name, "--namespace", pods.namespace)
    assert pods.output(ordinary) == uuid


def test_with_cdi_on_one_kind_has_all_and_the_other_has_the_uuids(pods: Pods, gpu_node: GpuNode) -> None:
    uuid = gpu_node.uuids[-1]

    def asking(devices: str) -> str:
        container = pods.container(UUIDS, env=visible(devices))
        return pods.start(container, runtimeClassName="nvidia", nodeName=gpu_node.name)

    one, every, bare, all_of_the_other = map(
        asking, [f"{DEVICE_KIND}={uuid}", "all", uuid, f"{DEVICE_KIND}=all"]
    )
    assert pods.output(one) == uuid
    assert pods.output(every).split() == gpu_node.uuids
    assert f"unresolvable CDI devices {MANAGEMENT_KIND}={uuid}" in start_error(pods, bare)
    assert f"unresolvable CDI devices {DEVICE_KIND}=all" in start_error(pods, all_of_the_other)


def test_a_class_a_variable_or_an_annotation_alone_injects_nothing(pods: Pods, gpu_node: GpuNode) -> None:
    there = {"nodeName": gpu_node.name}
    alone = [
        pods.start(pods.container(SMI_OR_NOT), runtimeClassName="nvidia", **there),
        pods.start(pods.container(SMI_OR_NOT, env=visible("all")), **there),
        pods.start(pods.container(SMI_OR_NOT), by_annotation(f"{DEVICE_KIND}={gpu_node.uuids[0]}"), **there),
    ]
    assert list(map(pods.output, alone)) == ["absent"] * 3


def test_with_cdi_off_the_runtime_class_takes_bare_uuids(pods: Pods, gpu_node: GpuNode) -> None:
    uuid, there = gpu_node.uuids[-1], {"runtimeClassName": "nvidia", "nodeName": gpu_node.name}
    with gpu_node.changed(stack="legacy"):
        bare, qualified, unknown = (
            pods.start(pods.container(UUIDS, env=visible(devices)), **there)
            for devices in (uuid, f"{DEVICE_KIND}={uuid}", UNKNOWN)
        )
        requested = pods.start(pods.container(UUIDS, resources=ONE_GPU), runtimeClassName="nvidia")
        without_class = pods.start(pods.container(SMI_OR_NOT, resources=ONE_GPU))
        assert pods.output(bare) == uuid
        assert "unresolvable CDI devices" in start_error(pods, qualified)
        assert f"device error: {UNKNOWN}: unknown device" in start_error(pods, unknown)
        assert pods.output(requested) in gpu_node.uuids
        assert pods.output(without_class) == "absent"


def test_the_nri_plugin_gives_management_devices_only_to_its_namespaces(
    pods: Pods, gpu_node: GpuNode
) -> None:
    def asking(device: str, script: str = UUIDS) -> str:
        return pods.start(pods.container(script), by_annotation(device), nodeName=gpu_node.name)

    with gpu_node.changed(stack="nri"):
        one, every = (
            asking(f"{DEVICE_KIND}={gpu_node.uuids[-1]}"),
            asking(f"{MANAGEMENT_KIND}=all", SMI_OR_NOT),
        )
        assert (pods.output(one), pods.output(every)) == (gpu_node.uuids[-1], "absent")
        gpu_node.set(managementNamespaces=[pods.namespace])
        assert pods.output(asking(f"{MANAGEMENT_KIND}=all")).split() == gpu_node.uuids


def test_standin_engine_serves_only_on_exactly_its_gpu(pods: Pods, gpu_node: GpuNode) -> None:
    # A program that prints its arguments is mounted over the real engine.
    script = {"hotseat-engine": '#!/bin/sh\necho engine "$@"'}
    pods.cluster.apply(
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "echo"}, "data": script},
        pods.namespace,
    )
    gpu = gpu_node.read()["gpus"][0]

    def engine(arguments: str, devices: str) -> str:
        container = pods.container(
            f"hotseat-engine {arguments}",
            image=pods.cluster.images.standin_engine,
            env=visible(devices and f"{DEVICE_KIND}={devices}"),
            volumeMounts=[
                {"name": "echo", "mountPath": "/opt/hotseat/bin/hotseat-engine", "subPath": "hotseat-engine"}
            ],
        )
        volume = {"name": "echo", "configMap": {"name": "echo", "defaultMode": 0o755}}
        return pods.start(container, runtimeClassName="nvidia", nodeName=gpu_node.name, volumes=[volume])

    right = engine(f"serve m --device={gpu['uuid']} --port=1", gpu["uuid"])
    wrong = engine(f"serve m --device={UNKNOWN}", gpu["uuid"])
    without = engine(f"serve m --device={gpu['uuid']}", "")
    on_cpu = engine("serve m --device=cpu:900Mi", "")
    assert pods.output(right).splitlines() == [
        f"stand-in GPU {gpu['uuid']}",
        f"engine serve m --device=cpu:{gpu['memoryMiB']}Mi --port=1",
    ]
    assert pods.output(wrong, "Failed").endswith(f"was given {gpu['uuid']}")
    assert pods.output(without) == f"engine serve m --device={gpu['uuid']}", "the engine is left to fail"
    assert pods.output(on_cpu) == "engine serve m --device=cpu:900Mi"


def test_gpus_follow_their_file(pods: Pods, gpu_node: GpuNode) -> None:
    with gpu_node.changed(**gpus.describe(count=8)):
        sleeper = pods.container("exec sleep infinity", env=visible("all"))
        name = pods.start(sleeper, runtimeClassName="nvidia", nodeName=gpu_node.name)
        pods.reaches(name, "Running")
        with gpu_node.edit() as node:
            node["gpus"][4]["power"] = "Unknown Error"
        log = ElementTree.fromstring(pods.execute(name, "nvidia-smi -q -x"))
        power = [reading.text for reading in log.findall("gpu/gpu_power_readings/instant_power_draw")]
        assert [text == "Unknown Error" for text in power] == [index == 4 for index in range(8)]


def test_nvidia_smi_runs_outside_a_container(tmp_path: Path) -> None:
    node = gpus.describe(count=2, memory_mib=1024)
    gpus.write(tmp_path / "gpus.json", node)
    uuid = node["gpus"][1]["uuid"]

    def run(*arguments: str) -> tuple[int, str]:
        environment = os.environ | {"STANDIN_GPUS": str(tmp_path / "gpus.json")}
        command = [sys.executable, nvidia_smi.__file__, *arguments]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        return result.returncode, result.stdout

    query = ["-i", uuid, "--query-gpu=index,uuid,memory.total,fan.speed"]
    header = "index, uuid, memory.total [MiB], fan.speed [%]"
    assert run(*query, "--format=csv") == (0, f"{header}\n1, {uuid}, 1024 MiB, [N/A]\n")
    assert run(*query, "--format=csv,noheader,nounits") == (0, f"1, {uuid}, 1024, [N/A]\n")
    assert run("-L")[1].splitlines()[1] == f"GPU 1: NVIDIA Stand-in (UUID: {uuid})"
    assert run("--query-gpu=colour", "--format=csv") == (2, 'Field "colour" is not a valid field to query.\n')
    assert run("-L", "-i", UNKNOWN) == (6, "No devices were found\n")
