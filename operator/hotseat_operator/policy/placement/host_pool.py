"""How a default pool for KV in host memory yields to whatever else needs that memory.

A new replica's pool is lowered under each `Ceiling`. It cannot shrink later, so when pools cause a
`Shortage` all the same, a replica that has one is replaced by one that has none.
"""

import enum
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from hotseat_engine.contract import Problem

# A Pod's request is rounded up to this, so a pool may cost that much more than its size.
REQUEST_UNIT = 2**20


@dataclass(frozen=True)
class Ceiling:
    """What some limit leaves to spare, beside a replica that has no pool."""

    spare: int
    # It completes "the pool is lowered because of".
    cause: str

    @property
    def pool(self) -> int:
        """A pool takes half, since a replica's own needs are only estimated, and others may want the rest."""
        return max(self.spare, 0) // 2


def spare_in_budget(free: int, needs: int, neighbours: Iterable[int], returning: int) -> int:
    """Returns what a budget that replicas share has to spare for the pool of one that `needs` this much.

    A rollout starts a successor before its predecessor leaves, so a pool leaves the room for that to each
    replica that would otherwise have it. `neighbours` is what the others need without their pools, and
    `returning` is what this replica's predecessors will give back.
    """
    later = free - needs + returning
    successor = max((each for each in (needs, *neighbours) if each <= later), default=0)
    return min(free - needs, later - successor)


class Budget(NamedTuple):
    """Host memory that replicas share: a node's, or that of a namespace's quota."""

    kind: Literal["node", "namespace"]
    name: str


class Shortage(Problem, frozen=True):
    """A problem that more host memory would mend, in any one of some budgets."""

    # The least that is missing in each. The scheduler does not say, so for its nodes this is 0.
    missing: dict[Budget, int] = {}  # noqa: RUF012
    # What the replica or the Pod asks of a node.
    requested: int = 0
    # True if placement has found it. The cluster's own counts lag behind a Pod's end.
    certain: bool = False


@dataclass(frozen=True)
class Holder:
    """A replica that could give up its pool."""

    name: str
    pool: int
    # The host memory that it needs without the pool.
    needs: int
    ready: bool
    # It belongs to the model that is short of memory.
    own: bool


class Verdict(enum.Enum):
    """The answer to a model that claims the memory of a budget's pools."""

    # Nothing is known to be missing, or all the pools together would not be enough.
    REFUSE = enum.auto()
    # The budget's replicas are changing, which may give enough back.
    WAIT = enum.auto()
    # A pool is already being taken back.
    JOIN = enum.auto()
    BEGIN = enum.auto()


def judge(holders: Sequence[Holder], missing: int, *, under_way: bool, settled: bool) -> Verdict:
    """Decides on a claim for `missing` bytes, in a budget in which a reclaim may be `under_way`."""
    if under_way:
        return Verdict.JOIN
    if missing <= 0 or not could_cover(holders, missing):
        return Verdict.REFUSE
    return Verdict.BEGIN if settled else Verdict.WAIT


def could_cover(holders: Sequence[Holder], missing: int) -> bool:
    return bool(holders) and missing <= sum(holder.pool + REQUEST_UNIT for holder in holders)


def first_to_yield(holders: Sequence[Holder], missing: int) -> Holder:
    """Returns the replica to replace next.

    It prefers one that serves nobody yet, then the model's own, then one whose pool alone is enough. Last, a
    small one is likelier to have room for its successor beside it.
    """
    return min(
        holders,
        key=lambda each: (each.ready, not each.own, each.pool < missing, each.needs, -each.pool, each.name),
    )
