"""Reads an engine Pod as the record of a replica."""

from dataclasses import replace

import msgspec

from hotseat_operator.api.model_deployment import ModelDeployment
from hotseat_operator.arbiter.platform import ReplicaRecord
from hotseat_operator.kube.objects import labels
from hotseat_operator.kube.objects.pod_status import base_url, is_leaving, is_ready, trouble
from hotseat_operator.kube.pods.control_key import Keyring
from hotseat_operator.kube.runtime.cache import key_of
from hotseat_operator.kube.runtime.client import Object
from hotseat_operator.policy.placement.choice import Bounds
from hotseat_operator.policy.terms import Terms

HTTP_PORT, CONTROL_PORT = 8000, 8001


def record_of(
    pod: Object, model: ModelDeployment | None, keys: Keyring, known: ReplicaRecord | None = None
) -> ReplicaRecord:
    """A Pod that outlives its `model` needs turns to finish its requests, and keeps its `known` terms."""
    if model and model.metadata.uid == labels.model_uid(pod):
        terms = Terms.of(model.spec)
    else:
        # It no longer counts against its namespace's cap, so it may not stay awake.
        terms = replace(known.terms if known else Terms(), always_awake=False)
    bounds = bounds_of(pod)
    return ReplicaRecord(
        name=key_of(pod),
        uid=pod["metadata"]["uid"],
        gpus=tuple(labels.gpus(pod)),
        terms=replace(
            terms,
            min_memory=bounds.min_memory,
            max_memory=bounds.max_memory,
            always_awake=bounds.always_awake and terms.always_awake,
        ),
        control=base_url(pod, CONTROL_PORT),
        model=labels.model_key(pod),
        token=keys.token_for(pod),
        bounds=bounds,
        display_name=pod["metadata"]["name"],
        inputs=labels.annotation(pod, labels.INPUTS),
        release=labels.annotation(pod, labels.RELEASE),
        devices=tuple(labels.annotation(pod, labels.DEVICE).split(",")),
        claims=frozenset(labels.annotation(pod, labels.ADAPTER_CLAIMS).split()),
        url=base_url(pod, HTTP_PORT),
        up=is_ready(pod),
        trouble=trouble(pod),
        leaving=is_leaving(pod),
    )


def bounds_of(pod: Object) -> Bounds:
    try:
        return msgspec.json.decode(labels.annotation(pod, labels.BOUNDS), type=Bounds)
    except msgspec.DecodeError:
        return Bounds()
