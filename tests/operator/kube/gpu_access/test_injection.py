import pytest
import yaml

from hotseat_engine.contract import Problem
from hotseat_operator.api.shared_gpu import Injection
from hotseat_operator.kube.gpu_access.injection import runtime_class, with_gpus
from hotseat_operator.kube.gpu_access.injections import Injections
from hotseat_operator.kube.objects.settings import GpuSettings
from tests.processes import ROOT

CLASSES = {"nvidia": {"handler": "nvidia"}}
ANNOTATION = "nvidia.cdi.k8s.io/container.engine"


def node(*handlers):
    return {"status": {"runtimeHandlers": [{"name": name} for name in handlers]}}


def given(**values):
    """The class, the variable and the annotations of an engine on two GPUs, under these chart values."""
    settings = GpuSettings.model_validate(values)
    part = with_gpus(settings, Injections(settings).on("n"), "engine", ["GPU-1", "GPU-2"])
    (variable, _) = part["spec"]["containers"][0]["env"]
    return part["spec"].get("runtimeClassName"), variable["value"], part["metadata"]["annotations"]


def test_the_doctors_defaults_are_the_charts():
    values = yaml.safe_load((ROOT / "charts" / "hotseat" / "values.yaml").read_text())
    assert GpuSettings.model_validate(values["gpu"]) == GpuSettings()


def test_released_values_keep_their_meaning():
    assert given(injection="runtimeClass") == ("nvidia", "GPU-1,GPU-2", {})
    assert given(injection="runtimeClass", runtimeClassName="") == (None, "GPU-1,GPU-2", {})
    own_kind = {ANNOTATION: "nvidia.com/gpu=GPU-1,nvidia.com/gpu=GPU-2"}
    assert given(injection="cdi", cdi={"kind": "nvidia.com/gpu"}) == (None, "void", own_kind)


def test_an_engine_never_asks_for_a_management_device():
    names = "k8s.device-plugin.nvidia.com/gpu=GPU-1,k8s.device-plugin.nvidia.com/gpu=GPU-2"
    assert given(injection="cdi") == (None, "void", {ANNOTATION: names})
    assert given(injection="runtimeClassCdi") == ("nvidia", names, {})
    assert given(injection="runtimeClassCdi", cdi={"deviceKind": "a/b"})[1] == "a/b=GPU-1,a/b=GPU-2"


@pytest.mark.parametrize(
    ("classes", "nodes", "chosen"),
    [
        (CLASSES, [node("runc", "nvidia")], "nvidia"),
        (CLASSES, [node()], "nvidia"),
        (CLASSES, [node("runc"), node("runc", "nvidia")], "nvidia"),
        (CLASSES, [node("runc")], ""),
        ({}, [node("runc", "nvidia")], ""),
    ],
)
def test_the_runtime_class_is_used_unless_it_or_its_handler_is_missing(classes, nodes, chosen):
    assert runtime_class(GpuSettings(), classes, nodes) == chosen


def test_a_node_is_probed_once_and_again_for_each_new_failure_or_another_class():
    injections, found = Injections(GpuSettings()), Injection(method="cdi", runtime_class_name="")
    assert injections.needs_probe("n")
    injections.record("n", found)
    assert (injections.on("n"), injections.needs_probe("n")) == (found, False)

    assert injections.doubt("n", "a failure")
    assert (injections.on("n"), injections.needs_probe("n")) == (found, True)
    injections.record("n", found)
    assert not injections.doubt("n", "a failure")

    injections.runtime_class = "nvidia"
    assert (injections.on("n"), injections.needs_probe("n")) == (None, True)


def test_a_failed_probe_is_not_undone_by_what_a_shared_gpu_still_says():
    injections = Injections(GpuSettings())
    injections.record("n", Problem("InjectionFailed", "no way works"))
    injections.recall("n", Injection(method="cdi", runtime_class_name=""))
    assert (injections.on("n"), list(injections.failures)) == (None, ["n"])
