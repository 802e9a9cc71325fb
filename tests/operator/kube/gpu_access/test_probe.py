from hotseat_operator.kube.gpu_access.injection import candidates
from hotseat_operator.kube.gpu_access.probe import read_probe
from hotseat_operator.kube.objects.settings import GpuSettings
from tests.operator.kube.gpu_access.test_nodes import node

WAYS = candidates(GpuSettings(), "nvidia")
UUID = "GPU-0a1b"
STARTING = {"waiting": {"reason": "ContainerCreating"}}


def printed(text):
    return {"terminated": {"reason": "Completed", "message": text}}


def read(*states):
    statuses = [{"name": way.method.lower(), "state": state} for way, state in zip(WAYS, states, strict=True)]
    pod = {"metadata": {"name": "probe"}, "status": {"phase": "Pending", "containerStatuses": statuses}}
    return read_probe(pod, node(), UUID, WAYS)


def test_it_waits_for_the_preferred_way_though_a_later_one_has_worked():
    assert read(STARTING, printed(f"{UUID}, 595.91.07\n"), STARTING) is None


def test_a_container_that_the_runtime_will_not_create_counts_as_a_failed_way():
    """CRI-O refuses when it creates a container, and kubelet then tries for ever."""
    refused = {"waiting": {"reason": "CreateContainerError", "message": "unresolvable CDI devices"}}
    finding = read(refused, printed(f"{UUID}, 595.91.07\n"), STARTING)
    assert (finding.injection, finding.driver) == (WAYS[1], "595.91.07")


def test_a_way_that_gives_every_gpu_or_only_names_one_has_failed():
    problem = read(
        printed(f"{UUID}, 595.91.07\nGPU-2c3d, 595.91.07\n"),
        {"terminated": {"reason": "StartError", "message": f"device error: {UUID}: unknown device: unknown"}},
        printed("sh: 1: nvidia-smi: not found\n"),
    )
    assert problem.reason == "InjectionFailed"
    assert all(
        words in problem.message for words in ("it got 2 GPUs", "unknown device", "no GPU was injected")
    )
