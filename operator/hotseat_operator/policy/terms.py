"""A model's `sharing` settings and memory limits, as seconds and bytes."""

from dataclasses import dataclass

from hotseat_operator.api.fields import seconds, size
from hotseat_operator.api.model_deployment import Spec


@dataclass(frozen=True)
class Terms:
    max_wait: float = 5.0
    timeout: float = 600.0
    priority: int = 0
    always_awake: bool = False
    stop_after: float | None = None
    min_memory: int | None = None
    max_memory: int | None = None

    @classmethod
    def of(cls, spec: Spec) -> "Terms":
        sharing = spec.sharing
        return cls(
            max_wait=seconds(sharing.max_wait),
            timeout=sharing.timeout_seconds,
            priority=sharing.priority,
            always_awake=sharing.always_awake,
            stop_after=seconds(sharing.stop_after) if sharing.stop_after else None,
            min_memory=size(spec.gpu.min_memory),
            max_memory=size(spec.gpu.max_memory),
        )
