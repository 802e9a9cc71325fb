"""Replaces lost replicas from the last working revision, while a later one has yet to work."""

from dataclasses import dataclass

from hotseat_engine.contract import Problem
from hotseat_operator.api.model_deployment import Setback, WorkingRevision
from hotseat_operator.control.replicas.replica_facts import Replicas
from hotseat_operator.control.replicas.starter import Starter
from hotseat_operator.control.runtime import OverQuota
from hotseat_operator.policy.lifecycle.rollout import to_restore
from hotseat_operator.policy.lifecycle.status import UNDER_WAY, ReplicaFacts, desired_replicas
from hotseat_operator.policy.placement.choice import Placement
from hotseat_operator.policy.placement.host_pool import Shortage


@dataclass
class Fallback:
    """The last working revision, for one reconcile. It does what a Deployment's old ReplicaSet does."""

    # It starts from the status, and ends as the next status has it.
    working: WorkingRevision
    starter: Starter
    replicas: Replicas
    # The hash of the present revision.
    successor: str
    # It is set for a while after one of its own replicas has failed, so that the successor can have the room.
    paused: bool
    # Why a replica that is missing could not be started.
    problem: Problem | None = None

    async def restore(self, *, stuck: bool) -> None:
        """Keeps the replicas that it had. If the successor is `stuck`, it has all that the model wants."""
        model, reclaimer = self.starter.model, self.starter.reclaimer
        wanted = desired_replicas(model) if stuck else self.working.replicas
        while not self.paused and to_restore(self.replicas.facts(), wanted):
            if reclaim := reclaimer.of(model):
                if not stuck:
                    return
                reclaimer.give_up(reclaim)
            self.problem = self.starter.obstacle or await self.starter.add()
            if self.problem and not await self._take_room_back(self.problem):
                return

    async def _take_room_back(self, problem: Problem) -> bool:
        """Stops the successor's failed replicas, if they hold the room that is missing."""
        starter, size = self.starter, self.starter.sizer.size
        failed = list(filter(_is_failed_successor, self.replicas.facts()))
        if not (failed and size) or starter.obstacle:
            return False
        if isinstance(problem, Shortage):
            lacks_room = starter.reclaimer.observe(problem)
        elif isinstance(problem, OverQuota):
            lacks_room = True
        else:
            lacks_room = problem.reason not in UNDER_WAY and not starter.fits_elsewhere()
        without = starter.outdated() | self.replicas.names(_is_failed_successor)
        if not (lacks_room and isinstance(starter.placer.place(size, without), Placement)):
            return False
        cause = failed[0].why_not_ready
        message = (
            f"{cause.message.rstrip('. ')}. It was stopped, since the last working revision needs its room, "
            "and is tried again when the spec or the chart's values change"
        )
        setback = Setback(revision=self.successor, reason=cause.reason, message=message)
        self.working = self.working.model_copy(update={"setback": setback})
        records = self.replicas.records()
        for replica in failed:
            why = "it has failed, and the last working revision needs its room"
            await starter.runtime.stop(starter.model, records[replica.name], why)
        return True


def _is_failed_successor(replica: ReplicaFacts) -> bool:
    return replica.current and not replica.has_worked and replica.why_not_ready.reason not in UNDER_WAY
