"""What adapters need of an engine's Pod: their claims, and their memory."""

from unittest import mock

import pytest

from hotseat_operator.kube.pods.pod_runtime import PodRuntime
from hotseat_operator.kube.pods.records import bounds_of, record_of
from hotseat_operator.kube.pods.storage import Storage
from hotseat_operator.kube.runtime.client import CLAIMS, ApiError
from hotseat_operator.policy.placement.choice import Bounds
from tests.operator.kube.pods.test_builders import KEYS, SETTINGS, pod
from tests.operator.resources import model


def on_claims(*claims):
    return [{"name": f"a{index}", "model": f"pvc://{claim}/a"} for index, claim in enumerate(claims)]


def stored(built):
    return built | {"metadata": built["metadata"] | {"uid": "1"}, "status": {"phase": "Running"}}


def test_each_claim_is_one_volume_however_many_need_it():
    own = {"name": "mine", "persistentVolumeClaim": {"claimName": "shared"}}
    built = pod(
        model="pvc://base/m",
        adapters=on_claims("base", "loras.v1", "loras.v1", "shared"),
        podTemplate={"spec": {"volumes": [own]}},
    )
    volumes = [each for each in built["spec"]["volumes"] if "persistentVolumeClaim" in each]
    claims = {each["name"]: each["persistentVolumeClaim"]["claimName"] for each in volumes}
    mounts = [each for each in built["spec"]["containers"][0]["volumeMounts"] if each["name"] in claims]
    assert sorted(claims.values()) == ["base", "loras.v1", "shared"]
    assert [(each["mountPath"], claims[each["name"]], each["readOnly"]) for each in mounts] == [
        ("/models", "base", True),
        ("/adapters/loras.v1", "loras.v1", True),
        ("/adapters/shared", "shared", True),
    ]
    assert record_of(stored(built), None, KEYS.ring).claims == {"loras.v1", "shared"}


async def test_a_claim_that_would_keep_the_pod_from_starting_is_unusable():
    async def get(kind, namespace, name):
        if kind == CLAIMS:
            return None if name == "absent" else {"spec": {"volumeName": None if name == "unbound" else name}}
        term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [name]}]}
        return {"spec": {"nodeAffinity": {"required": {"nodeSelectorTerms": [term]}}}}

    nodes = [{"metadata": {"name": name}} for name in ("n1", "n2")]
    wanting = model(adapters=on_claims("absent", "unbound", "n3", "n1", "n2"))
    reaches, unusable = await Storage(mock.Mock(get=get), SETTINGS).for_adapters(wanting, nodes)
    assert [reach.claim for reach in reaches] == ["n1"]
    assert {claim: problem.reason for claim, problem in unusable.items()} == {
        "absent": "VolumeNotFound",
        "unbound": "VolumeNotFound",
        "n3": "VolumeOutOfReach",
        "n2": "VolumeOutOfReach",
    }


@pytest.mark.parametrize("refusal", [None, ApiError(404, "no such path"), ApiError(403, "exceeded quota")])
async def test_a_running_pod_is_resized_for_adapters_or_an_event_says_why_not(refusal):
    running, state, status = stored(pod()), mock.Mock(), mock.AsyncMock()
    replica = record_of(running, None, KEYS.ring)
    state.pods.objects = {replica.name: running}
    client = mock.AsyncMock(**{"resize.side_effect": refusal})
    runtime = PodRuntime(
        client, state, SETTINGS, KEYS, mock.Mock(), mock.Mock(), status, mock.Mock(), mock.Mock()
    )
    larger = Bounds(host_memory=2**30 + 1, adapted=True)
    await runtime.enlarge(model(), replica, larger)
    (container,) = client.resize.call_args.args[1]["spec"]["containers"]
    assert container == {"name": "engine", "resources": {"requests": {"memory": "1025Mi"}}}
    assert bounds_of(client.merge.call_args.args[1]) == larger
    assert [call.args[1] for call in status.record.call_args_list] == ["RequestNotRaised"] * bool(refusal)
