"""How the running batches stand at one moment, and what their owners should know before it is too late."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta

from hotseat_operator.api.conditions import find, holds
from hotseat_operator.api.model_deployment import ModelDeployment
from hotseat_operator.gateway.batches.input_file import Fault
from hotseat_operator.gateway.batches.schedule import Placement, forecast
from hotseat_operator.store.batch_lines import Queue
from hotseat_operator.store.batches import Batch


class Outlook:
    def __init__(self, queues: Sequence[Queue], models: Mapping[str, ModelDeployment], now: float) -> None:
        self.queues = queues
        self.placements = placements_of({queue.model for queue in queues}, models)
        # When each batch is likely to end, by its id.
        self.ends = forecast(queues, self.placements, now)
        self._now = now
        self._absences = defaultdict(list)
        for queue in queues:
            if cause := _absence(models.get(queue.model)):
                self._absences[queue.batch].append(Fault("model_unavailable", f"model {queue.model} {cause}"))

    def warnings(self, batch: Batch) -> list[Fault]:
        warnings = list(self._absences.get(batch.id, ()))
        if (end := self.ends.get(batch.id, 0.0)) > batch.expires_at:
            needed, left = (timedelta(seconds=round(time - self._now)) for time in (end, batch.expires_at))
            message = (
                f"at its pace so far it needs {needed} more, and it expires in {left}, when its remaining "
                "lines will fail. Add replicas, or submit it again with a longer completion_window"
            )
            warnings.append(Fault("deadline_at_risk", message, "completion_window"))
        return warnings


def placements_of(keys: Iterable[str], models: Mapping[str, ModelDeployment]) -> dict[str, Placement]:
    return {key: Placement.of(models.get(key)) for key in keys}


def _absence(model: ModelDeployment | None) -> str | None:
    if model is None:
        return "does not exist any more"
    ready = find(model.status.conditions, "Ready")
    if ready and not ready.holds and not holds(model.status.conditions, "Progressing"):
        return f"is not available: {ready.message}"
    return None
