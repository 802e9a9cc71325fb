"""A model's last working revision, which its status keeps so that a failed change never takes it down.

A revision is all that a replica is made from: part of the spec, and the runtime's release.
"""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from pydantic import ValidationError

from hotseat_operator.api.engine_flags import adapter_claims
from hotseat_operator.api.model_deployment import ModelDeployment, SizingStatus, Spec, WorkingRevision
from hotseat_operator.policy.lifecycle.inputs import adapter_inputs, digest, engine_inputs
from hotseat_operator.policy.lifecycle.status import ReplicaFacts, awaited_adapters, desired_replicas

log = logging.getLogger(__name__)

_FORMAT = 1
# These belong to the model as a whole, and so to no revision.
_COMMON_FIELDS = {"replicas", "autoscaling", "service_name", "service_routing"}


class Proven(NamedTuple):
    """The release under which the present spec is seen to work."""

    release: str
    settings: Mapping[str, Any]


def revision_of(model: ModelDeployment, release: str) -> str:
    """Returns a hash that differs between two revisions if a replica of one may not do for the other."""
    spec = model.spec
    return digest(engine_inputs(model), spec.gpu.selector.dump(), sorted(adapter_claims(spec)), release)


def proof(model: ModelDeployment, replicas: list[ReplicaFacts]) -> ReplicaFacts | None:
    """Returns a replica that shows the present spec to work.

    Earlier releases kept no working revision, so for a model that has none, a replica of theirs will do.
    """
    for replica in replicas:
        if replica.current and replica.ready and not awaited_adapters(replica, replicas):
            return replica
    served = (replica for replica in replicas if replica.awaits_upgrade and replica.has_served)
    return None if model.status.working_revision else next(served, None)


def remember(
    model: ModelDeployment, release: str, replicas: list[ReplicaFacts], proven: Proven | None
) -> ModelDeployment:
    """Returns the model with its last working revision brought up to date. `release` is the present one."""
    working, sizing, wanted = model.status.working_revision, model.status.sizing, desired_replicas(model)
    serving = min(sum(replica.has_worked for replica in replicas), wanted)
    if working and _revision_kept(model) == revision_of(model, release):
        # A failed change that is undone gets back the size, and so the commit, that its replicas have.
        sizing = sizing if _is_of(sizing, release) else working.sizing
        working = working.model_copy(update={"replicas": serving, "setback": None})
    elif working:
        stands = working.setback and working.setback.revision == revision_of(model, release)
        changes = {"replicas": min(working.replicas, wanted), "setback": working.setback if stands else None}
        working = working.model_copy(update=changes)
    if proven and sizing and _is_of(sizing, proven.release):
        working = WorkingRevision(
            format=_FORMAT,
            spec=_pinned_spec(model),
            release=proven.release,
            settings=dict(proven.settings),
            sizing=sizing,
            replicas=serving,
        )
    status = model.status.model_copy(update={"working_revision": working, "sizing": sizing})
    return model.model_copy(update={"status": status})


def to_fall_back_on(model: ModelDeployment, release: str) -> ModelDeployment | None:
    """Returns the model as its last working revision had it, unless that is the present revision."""
    return None if _revision_kept(model) == revision_of(model, release) else _as_it_worked(model)


def _as_it_worked(model: ModelDeployment) -> ModelDeployment | None:
    """Returns the model with the spec and the sizing of its last working revision, if it has one."""
    working = model.status.working_revision
    if working is None or working.format != _FORMAT:
        return None
    try:
        spec = Spec.model_validate(working.spec, extra="ignore")
    except ValidationError as error:
        log.warning("%s: its last working revision is not valid in this version: %s", model.key, error)
        return None
    spec = spec.model_copy(update={name: getattr(model.spec, name) for name in _COMMON_FIELDS})
    status = model.status.model_copy(update={"sizing": working.sizing})
    return model.model_copy(update={"spec": spec, "status": status})


def _revision_kept(model: ModelDeployment) -> str | None:
    working, worked = model.status.working_revision, _as_it_worked(model)
    return revision_of(worked, working.release) if working and worked else None


def _is_of(sizing: SizingStatus | None, release: str) -> bool:
    return sizing is not None and sizing.release == release and not sizing.failures


def _pinned_spec(model: ModelDeployment) -> dict[str, Any]:
    """Returns the revision's part of the spec, with each adapter at the commit that has loaded."""
    commits = {(status.name, status.inputs): status.resolved_revision for status in model.status.adapters}
    adapters = [
        each.model_copy(update={"revision": commits.get((each.name, adapter_inputs(each))) or each.revision})
        for each in model.spec.adapters
    ]
    spec = model.spec.model_copy(update={"adapters": adapters})
    return spec.model_dump(mode="json", by_alias=True, exclude_none=True, exclude=_COMMON_FIELDS)
