"""A GPU's health record, which is kept in its SharedGPU's status, and the settings that govern it."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field

from hotseat_operator.api.fields import GROUP, ApiModel, Duration, Observed

# `hotseat uncordon` sets these annotations on a SharedGPU. The agent acts once on each new value.
RELEASED = f"{GROUP}/released"
WAS_RESET = f"{GROUP}/was-reset"

Verdict = Literal["healthy", "degraded", "faulty"]


class HealthSettings(ApiModel):
    """The chart's `health` values, and `hotseat up --health`. The page on GPU health explains each."""

    probe_interval: Duration = "5s"
    probe_timeout: Duration = "20s"
    confirmations: Annotated[int, Field(ge=1)] = 3
    fabric_timeout: Duration = "5m"
    clean_period: Duration = "5m"
    relapses: Annotated[int, Field(ge=1)] = 2
    relapse_window: Duration = "24h"
    agent_timeout: Duration = "40s"
    breaker_share: Annotated[float, Field(gt=0, le=1)] = 0.4
    breaker_minimum: Annotated[int, Field(ge=1)] = 3
    breaker_window: Duration = "5m"


class CordonRequest(ApiModel):
    """What `hotseat cordon` or `uncordon` asks of a GPU."""

    unschedulable: bool
    was_reset: bool = False

    def annotations(self, now: datetime) -> dict[str, str]:
        names = [*([] if self.unschedulable else [RELEASED]), *([WAS_RESET] if self.was_reset else [])]
        return dict.fromkeys(names, now.isoformat())


class Fault(Observed):
    reason: str
    message: str
    """The evidence."""
    remedy: str
    since: datetime
    boot_id: str
    """The node's boot during which it was last seen."""
    awaits_reset: bool = False
    """It is a hard fault, and no reboot or reset has followed it."""
    reset_requested: bool = False
    """The driver asks for a reset, so it will show when there has been one."""
    awaits_person: bool = False
    """It has relapsed too often to return by itself."""
    showing: bool = True
    """The last probe saw it."""


class Unconfirmed(Observed):
    reason: str
    message: str
    """The evidence."""
    remedy: str


class Health(Observed):
    format: int = 1
    fault: Fault | None = None
    unconfirmed: Unconfirmed | None = None
    """What keeps new replicas away, and becomes a fault if it lasts."""
    warning: str | None = None
    """What is amiss, short of a fault."""
    warning_remedy: str | None = None
    unobserved: str | None = None
    """Why the probes have nothing to say of it."""
    faults: int = 0
    """How many times it has turned faulty."""
    relapses: int = 0
    """Faults in a row that each came soon after a return."""
    returned_at: datetime | None = None
    acknowledged: dict[str, str] = {}
    """The values of the annotations from `hotseat uncordon` that have been acted on."""
