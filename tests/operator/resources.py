"""Builds a ModelDeployment, or its manifest, from the fields that a test cares about."""

from hotseat_operator.api.model_deployment import ModelDeployment


def manifest(name="m", namespace="default", **spec):
    return {
        "apiVersion": "hotseat.dev/v1alpha1",
        "kind": "ModelDeployment",
        "metadata": {"name": name, "namespace": namespace},
        "spec": {"model": "org/model"} | spec,
    }


def model(name="m", namespace="default", **spec):
    return ModelDeployment.model_validate(manifest(name, namespace, **spec))


# Python that makes a move due within seconds, and not after ten minutes.
HASTY_MOVES = (
    "from hotseat_operator.policy.placement import rebalance as r; r.STAY_SECONDS = 0; r.REVIEW_SECONDS = 1"
)
