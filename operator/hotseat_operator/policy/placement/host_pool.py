"""How a default pool for KV in host memory yields to whatever else needs that memory.

A new replica's pool is lowered under each `Ceiling`. It cannot shrink later, so when pools cause a
`Shortage` all the same, a replica that has one is replaced by one that has none.
"""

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

    # The bytes that are missing in each. The scheduler does not say, which makes it None.
    missing: dict[Budget, int | None] = {}  # noqa: RUF012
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


def first_to_yield(holders: Sequence[Holder], missing: int | None) -> Holder | None:
    """Returns the replica to replace next, or None if all the pools together would not be enough.

    It prefers one that serves nobody yet, then the model's own, then one whose pool alone is enough. Last, a
    small one is likelier to have room for its successor beside it.
    """
    lacking = missing or 0
    if sum(holder.pool + REQUEST_UNIT for holder in holders) < lacking:
        return None
    return min(
        holders,
        key=lambda each: (each.ready, not each.own, each.pool < lacking, each.needs, -each.pool, each.name),
        default=None,
    )
