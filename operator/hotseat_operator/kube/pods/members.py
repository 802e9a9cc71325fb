"""An engine Pod as a member of the fleet: where it is dialled, and on what terms it takes turns."""

from dataclasses import replace

import msgspec

from hotseat_operator.api.model_deployment import ModelDeployment
from hotseat_operator.arbiter.platform import Member
from hotseat_operator.kube.objects import labels
from hotseat_operator.kube.objects.pod_status import base_url
from hotseat_operator.kube.pods.control_key import control_token
from hotseat_operator.kube.runtime.cache import key_of
from hotseat_operator.kube.runtime.client import Object
from hotseat_operator.policy.terms import Terms

CONTROL_PORT = 8001


class Bounds(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    """The memory that a Pod was placed for. It keeps to that when its model's spec changes."""

    floor: int = 0
    min_memory: int | None = None
    max_memory: int | None = None
    always_awake: bool = False
    overhead: int = 0
    host_memory: int = 0
    # It does not fit beside its predecessor, which must go before it can load.
    displaces: bool = False


def bounds(pod: Object) -> Bounds:
    try:
        return msgspec.json.decode(labels.annotation(pod, labels.BOUNDS), type=Bounds)
    except msgspec.DecodeError:
        return Bounds()


def member_of(pod: Object, model: ModelDeployment | None, known: Member | None, control_key: bytes) -> Member:
    """A Pod that outlives its `model` needs turns to finish its requests, and keeps its `known` terms."""
    if model and model.metadata.uid == labels.model_uid(pod):
        terms = Terms.of(model.spec)
    else:
        # It counts against no cap any more.
        terms = replace(known.terms if known else Terms(), always_awake=False)
    placed, (first, *others) = bounds(pod), labels.gpus(pod)
    return Member(
        name=key_of(pod),
        uid=pod["metadata"]["uid"],
        gpu=first,
        terms=replace(
            terms,
            min_memory=placed.min_memory,
            max_memory=placed.max_memory,
            always_awake=placed.always_awake and terms.always_awake,
        ),
        control=base_url(pod, CONTROL_PORT),
        model=labels.model_key(pod),
        token=control_token(control_key, key_of(pod)),
        others=tuple(others),
    )
