import pytest

from hotseat_engine.contract import DIGEST_VARIABLE, ModelSize, token_digest
from hotseat_operator.api.shared_gpu import Injection, SharedGPU
from hotseat_operator.kube.objects.settings import Settings
from hotseat_operator.kube.pods.builders import engine_pod, sizing_pod
from hotseat_operator.kube.pods.control_key import ControlKeys, Keyring, control_token
from hotseat_operator.policy.lifecycle.inputs import engine_inputs
from hotseat_operator.policy.placement.choice import Placement
from tests.operator.resources import model
from tests.operator.sizes import footprint

SETTINGS = Settings.model_validate(
    {
        "namespace": "hotseat",
        "deployment": "operator",
        "reservationPriorityClass": "high",
        "images": {"operator": "o", "engine": "e", "pullPolicy": "Never", "pullSecrets": []},
        "pool": {"nodeSelector": {}, "cpuDevices": [], "tolerations": [{"key": "gpu"}]},
        "gpu": {
            "injection": "runtimeClass",
            "runtimeClassName": "nvidia",
            "cdi": {"annotationPrefix": "p/", "kind": "k"},
        },
    }
)
KEYS = ControlKeys(None, SETTINGS, {}, Keyring(b"key"))
STATUS = {"node": "n", "uuid": "GPU-1", "capacityBytes": 2**36}
GPU = SharedGPU(api_version="hotseat.dev/v1alpha1", kind="SharedGPU", metadata={"name": "n-1"}, status=STATUS)
SIZES = footprint(2**34)


BY_UUID = Injection(method="runtimeClass", runtime_class_name="nvidia")


def pod(injection=BY_UUID, download_bytes=None, **spec):
    size = ModelSize("llama", "bfloat16", "c0ffee", SIZES, SIZES, download_bytes)
    return engine_pod(
        model(**spec),
        SETTINGS,
        "release",
        b"key",
        size,
        Placement(("n-1",), SIZES, SIZES.minimum),
        [GPU],
        injection,
    )


def environment(built):
    return {
        each["name"]: each.get("value", each.get("valueFrom"))
        for each in built["spec"]["containers"][0]["env"]
    }


def test_an_engine_gets_the_resolved_commit_a_token_by_reference_and_no_credentials():
    built = pod(hfTokenSecretRef={"name": "hf"}, args=["--max-num-seqs=4"])
    (container,) = built["spec"]["containers"]
    assert {"hf://org/model", "--revision=c0ffee", "--device=GPU-1", "--max-num-seqs=4"} <= set(
        container["args"]
    )
    assert environment(built)["HF_TOKEN"] == {"secretKeyRef": {"name": "hf", "key": "HF_TOKEN"}}
    assert (built["spec"]["automountServiceAccountToken"], built["spec"]["enableServiceLinks"]) == (
        False,
        False,
    )


def test_the_pinned_image_is_in_the_memory_request():
    requests = [
        pod(sharing={"sleepLevel": level})["spec"]["containers"][0]["resources"]["requests"]
        for level in (1, 2)
    ]
    assert requests == [{"cpu": "50m", "memory": size} for size in (f"{(16 + 2) * 1024}Mi", "2048Mi")]


@pytest.mark.parametrize(
    ("spec", "mebibytes"),
    [
        ({}, 16 * 1024 + 256),
        ({"sharing": {"sleepLevel": 2}}, 32 * 1024 + 256),
        ({"model": "pvc://models/m", "download_bytes": 0}, 256),
    ],
)
def test_the_download_and_a_copy_on_disk_are_in_the_disk_request(spec, mebibytes):
    (container,) = pod(**{"download_bytes": 2**34} | spec)["spec"]["containers"]
    assert container["resources"]["requests"]["ephemeral-storage"] == f"{mebibytes}Mi"


def test_a_templates_disk_limit_is_not_passed_by_our_request():
    limited = {"name": "engine", "resources": {"limits": {"ephemeral-storage": "1Gi"}}}
    (container,) = pod(download_bytes=2**34, podTemplate={"spec": {"containers": [limited]}})["spec"][
        "containers"
    ]
    assert "ephemeral-storage" not in container["resources"]["requests"]


def test_an_engine_keeps_its_node_from_autoscalers_unless_its_template_says_otherwise():
    keeps = {"karpenter.sh/do-not-disrupt": "true", "cluster-autoscaler.kubernetes.io/safe-to-evict": "false"}
    assert keeps.items() <= pod()["metadata"]["annotations"].items()
    gives_way = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "true"}
    sizing = sizing_pod(model(), SETTINGS, "release", ["n"], None)
    for built in (sizing, pod(podTemplate={"metadata": {"annotations": gives_way}})):
        assert gives_way.items() <= built["metadata"]["annotations"].items()


def test_an_engine_on_a_cpu_asks_for_no_gpu():
    built = pod(injection=None)
    assert environment(built)["NVIDIA_VISIBLE_DEVICES"] == "void"
    assert "runtimeClassName" not in built["spec"]
    assert None not in built["metadata"]["annotations"].values()


def test_a_pod_template_adds_to_the_pod_but_cannot_change_its_gpu_or_node():
    env = [{"name": "HTTPS_PROXY", "value": "proxy"}, {"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]
    container = {
        "name": "engine",
        "image": "mine",
        "env": env,
        "args": ["other"],
        "resources": {"requests": {"cpu": "2"}},
    }
    spec = {
        "containers": [container, {"name": "sidecar"}],
        "nodeName": "elsewhere",
        "tolerations": [{"key": "mine"}],
    }
    template = {"metadata": {"labels": {"team": "a", "hotseat.dev/role": "other"}}, "spec": spec}
    built = pod(podTemplate=template)
    engine, sidecar = built["spec"]["containers"]
    assert (engine["image"], engine["args"][0], sidecar["name"]) == ("mine", "serve", "sidecar")
    assert set(engine["resources"]["requests"]) == {"cpu", "memory"}
    assert {"HTTPS_PROXY": "proxy", "NVIDIA_VISIBLE_DEVICES": "GPU-1"}.items() <= environment(built).items()
    assert {"team": "a", "hotseat.dev/role": "engine"}.items() <= built["metadata"]["labels"].items()
    assert built["spec"]["tolerations"] == [{"key": "gpu"}, {"key": "mine"}]
    assert "nodeName" not in built["spec"]
    assert sidecar["env"] == [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}], (
        "its image may ask for all"
    )

    sizing = sizing_pod(model(podTemplate=template), SETTINGS, "release", ["n"], None)
    assert [each["name"] for each in sizing["spec"]["containers"]] == ["engine"], "a sidecar would never end"
    assert environment(sizing)["NVIDIA_VISIBLE_DEVICES"] == "void"


@pytest.mark.parametrize(
    ("change", "replaces"),
    [
        ({"sharing": {"maxWait": "1m", "priority": 3}, "replicas": 4, "serviceName": "other"}, False),
        ({"adapters": [{"name": "a", "model": "org/a"}]}, False),
        ({"dtype": "float16"}, True),
        ({"quantization": "fp8"}, True),
        ({"servedNames": ["other"]}, True),
        ({"sharing": {"sleepLevel": 2}}, True),
        ({"podTemplate": {"spec": {"priorityClassName": "x"}}}, True),
    ],
)
def test_only_a_change_that_the_engine_would_notice_replaces_its_pod(change, replaces):
    assert (engine_inputs(model(**change)) != engine_inputs(model())) == replaces


def test_a_model_without_adapters_has_the_hash_that_the_release_gave_it():
    assert engine_inputs(model()) == "ad9793fa1596"


def test_a_pod_holds_only_the_digest_of_a_token_that_is_its_own():
    first, second = pod(), pod()
    token = control_token(b"key", f"default/{first['metadata']['name']}")
    assert environment(first)[DIGEST_VARIABLE] == token_digest(token) != environment(second)[DIGEST_VARIABLE]
    assert token not in str(first)


def test_after_an_upgrade_a_model_is_sized_at_the_commit_that_it_had():
    (container,) = sizing_pod(model(), SETTINGS, "release", ["n"], "c0ffee")["spec"]["containers"]
    assert "--revision=c0ffee" in container["args"]


def test_a_pod_on_two_gpus_is_given_both_and_shared_memory():
    size = ModelSize("llama", "bfloat16", None, SIZES, SIZES)
    second = GPU.model_copy(update={"status": GPU.status.model_copy(update={"uuid": "GPU-2"})})
    placement = Placement(("n-1", "n-2"), SIZES, SIZES.minimum)
    built = engine_pod(
        model(gpu={"count": 2}), SETTINGS, "release", b"key", size, placement, [GPU, second], BY_UUID
    )
    assert environment(built)["NVIDIA_VISIBLE_DEVICES"] == "GPU-1,GPU-2"
    assert {"--device=GPU-1", "--device=GPU-2"} <= set(built["spec"]["containers"][0]["args"])
    assert {"name": "shm", "emptyDir": {"medium": "Memory"}} in built["spec"]["volumes"]
