"""Writes a model's status, and records Events for what is new in it."""

from hotseat_operator.api.conditions import find
from hotseat_operator.api.model_deployment import ModelDeployment, Status
from hotseat_operator.arbiter.fleet import Fleet
from hotseat_operator.control.admission import Admission
from hotseat_operator.kube.objects.cluster_state import ClusterState
from hotseat_operator.kube.objects.pod_status import is_leaving
from hotseat_operator.kube.objects.stored import parse_model
from hotseat_operator.kube.runtime import events
from hotseat_operator.kube.runtime.cache import key_of
from hotseat_operator.kube.runtime.client import MODELS, Client, Object
from hotseat_operator.policy.lifecycle.status import IDLE, UNDER_WAY

_QUIET_REASONS = {*UNDER_WAY, IDLE, "Scheduled", "Complete", "AsExpected"}


class StatusWriter:
    """Owns the set of each replica's crashes that have been recorded as Events."""

    def __init__(self, client: Client, state: ClusterState, admission: Admission, fleet: Fleet) -> None:
        self._client = client
        self._state = state
        self._admission = admission
        self._fleet = fleet
        self._recorded_crashes: dict[str, set[str]] = {}
        state.pods.subscribe(self._pod_changed)

    async def write(self, model: ModelDeployment, status: Status) -> None:
        if _without_counts(status) == _without_counts(model.status):
            return
        self.take_own_write(await self._client.set_status(MODELS, _reference(model), status.dump()))
        news = {}
        for condition in status.conditions:
            before = find(model.status.conditions, condition.type)
            if condition.reason not in _QUIET_REASONS and (
                before is None or before.reason != condition.reason
            ):
                news[condition.reason] = condition.message
        for reason, message in news.items():
            await self.record(model, reason, message, warning=reason not in ("Ready", "ScaledToZero"))

    def take_own_write(self, body: Object) -> None:
        """Takes in a model whose status the operator has written, without making it due again."""
        before = self._admission.models.get(key_of(body))
        model = None if is_leaving(body) else parse_model(body)
        if not (before and model and before.metadata == model.metadata):
            # Somebody else has changed the model meanwhile.
            self._state.model_objects.put(body)
        elif self._state.model_objects.store(body):
            self._admission.put(model, body["metadata"]["creationTimestamp"])

    async def record(
        self, model: ModelDeployment, reason: str, message: str, *, warning: bool = False, once: str = ""
    ) -> None:
        await events.record(self._client, _reference(model), reason, message, warning=warning, once=once)

    async def record_crashes(self, model: ModelDeployment) -> None:
        for pod in self._state.pods_of(model, "engine"):
            if report := self._fleet.report(key_of(pod)):
                recorded = self._recorded_crashes.get(key_of(pod), set())
                self._recorded_crashes[key_of(pod)] = {crash.id for crash in report.crashes}
                for crash in (crash for crash in report.crashes if crash.id not in recorded):
                    message = f"Pod {pod['metadata']['name']}, {crash.message}"
                    await self.record(model, crash.reason, message, warning=True, once=crash.id)

    def _pod_changed(self, pod: Object, gone: bool) -> None:
        if gone:
            self._recorded_crashes.pop(key_of(pod), None)


def _reference(model: ModelDeployment) -> Object:
    """Returns as much of the object as it takes to name it to the API server."""
    metadata = {"namespace": model.metadata.namespace, "name": model.metadata.name, "uid": model.metadata.uid}
    return {"apiVersion": model.api_version, "kind": model.kind, "metadata": metadata}


def _without_counts(status: Status) -> Object:
    """Returns a status without the counts that change with every request, and are not worth a write."""
    fields = status.dump()
    for replica in fields["replicas"]:
        replica["requests"] = bool(replica["requests"])
    return fields
