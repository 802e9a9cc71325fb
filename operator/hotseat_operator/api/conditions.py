"""Conditions, as `kubectl wait` understands them."""

from datetime import UTC, datetime
from typing import Annotated, Literal

from pydantic import Field

from hotseat_operator.api.fields import Observed

# Flux and other users of kstatus go by these two. They are present only while they hold.
RECONCILING, STALLED = "Reconciling", "Stalled"


class Condition(Observed):
    type: str
    status: Literal["True", "False", "Unknown"]
    reason: str
    message: str = ""
    last_transition_time: str | None = None
    observed_generation: int | None = None

    @classmethod
    def of(cls, type: str, holds: bool, reason: str, message: str = "") -> "Condition":
        return cls(type=type, status="True" if holds else "False", reason=reason, message=message)

    @property
    def holds(self) -> bool:
        return self.status == "True"


Conditions = Annotated[
    list[Condition],
    Field(json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]}),
]


def find(conditions: list[Condition], type: str) -> Condition | None:
    return next((condition for condition in conditions if condition.type == type), None)


def holds(conditions: list[Condition], type: str) -> bool:
    condition = find(conditions, type)
    return condition is not None and condition.holds


def headline(conditions: list[Condition]) -> Condition | None:
    """Returns the one of a model's conditions that a person should read first."""
    troubles = (find(conditions, type) for type in (STALLED, "Degraded") if holds(conditions, type))
    ready = find(conditions, "Ready")
    return next(troubles, ready) if ready and ready.holds else ready


def timestamp() -> str:
    """The present time, in the format that Kubernetes writes."""
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def stamped(new: list[Condition], old: list[Condition], generation: int | None = None) -> list[Condition]:
    """The new conditions, each with the time at which its status last changed."""
    now = timestamp()
    since = {(condition.type, condition.status): condition.last_transition_time for condition in old}
    return [
        condition.model_copy(
            update={
                "last_transition_time": since.get((condition.type, condition.status)) or now,
                "observed_generation": generation,
            }
        )
        for condition in new
    ]
