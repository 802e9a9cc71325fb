"""Decides which lines of which batches run now, by when they are due, and when each batch will end.

A *queue* is one batch's lines for one model. Models that share a GPU are *rivals*, and only one of them runs
lines at a time. Every gateway decides from the same rows, so they agree without a word between them.
docs/internals/batches.md gives the reasons for the rules.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from hotseat_engine.contract import State
from hotseat_operator.api.model_deployment import ModelDeployment
from hotseat_operator.store.batch_lines import Queue

# A batch that is due shares its GPU with chat, so the plan allows this many times the time that it needs.
MARGIN = 3
# The plan leaves this part of a batch's window unused. No line is deferred for a larger part of the time that
# is left either, since its deadline cannot be changed once it is sent.
RESERVE = 0.1
# A replica is sent enough lines for two of its steps, so that it never waits for the store.
_STEPS = 2
_FEWEST_LINES, _MOST_LINES = 64, 1024
# A forecast needs a queue to have run for this long.
_FORECAST_SECONDS = 2.0


@dataclass(frozen=True)
class Placement:
    """What the schedule knows of a model."""

    # A model that cannot serve has none, so that it holds up no other.
    gpus: frozenset[str] = frozenset()
    awake: bool = False
    # The number of lines that keep it busy.
    concurrency: int = _FEWEST_LINES

    @classmethod
    def of(cls, model: ModelDeployment | None) -> "Placement":
        if model is None:
            return cls()
        replicas = [
            replica
            for replica in model.status.replicas
            if (replica.url or replica.has_served) and replica.state != State.FAILED
        ]
        size = model.status.sizing and model.status.sizing.size
        wanted = _STEPS * size.cuda.max_num_seqs * len(replicas) if size else 0
        return cls(
            frozenset(gpu for replica in replicas for gpu in replica.gpus),
            any(replica.state == State.AWAKE for replica in replicas),
            min(max(wanted, _FEWEST_LINES), _MOST_LINES),
        )


@dataclass(frozen=True)
class Allowance:
    # The number of a queue's lines that may be open, over all gateways.
    lines: int
    # A line that is sent now is due after this long.
    deferred_seconds: float


def allowances(
    queues: Sequence[Queue], placements: Mapping[str, Placement], now: float
) -> dict[Queue, Allowance]:
    """The queues that run now. `placements` has every model of `queues`."""
    rivals = _rivals(queues, placements)
    own = {model: [queue for queue in rivals[model] if queue.model == model] for model in rivals}
    needs = {model: _needs(rivals[model]) for model in rivals}
    slack = {model: _slack(needs[model], now) for model in rivals}

    def rank(model: str) -> tuple[object, ...]:
        """A model that has the GPU keeps it, if its next queue can end before an earlier one is due."""
        first = own[model][0]
        can_stay = all(
            needs[model][first] <= slack[model][queue]
            for queue in rivals[model]
            if queue.expires_at < first.expires_at
        )
        running = can_stay and any(queue.running for queue in own[model])
        awake = can_stay and placements[model].awake
        return not running, not awake, first.expires_at, not first.done, model

    allowed, taken = {}, set[str]()
    for model in sorted(rivals, key=rank):
        if taken.isdisjoint(placements[model].gpus):
            taken |= placements[model].gpus
            for queue, lines in _shares(own[model], placements[model].concurrency).items():
                deferred = min(slack[model][queue], RESERVE * (queue.expires_at - now))
                allowed[queue] = Allowance(lines, max(deferred, 0.0))
    return allowed


def forecast(queues: Sequence[Queue], placements: Mapping[str, Placement], now: float) -> dict[str, float]:
    """When each batch will end, if it goes on at its pace. A batch that has hardly run is left out."""
    timed = [queue for queue in queues if queue.seconds >= _FORECAST_SECONDS]
    by_model = {queue.model: _pace(queue) for queue in timed}
    by_batch = {queue.batch: _pace(queue) for queue in timed}
    ends: dict[str, float] = {}
    for model, rivals in _rivals(queues, placements).items():
        end = now
        for batch, group in itertools.groupby(rivals, lambda queue: queue.batch):
            for queue in (own := list(group)):
                pace = _pace(queue) if queue.seconds >= _FORECAST_SECONDS else by_model.get(queue.model)
                end += (pace or by_batch.get(batch, 0.0)) * _lines_to_go(queue)
            if end > now and any(queue.model == model for queue in own):
                ends[batch] = max(end, ends.get(batch, now))
            # A batch that expires holds up the next only until then.
            end = max(now, min(end, own[0].expires_at))
    return ends


def _rivals(queues: Iterable[Queue], placements: Mapping[str, Placement]) -> dict[str, list[Queue]]:
    """For each model, its own queues and its rivals', with the earliest deadline first."""
    ordered = sorted(queues, key=lambda queue: (queue.expires_at, queue.batch, queue.model))
    return {
        model: [
            queue
            for queue in ordered
            if queue.model == model or placements[queue.model].gpus & placements[model].gpus
        ]
        for model in {queue.model for queue in ordered}
    }


def _lines_to_go(queue: Queue) -> float:
    """An open line counts as half done, since an engine works on many at once and ends them together."""
    return queue.left - queue.running / 2


def _pace(queue: Queue) -> float:
    """The seconds that a line has taken."""
    return queue.seconds / max(queue.lines - _lines_to_go(queue), 0.5)


def _needs(rivals: Sequence[Queue]) -> dict[Queue, float]:
    """The seconds to allow for each. An unmeasured model may need its lines' part of the whole window."""
    paces = {queue.model: _pace(queue) for queue in rivals if queue.done}
    lines = sum(queue.lines for queue in rivals)

    def need(queue: Queue) -> float:
        if queue.model in paces:
            return MARGIN * (_pace(queue) if queue.done else paces[queue.model]) * _lines_to_go(queue)
        return (1 - 2 * RESERVE) * queue.window * queue.left / lines

    return {queue: need(queue) for queue in rivals}


def _slack(needs: Mapping[Queue, float], now: float) -> dict[Queue, float]:
    """How long each queue can wait, so that it and all the later ones still end in time."""
    spare, work = {}, 0.0
    for queue, need in needs.items():
        work += need
        spare[queue] = queue.expires_at - RESERVE * queue.window - now - work
        # A batch that expires holds up the next only until then.
        work = min(work, queue.expires_at - now)
    slack, least = {}, float("inf")
    for queue in reversed(spare):
        slack[queue] = least = min(least, spare[queue])
    return slack


def _shares(queues: Sequence[Queue], lines: int) -> dict[Queue, int]:
    """Divides one model's open lines equally among the owners, and each one's by the earliest deadline."""
    by_owner, wanted = defaultdict(list), Counter[str]()
    for queue in queues:
        by_owner[queue.owner].append(queue)
        wanted[queue.owner] += queue.left
    shares = {}
    # What a small batch leaves of its share goes to the larger ones.
    for served, owner in enumerate(sorted(wanted, key=lambda owner: (wanted[owner], owner))):
        share = max(1, lines // (len(wanted) - served))
        for queue in by_owner[owner]:
            if taken := min(share, queue.left):
                shares[queue], share, lines = taken, share - taken, lines - taken
    return shares
