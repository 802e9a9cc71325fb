"""The requests and limits of a model's Pods, under the chart's defaults, LimitRanges and quotas."""

from unittest import mock

import pytest

from hotseat_engine.contract import ModelSize
from hotseat_operator.kube.objects.settings import Engine, ModelCache
from hotseat_operator.kube.pods import builders
from hotseat_operator.kube.pods.memory import raise_request, template_resources
from hotseat_operator.kube.pods.resources import SIZING_NEEDS, NamespaceLimits, engine_needs
from hotseat_operator.kube.pods.storage import Storage
from hotseat_operator.kube.pods.upgrades import release_of
from hotseat_operator.kube.runtime.client import ApiError
from hotseat_operator.policy.lifecycle.inputs import sizing_inputs
from hotseat_operator.policy.placement.choice import Placement
from tests.operator.kube.pods.test_builders import BY_UUID, GPU, SETTINGS, environment
from tests.operator.kube.pods.test_memory import GiB, limit_range, template
from tests.operator.resources import model
from tests.operator.sizes import footprint

OURS = {"cpu": "50m", "memory": "2048Mi"}
BOTH = {"limits.cpu": "16", "limits.memory": "64Gi"}


def quota(hard, used=None, **spec):
    return {"metadata": {"name": "q"}, "spec": {"hard": hard, **spec}, "status": {"used": used or {}}}


def charted(**engine):
    return SETTINGS.model_copy(update={"engine": Engine.model_validate(engine)})


def engine(of, settings=SETTINGS, **more):
    each = footprint(0)
    size, placement = (
        ModelSize("llama", "bfloat16", None, each, each),
        Placement(("n-1",), each, each.minimum),
    )
    return builders.engine_pod(of, settings, "release", b"key", size, placement, [GPU], BY_UUID, **more)


def resources(pod):
    return pod["spec"]["containers"][0]["resources"]


def fitted(*, ranges=(), quotas=(), settings=SETTINGS, disk=0, **given):
    """The engine asks for 2Gi, and may grow to 3Gi."""
    of = model(podTemplate=template(**given) if given else {})
    needs, fixed = engine_needs(1, 3 * GiB, disk), template_resources(of, "engine")
    return resources(NamespaceLimits(ranges, quotas).fit(engine(of, settings), needs, fixed))


@pytest.mark.parametrize(
    "quotas",
    [
        [],
        [quota({"requests.cpu": "4", "memory": "64Gi", "limits.ephemeral-storage": "1Gi"})],
        [quota(BOTH, scopes=["Terminating"])],
        [
            quota(
                BOTH,
                scopeSelector={"matchExpressions": [{"scopeName": "PriorityClass", "operator": "Exists"}]},
            )
        ],
    ],
)
def test_no_limit_is_set_where_none_is_called_for(quotas):
    assert fitted(quotas=quotas, disk=GiB) == {"requests": OURS}


@pytest.mark.parametrize(
    ("used", "limits"),
    [
        ({}, {"cpu": "2000m", "memory": "4096Mi"}),
        ({"limits.cpu": "14500m", "limits.memory": "57Gi"}, {"cpu": "750m", "memory": "3584Mi"}),
        (BOTH, {"cpu": "250m", "memory": "3072Mi"}),
    ],
)
def test_a_quota_on_limits_gets_limits_that_leave_half_of_it_but_hold_the_engine(used, limits):
    assert fitted(quotas=[quota(BOTH, used)]) == {"requests": OURS, "limits": limits}


@pytest.mark.parametrize(
    ("rule", "requests", "limits"),
    [
        ({"default": {"cpu": "200m", "memory": "512Mi"}}, {}, {"cpu": "2000m", "memory": "4096Mi"}),
        ({"default": {"cpu": "4", "memory": "3Gi"}}, {}, None),
        ({"max": {"cpu": "1", "memory": "3500M"}}, {}, {"cpu": "1000m", "memory": "3500000000"}),
        ({"min": {"cpu": "0.1", "memory": "3Gi"}}, {"cpu": "100m", "memory": "3072Mi"}, None),
        ({"maxLimitRequestRatio": {"cpu": "2.5"}}, {"cpu": "800m"}, {"cpu": "2000m"}),
        ({"default": {"ephemeral-storage": "100Mi"}}, {}, {"ephemeral-storage": "2048Mi"}),
        # The API server then names the maximum, and not a limit below the request.
        ({"max": {"memory": "1Gi"}}, {}, {"memory": "2048Mi"}),
    ],
)
def test_a_limit_range_is_kept_to_and_a_default_that_is_too_small_is_replaced(rule, requests, limits):
    found = fitted(ranges=[limit_range(**rule)], disk=GiB)
    assert (found["requests"], found.get("limits")) == (OURS | requests, limits)


def test_a_template_overrides_the_chart_by_resource_and_is_never_adjusted():
    settings = charted(resources={"requests": {"cpu": 4}, "limits": {"cpu": 8, "memory": "9Gi"}})
    ranges = [limit_range(max={"cpu": "1", "memory": "8Gi"})]
    found = fitted(settings=settings, ranges=ranges, limits={"cpu": 2})
    assert found == {"requests": {"memory": "2048Mi"}, "limits": {"cpu": 2, "memory": "8192Mi"}}


def test_the_sizing_pod_keeps_small_resources_of_its_own():
    large = template(requests={"cpu": 8, "memory": "64Gi"}, limits={"rdma/hca": 1})
    pod = builders.sizing_pod(model(podTemplate=large), SETTINGS, "release", ["n"], None)
    limits = NamespaceLimits(
        [limit_range(default={"memory": "32Gi"})], [quota(BOTH | {"limits.memory": "8Gi"})]
    )
    assert resources(limits.fit(pod, SIZING_NEEDS, {})) == {
        "requests": {"cpu": "50m", "memory": "256Mi"},
        "limits": {"cpu": "1000m", "memory": "1024Mi"},
    }


def test_the_charts_priority_and_labels_lie_under_the_templates_and_make_a_new_release():
    settings = charted(
        priorityClassName="high", podLabels={"team": "a", "tier": "1", "hotseat.dev/role": "x"}
    )
    pod = engine(model(podTemplate={"metadata": {"labels": {"team": "b"}}}), settings)
    assert {"team": "b", "tier": "1", "hotseat.dev/role": "engine"}.items() <= pod["metadata"][
        "labels"
    ].items()
    assert pod["spec"]["priorityClassName"] == "high" and "priorityClassName" not in engine(model())["spec"]
    assert release_of(settings, b"key") != release_of(SETTINGS, b"key")


async def test_a_limit_grows_with_the_request_where_the_namespace_allows_it():
    container = {"name": "e", "resources": {"requests": {"memory": "1Gi"}, "limits": {"memory": "3Gi"}}}
    client = mock.AsyncMock(**{"resize.side_effect": [ApiError(403, "maximum memory usage"), None]})
    assert not await raise_request(
        client, {"spec": {"containers": [container]}}, "e", 2 * GiB, and_limit=True
    )
    limits = [resources(call.args[1]).get("limits") for call in client.resize.call_args_list]
    assert limits == [{"memory": str(4 * GiB)}, None]


def test_both_pods_get_the_buckets_secret_as_variables_and_another_secret_sizes_again():
    of = model(model="s3://bucket/chat", sourceSecretRef={"name": "storage"})
    for pod in (engine(of), builders.sizing_pod(of, SETTINGS, "release", ["n"], None)):
        (container,) = pod["spec"]["containers"]
        assert (container["args"][1], container["envFrom"]) == (
            of.spec.model,
            [{"secretRef": {"name": "storage"}}],
        )
    assert sizing_inputs(of) != sizing_inputs(model(model="s3://bucket/chat"))


async def test_the_cache_is_trimmed_to_its_claim_but_not_beside_an_engine_of_another_image():
    settings = SETTINGS.model_copy(update={"model_cache": ModelCache(enabled=True)})
    claim = {"spec": {"resources": {"requests": {"storage": "2Ti"}}}}
    storage = Storage(mock.AsyncMock(**{"get.return_value": claim}), settings)
    ours = engine(model(), settings, cache_size=await storage.cache_size(model(), []))
    assert environment(ours)["HOTSEAT_MODEL_CACHE_SIZE"] == str(2**41)
    plain, sizing = (builders.sizing_pod(model(), settings, "r", ["n"], None, size) for size in (None, 5))
    assert environment(sizing) == environment(plain) | {"HOTSEAT_MODEL_CACHE_SIZE": "5"}
    other = engine(
        model(podTemplate={"spec": {"containers": [{"name": "engine", "image": "old"}]}}), settings
    )
    assert [await storage.cache_size(model(), [pod]) for pod in (ours, other)] == [2**41, None]
