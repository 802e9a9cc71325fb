import pytest

from hotseat_operator.health.devices import Census
from hotseat_operator.kube.gpu_access import nodes


def node(gpus=2, labels=None, os="Ubuntu 24.04", **spec):
    status = {"capacity": {"nvidia.com/gpu": str(gpus)} if gpus else {}, "nodeInfo": {"osImage": os}}
    return {"metadata": {"name": "n", "labels": labels or {}}, "spec": spec, "status": status}


@pytest.mark.parametrize(
    ("changes", "draining"),
    [
        ({}, False),
        ({"taints": [{"key": "nvidia.com/gpu"}]}, False),
        ({"taints": [{"key": "DeletionCandidateOfClusterAutoscaler"}]}, False),
        ({"unschedulable": True}, True),
        ({"taints": [{"key": "karpenter.sh/disrupted"}]}, True),
        ({"taints": [{"key": "ToBeDeletedByClusterAutoscaler"}]}, True),
        ({"labels": {"nvidia.com/gpu.deploy.device-plugin": "paused-for-mig-change"}}, True),
    ],
)
def test_a_cordon_an_autoscalers_taint_and_a_paused_device_plugin_are_drains(changes, draining):
    assert nodes.is_draining(node(**changes)) == draining


@pytest.mark.parametrize(
    ("offering", "census", "reason"),
    [
        (node(2), Census(listed=2, split=0), None),
        (node(1), Census(listed=2, split=1), None),
        (node(14), Census(listed=2, split=2), "MIGEnabled"),
        (node(14, {"nvidia.com/gpu.product": "NVIDIA-A100-SXM4-40GB-MIG-1g.5gb"}), None, "MIGEnabled"),
        (node(8), Census(listed=2, split=0), "TimeSliced"),
        (node(8, {"nvidia.com/gpu.sharing-strategy": "mps"}), None, "TimeSliced"),
    ],
)
def test_slices_and_replicas_are_told_by_the_agent_or_by_the_labels(offering, census, reason):
    problem = nodes.why_divided(offering, census)
    assert (problem and problem.reason) == reason


@pytest.mark.parametrize(
    ("platform", "words"),
    [
        (node(os="Bottlerocket OS 1.50.0 (aws-k8s-1.34-nvidia)"), "visible-devices-envvar-when-unprivileged"),
        (node(labels={"cloud.google.com/gke-accelerator": "nvidia-l4"}), "gke-no-default-nvidia-gpu-device"),
        (node(0, {"nvidia.com/gpu.present": "true"}), "ClusterPolicy"),
    ],
    ids=["Bottlerocket", "GKE", "DRA"],
)
def test_a_platform_that_gives_no_gpu_by_uuid_is_named_with_what_to_change(platform, words):
    assert words in nodes.agent_advice(platform, "hotseat", "")


def test_gke_with_nvidias_own_plugin_needs_no_advice():
    labels = {
        "cloud.google.com/gke-accelerator": "nvidia-l4",
        "gke-no-default-nvidia-gpu-device-plugin": "true",
    }
    assert nodes.platform_advice(node(labels=labels)) is None
