"""The whole operator, when a value of the chart is wrong."""

import pytest

from hotseat_operator.api.model_deployment import ModelDeployment
from hotseat_operator.control import gpu_pool
from hotseat_operator.kube.gpu_access import hold
from hotseat_operator.kube.objects import labels
from hotseat_operator.kube.objects.settings import Hub
from hotseat_operator.kube.pods import release_settings
from hotseat_operator.kube.programs.hooks import check_rollouts
from hotseat_operator.kube.runtime.client import (
    DAEMON_SETS,
    GPUS,
    LEASES,
    MODELS,
    NODES,
    PODS,
    RUNTIME_CLASSES,
    ApiError,
)
from tests.operator.kube.pods.test_builders import SETTINGS
from tests.operator.kube.programs import test_operator
from tests.operator.kube.programs.test_operator import reasons, until
from tests.operator.resources import manifest

api = test_operator.api


@pytest.fixture(autouse=True)
def hasty(monkeypatch):
    monkeypatch.setattr(hold, "REVIEW_SECONDS", 0.01)
    monkeypatch.setattr(gpu_pool, "_RETURNING_SECONDS", 0)


def says(api, kind, type, reason):
    (body,) = api.all(kind)
    return any((each["type"], each["reason"]) == (type, reason) for each in body["status"]["conditions"])


async def lose_label(api):
    """A watch tells of an object that no longer matches as of one that was deleted."""
    node = await api.merge(NODES, {"metadata": {"name": "n", "labels": {}}})
    api._watch(NODES, node, gone=True)
    await until(lambda: says(api, MODELS, "Ready", "Starting") and says(api, GPUS, "Pooled", "PoolHeld"))
    return node


async def test_the_last_node_is_held_with_an_agent_until_another_matches(api):
    template = {"metadata": {"labels": {"app": "agent"}}, "spec": {"nodeSelector": {"tpyo": "yes"}}}
    metadata = {"namespace": "hotseat", "name": "hotseat-agent", "generation": 2}
    await api.create(DAEMON_SETS, {"metadata": metadata, "spec": {"template": template}})
    before = api.all(PODS)
    node = await lose_label(api)
    (agent,) = await until(lambda: api.all(PODS, "agent"))
    assert (agent["spec"], api.all(PODS)) == ({"nodeSelector": {}, "nodeName": "n"}, [*before, agent])
    assert "PoolHeld" in reasons(api)

    await api.create(NODES, node | {"metadata": {"name": "other"}})
    await until(lambda: says(api, GPUS, "Pooled", "NodeNotInPool") and not api.all(PODS))


async def test_a_node_that_is_deleted_is_not_held(api):
    await api.delete(NODES, *api.all(NODES))
    await until(lambda: says(api, MODELS, "Ready", "NoMatchingNode"))
    assert "PoolHeld" not in reasons(api)


@pytest.mark.parametrize("lost", ["engine", "reservation"])
async def test_a_missing_runtime_class_is_named(api, lost):
    create = api.create

    async def admit(kind, body):
        if kind == PODS and "runtimeClassName" in body["spec"]:
            raise ApiError(403, 'pod rejected: RuntimeClass "nvidia" not found')
        return await create(kind, body)

    api.create = admit
    await api.delete(RUNTIME_CLASSES, *api.all(RUNTIME_CLASSES))
    await api.delete(PODS, *api.all(PODS, lost))
    await until(lambda: says(api, MODELS, "Ready", "RuntimeClassMissing"))
    await until(lambda: says(api, GPUS, "Pooled", "RuntimeClassMissing"))


async def test_an_operator_that_outlives_the_uninstall_hook_says_what_the_hook_says(api):
    metadata = {"namespace": "hotseat", "name": labels.UNINSTALLING, "labels": {labels.ROLE: "uninstalling"}}
    await api.create(LEASES, {"metadata": metadata})
    await api.delete(PODS, *api.all(PODS, "engine"))
    await until(lambda: "is being uninstalled" in api.all(MODELS)[0]["status"]["message"])
    await api.merge(LEASES, {"metadata": metadata | {"annotations": {labels.ENGINES_ENDED: "true"}}})
    await until(lambda: "was uninstalled" in api.all(MODELS)[0]["status"]["message"])
    # The garbage collector may take the Lease before the operator's Pod has ended.
    await api.delete(LEASES, *api.all(LEASES, "uninstalling"))
    (model,) = api.all(MODELS)
    await api.set_status(MODELS, model, model["status"] | {"message": ""})
    await until(lambda: api.all(MODELS)[0]["status"]["message"])
    assert ("was uninstalled" in api.all(MODELS)[0]["status"]["message"], api.all(PODS, "engine")) == (
        True,
        [],
    )


async def test_the_values_that_a_pod_was_made_with_are_put_back_from_a_copy_or_from_the_pod(api):
    (pod,) = api.all(PODS, "engine")
    images = SETTINGS.images.model_copy(update={"engine": "wrong", "operator": "later"})
    wrong = SETTINGS.model_copy(update={"images": images, "hub": Hub(endpoint="wrong"), "log_format": "text"})
    expected = SETTINGS.model_copy(
        update={"images": images.model_copy(update={"engine": SETTINGS.images.engine})}
    )
    for values in (release_settings.kept(SETTINGS), release_settings.shown_by(pod, wrong)):
        assert release_settings.restored(wrong, values) == expected


@pytest.mark.parametrize(
    ("rollout", "release", "result"),
    [
        ("Complete", "now", "ok"),
        ("Blocked", "now", "warning"),
        ("Stuck", "now", "failed"),
        ("Stuck", "was", "warning"),
    ],
)
def test_helm_test_fails_on_a_rollout_that_is_stuck_under_the_present_values(rollout, release, result):
    model = ModelDeployment.model_validate(
        manifest() | {"status": {"rollout": rollout, "observedRelease": release}}
    )
    assert [check.result for check in check_rollouts([model], "now")] == [result]
