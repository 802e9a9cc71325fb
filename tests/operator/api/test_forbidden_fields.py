import pytest

from hotseat_operator.api.pod_template import template_fault


def container(name="engine", field="containers", **parts):
    return {"spec": {field: [{"name": name} | parts]}}


@pytest.mark.parametrize(
    ("template", "named"),
    [
        ({"metadata": {"labels": {"hotseat.dev/role": "x"}}}, "labels[hotseat.dev/role]"),
        ({"metadata": {"annotations": {"cdi.k8s.io/x": "nvidia.com/gpu=all"}}}, "cdi.k8s.io/x"),
        ({"metadata": {"annotations": {"ours.example/side": "all"}}}, "ours.example/side"),
        ({"metadata": {"finalizers": ["x"]}}, "finalizers"),
        ({"spec": {"nodeName": "n"}}, "gpu.selector"),
        ({"spec": {"hostNetwork": True}}, "hostNetwork"),
        ({"spec": {"resourceClaims": [{"name": "gpu"}]}}, "resourceClaims"),
        ({"spec": {"volumes": [{"name": "v", "hostPath": {"path": "//data/../dev/nvidia1"}}]}}, "volumes[v]"),
        ({"spec": {"volumes": [{"name": "v", "hostPath": {"path": "/"}}]}}, "volumes[v]"),
        (container(command=["sh"]), "command"),
        (container(env=[{"name": "HOTSEAT_CONTROL_DIGEST", "value": "mine"}]), "HOTSEAT_CONTROL_DIGEST"),
        (container("i", "initContainers", env=[{"name": "NVIDIA_VISIBLE_DEVICES"}]), "initContainers[i].env"),
        (container(resources={"limits": {"nvidia.com/gpu": 1}}), "gpu.count"),
        (container("s", securityContext={"privileged": True}), "privileged"),
        (container(securityContext={"capabilities": {"add": ["sys_admin"]}}), "capabilities"),
        (container(volumeMounts=[{"mountPath": "/var/run/nvidia-container-devices/all"}]), "volumeMounts"),
        (container(resources={"limits": ["x"]}), "must be a mapping"),
        ({"spec": {"affinity": {"nodeAffinity": "x"}}}, "must be a mapping"),
    ],
)
def test_a_template_that_oversteps_is_refused_by_the_name_of_its_field(template, named):
    assert named in template_fault(template, "ours.example/")


def test_an_ordinary_template_passes():
    template = container(image="mine", env=[{"name": "HTTPS_PROXY"}], resources={"limits": {"memory": "9Gi"}})
    template["spec"]["containers"].append({"name": "logs", "command": ["tail"]})
    template["spec"]["volumes"] = [{"name": "m", "hostPath": {"path": "/development/models"}}]
    assert (
        template_fault(template | {"metadata": {"labels": {"env": "prod"}, "creationTimestamp": None}})
        is None
    )
