"""One run of a trace: places the models, sends in the requests, and carries out the moves."""

import enum
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from hotseat_engine.contract import Order, Patience, Report, State
from hotseat_operator.arbiter.platform import ReplicaRecord
from hotseat_operator.arbiter.replica_state import ReplicaState
from hotseat_operator.control.rebalancer import Mover
from hotseat_operator.policy.lifecycle.status import speed
from hotseat_operator.policy.placement.choice import Placement
from hotseat_operator.policy.placement.rebalance import REVIEW_SECONDS, Move
from hotseat_operator.policy.turns.yielding import step_limit
from hotseat_operator.simulator.batch import Job
from hotseat_operator.simulator.clock import Clock
from hotseat_operator.simulator.cluster import Cluster, Replica
from hotseat_operator.simulator.costs import Costs
from hotseat_operator.simulator.engine import Engine
from hotseat_operator.simulator.gpu import Gpu, InOrderGpu, Leases, Peers
from hotseat_operator.simulator.models import Model
from hotseat_operator.simulator.trace import Request, Unusable

# This is longer than any trace. With this maxWait no waiter is ever due, so the policy pauses nobody.
_FOR_EVER = 1e10
_MOVE_CHECK_SECONDS = 1.0


class Policy(enum.StrEnum):
    HOTSEAT = "hotseat"
    EVICT_ONLY_IDLE = "evict-only-idle"
    FIRST_COME_FIRST_SERVED = "first-come-first-served"


@dataclass(frozen=True)
class Scenario:
    # The requests are in order of time, and each is for one of the `models`.
    requests: list[Request]
    models: Mapping[str, Model]
    costs: Costs = field(default_factory=Costs)
    moves: bool = True


@dataclass(frozen=True, slots=True)
class Change:
    """From this time on, a replica is in this state, and has requests or none."""

    time: float
    gpu: str
    model: str
    state: State
    busy: bool


@dataclass
class Run:
    policy: Policy
    gpus: int
    # The interactive requests that were served, in their order, and the lines of batches.
    jobs: list[Job] = field(default_factory=list)
    lines: list[Job] = field(default_factory=list)
    # How many requests of each model were refused: it has no replica, or they are too long for it.
    refused: Counter[str] = field(default_factory=Counter)
    changes: list[Change] = field(default_factory=list)
    # Where each model's first replica was placed, and the most that replicas took of each host's memory.
    placements: dict[str, Placement] = field(default_factory=dict)
    host_memory: Counter[str] = field(default_factory=Counter)
    # Turns that began with a copy, turns cut short, workers started again, and replicas moved.
    swaps: int = 0
    pauses: int = 0
    restarts: int = 0
    moves: int = 0


def replay(scenario: Scenario, gpus: int, policy: Policy = Policy.HOTSEAT) -> Run:
    return _Replay(scenario, gpus, policy).run()


def why_refused(run: Run) -> str:
    """Explains the refusals of the model that has the most."""
    name, count = run.refused.most_common(1)[0]
    if name not in run.placements:
        return f"Model {name} refuses {count:,}, since it has no replica. Raise its replicas."
    length = run.placements[name].footprint.max_model_len
    return (
        f"Model {name} refuses {count:,} for being longer than {length:,} tokens. "
        "Raise its maxModelLen or --max-model-len, or --gpu-memory if a GPU holds no more."
    )


class _Replay:
    """Owns one run's GPUs, engines and clock. It stands in for the gateway and the controllers."""

    def __init__(self, scenario: Scenario, gpus: int, policy: Policy) -> None:
        self._scenario = scenario
        self._run = Run(policy, gpus)
        self._clock = Clock()
        self._leases = Leases()
        self._cluster = Cluster(scenario.costs, gpus)
        self._gpus: Peers = {}
        kind = InOrderGpu if policy == Policy.FIRST_COME_FIRST_SERVED else Gpu
        for name in self._cluster.hosts:
            self._gpus[name] = kind(name, self._clock, scenario.costs, self._leases, self._gpus)
        # Each replica's engine, and the engines that take each model's new requests.
        self._engines: dict[str, Engine] = {}
        self._routes: dict[str, list[Engine]] = {name: [] for name in scenario.models}
        self._mover = Mover()
        self._reviewing = self._moving = False

    def run(self) -> Run:
        # The ledgers begin and the engines attach to them before time starts.
        self._clock.run(until=0.0)
        self._deploy()
        self._clock.run(until=0.0)
        self._leases.write_seconds = self._scenario.costs.hand_over / 2
        self._expect(iter(self._scenario.requests))
        self._clock.run()
        jobs = self._run.jobs + self._run.lines
        if stuck := next((job for job in jobs if job.length < job.final), None):
            raise Unusable(f"model {stuck.model} never gets a turn. Drop a neighbour's alwaysAwake.")
        if not jobs:
            raise Unusable(f"every request would be refused. {why_refused(self._run)}")
        return self._run

    # Replicas.

    def _deploy(self) -> None:
        """An alwaysAwake replica starts awake. The others start asleep, or stopped if there is no room."""
        for model in self._scenario.models.values():
            for _ in range(model.deployment.spec.replicas):
                self._cluster.place(model)
        replicas = self._cluster.replicas.values()
        free = dict.fromkeys(self._gpus, self._scenario.costs.gpu_memory)
        for replica in replicas:
            self._run.placements.setdefault(replica.model.name, replica.placement)
        for replica in sorted(replicas, key=lambda each: not each.bounds.always_awake):
            footprint, gpus = replica.placement.footprint, replica.placement.gpus
            grant = footprint.minimum if replica.bounds.always_awake else footprint.overhead
            if any(free[gpu] < grant for gpu in gpus):
                grant = 0
            for gpu in gpus:
                free[gpu] -= grant
            self._routes[replica.model.name].append(self._start(replica, grant))
        self._on_replicas()

    def _start(self, replica: Replica, grant: int | None, sibling: ReplicaState | None = None) -> Engine:
        """Starts a replica's engine, which is expected to be as busy as its `sibling`."""
        name, model, placement = replica.name, replica.model, replica.placement
        terms = model.terms
        if self._run.policy != Policy.HOTSEAT:
            terms = replace(terms, max_wait=_FOR_EVER, timeout=2 * _FOR_EVER, priority=0)
        record = ReplicaRecord(name, name, placement.gpus, terms, None, model.deployment.key)
        device = self._gpus[placement.gpu].device
        engine = self._engines[name] = Engine(name, model, placement.footprint, device, grant, self._hear)

        def send(order: Order) -> None:
            self._clock.after(0.0, lambda: engine.obey(order))

        for gpu in self._gpus_of(engine):
            gpu.put_replica(record, send, sibling=sibling)
        engine.report()
        return engine

    def _stop(self, engine: Engine) -> None:
        for gpu in self._gpus_of(engine):
            gpu.remove_replica(engine.name)
            self._run.changes.append(
                Change(self._clock.now, gpu.gpu, engine.model.name, State.STOPPED, False)
            )
        del self._engines[engine.name], self._cluster.replicas[engine.name]

    def _on_replicas(self) -> None:
        """Counts the host memory, and tells each engine how short its steps have to be, as the fleet does."""
        self._run.host_memory |= self._cluster.host_memory()
        for name, engine in self._engines.items():
            states = (state for gpu in self._gpus_of(engine) for state in gpu.states.values())
            neighbours = (state.record.terms for state in states if state.record.name != name)
            engine.obey(Patience(engine.model.terms.timeout, step_limit(neighbours)))

    def _gpus_of(self, engine: Engine) -> list[Gpu]:
        return [self._gpus[gpu] for gpu in self._cluster.replicas[engine.name].placement.gpus]

    def _hear(self, engine: Engine, report: Report) -> None:
        if engine.name not in self._engines:
            return
        run, before, state, busy = self._run, engine.reported, report.state, bool(report.demand.requests)
        gpus = self._gpus_of(engine)
        if before.holdings and (before.state, bool(before.demand.requests)) != (state, busy):
            run.changes += [Change(self._clock.now, gpu.gpu, engine.model.name, state, busy) for gpu in gpus]
            run.swaps += state == State.AWAKE and before.state in (State.ASLEEP, State.LOADING)
            run.pauses += busy and before.state == State.AWAKE != state
            run.restarts += before.state != state == State.LOADING and report.loaded
        for gpu in gpus:
            gpu.hear(engine.name, report)

    # Requests.

    def _expect(self, requests: Iterator[Request]) -> None:
        """Schedules only the next request, so that nothing in the run can know of later ones."""
        if request := next(requests, None):
            self._clock.at(request.time, lambda: self._arrive(request, requests))

    def _arrive(self, request: Request, later: Iterator[Request]) -> None:
        name, time, prompt = request.model, request.time, request.prompt
        final = prompt + request.output
        # Like the gateway, this takes the most awake replica, and among equals the least busy.
        engine = min(self._routes[name], key=lambda each: (speed(each.state), len(each.batch)), default=None)
        # A pooling model's request may hold many texts, so its tokens say nothing of their lengths.
        if engine is None or (engine.footprint.has_kv and final > engine.footprint.max_model_len):
            self._run.refused[name] += 1
        else:
            job = Job(name, time, prompt, final, engine.footprint.max_model_len, length=prompt, served=time)
            (self._run.jobs if request.due is None else self._run.lines).append(job)
            # The baselines know no batches, and take a line for any request.
            if request.due is not None and self._run.policy == Policy.HOTSEAT:
                job.due = time + request.due
            self._gpus_of(engine)[0].submit(engine, job)
        self._expect(later)
        if self._scenario.moves and self._run.policy == Policy.HOTSEAT and not self._reviewing:
            self._reviewing = True
            self._clock.after(REVIEW_SECONDS, self._review)

    # Moves.

    def _review(self) -> None:
        now, mover = self._clock.now, self._mover
        states = (state for gpu in self._gpus.values() for state in gpu.states.values())
        # Without a miss there is no move, and looking for one first saves building the loads.
        missed = any(state.history.misses(now) for state in states)
        if missed or mover.move:
            loads = self._cluster.loads(lambda each: self._gpus[each.placement.gpu].usage(each.name))
            models = {
                each.deployment.key: (each.deployment, each.size) for each in self._scenario.models.values()
            }
            before = mover.move
            if (move := mover.review(loads, models, now)) and before is None and not self._moving:
                self._move(move)
        busy = any(engine.batch for engine in self._engines.values())
        # The reviews end in a lull, and the next request starts them again.
        self._reviewing = (missed or busy or mover.move is not None) and self._clock.has_events
        if self._reviewing:
            self._clock.after(REVIEW_SECONDS, self._review)

    def _move(self, move: Move) -> None:
        old = self._engines[move.replica]
        successor, sibling = self._cluster.add(old.model, move.to), self._gpus[move.source].states[old.name]
        self._run.moves += 1
        self._moving = True

        def start() -> None:
            self._hand_over(old, self._start(successor, None, sibling))
            self._on_replicas()

        self._clock.after(self._scenario.costs.pod_start, start)

    def _hand_over(self, old: Engine, new: Engine) -> None:
        """Once the new replica is ready it gets the new requests, and the old one ends with its last."""
        route = self._routes[new.model.name]
        if new.loaded and old in route:
            route[route.index(old)] = new
        if new.loaded and not old.batch:
            self._stop(old)
            self._on_replicas()
            self._moving = False
        else:
            self._clock.after(_MOVE_CHECK_SECONDS, lambda: self._hand_over(old, new))
