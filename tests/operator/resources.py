"""ModelDeployments, written shortly."""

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
