"""One run of a trace: places the models, sends in the requests, and carries out the moves."""

import enum
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from hotseat_engine.contract import Patience, Problem, Report, State
from hotseat_operator.arbiter.platform import ReplicaRecord
from hotseat_operator.control.rebalancer import Mover
from hotseat_operator.policy.lifecycle.status import speed
from hotseat_operator.policy.placement.choice import Bounds, Placement, place
from hotseat_operator.policy.placement.gpu_load import GpuLoad, Resident
from hotseat_operator.policy.placement.rebalance import REVIEW_SECONDS, Move
from hotseat_operator.policy.terms import Terms
from hotseat_operator.policy.turns.yielding import step_limit
from hotseat_operator.simulator.batch import Job
from hotseat_operator.simulator.clock import Clock
from hotseat_operator.simulator.costs import Costs
from hotseat_operator.simulator.engine import Engine
from hotseat_operator.simulator.gpu import Gpu, InOrderGpu, Leases
from hotseat_operator.simulator.models import Model
from hotseat_operator.simulator.trace import Request, Unusable
from hotseat_shared.sizes import format_size

# This is longer than any trace. With this maxWait no waiter is ever due, so the policy pauses nobody.
_FOR_EVER = 1e10
_MOVE_CHECK_SECONDS = 1.0


class Policy(enum.StrEnum):
    HOTSEAT = "hotseat"
    EVICT_ONLY_IDLE = "evict-only-idle"
    FIRST_COME_FIRST_SERVED = "first-come-first-served"


class Unplaced(Unusable):
    """A replica fits on none of the GPUs."""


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
    # The requests that were served, in their order.
    jobs: list[Job] = field(default_factory=list)
    # How many requests of each model were refused: it has no replica, or they are too long for it.
    refused: Counter[str] = field(default_factory=Counter)
    changes: list[Change] = field(default_factory=list)
    # Where each model's first replica was placed, and the most that replicas took of each host's memory.
    placements: dict[str, Placement] = field(default_factory=dict)
    host_memory: dict[str, int] = field(default_factory=dict)
    # Turns that began with a copy, turns cut short, workers started again, and replicas moved.
    swaps: int = 0
    pauses: int = 0
    restarts: int = 0
    moves: int = 0


def replay(scenario: Scenario, gpus: int, policy: Policy = Policy.HOTSEAT) -> Run:
    return _Pool(scenario, gpus, policy).run()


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


class _Pool:
    """Owns one run's GPUs, engines and clock. It stands in for the gateway and the controllers."""

    def __init__(self, scenario: Scenario, gpus: int, policy: Policy) -> None:
        self._scenario = scenario
        self._run = Run(policy, gpus)
        self._clock = Clock()
        self._leases = Leases()
        self._mover = Mover()
        self._reviewing = False
        self._numbers = itertools.count()

        costs, kind = scenario.costs, InOrderGpu if policy == Policy.FIRST_COME_FIRST_SERVED else Gpu
        self._gpus: dict[str, Gpu] = {}
        self._hosts: dict[str, str] = {}
        for index in range(gpus):
            name = f"gpu-{index:0{len(str(gpus - 1))}}"
            self._gpus[name] = kind(name, self._clock, costs, self._leases, self._gpus)
            self._hosts[name] = f"host-{index // costs.gpus_per_host}"
        # Each replica's record and its model's name, by the replica's name.
        self._records: dict[str, ReplicaRecord] = {}
        self._model_names: dict[str, str] = {}
        self._engines: dict[str, Engine] = {}
        # The engines that take each model's new requests.
        self._routes: dict[str, list[Engine]] = {name: [] for name in scenario.models}

    def run(self) -> Run:
        # The ledgers begin and the engines attach to them before time starts.
        self._clock.run(until=0.0)
        self._deploy()
        self._clock.run(until=0.0)
        self._leases.write_seconds = self._scenario.costs.hand_over / 2
        self._expect(iter(self._scenario.requests))
        self._clock.run()
        if stuck := next((job for job in self._run.jobs if job.length < job.final), None):
            raise Unusable(f"model {stuck.model} never gets a turn. Drop a neighbour's alwaysAwake.")
        if not self._run.jobs:
            raise Unusable(f"every request would be refused. {why_refused(self._run)}")
        return self._run

    # Replicas.

    def _deploy(self) -> None:
        """Places the models in the order of their names, knowing only what their manifests would say."""
        placed = []
        residents: dict[str, list[Resident]] = {gpu: [] for gpu in self._gpus}
        for name, model in self._scenario.models.items():
            for _ in range(model.deployment.spec.replicas):
                placement = place(model.deployment, model.size, self._loads(residents))
                if isinstance(placement, Problem):
                    raise Unplaced(self._advice(placement))
                self._run.placements.setdefault(name, placement)
                record = self._record(name, placement)
                placed.append((record, placement))
                for gpu in placement.gpus:
                    residents[gpu].append(self._resident(record, gpu))

        # An alwaysAwake replica starts awake. The others start asleep, or stopped if there is no room.
        free = dict.fromkeys(self._gpus, self._scenario.costs.gpu_memory)
        for record, placement in sorted(placed, key=lambda pair: not pair[0].terms.always_awake):
            footprint = placement.footprint
            grant = footprint.serving if record.terms.always_awake else footprint.overhead
            if any(free[gpu] < grant for gpu in record.gpus):
                grant = 0
            for gpu in record.gpus:
                free[gpu] -= grant
            self._routes[self._model_names[record.name]].append(self._start(record, placement, grant))
        self._limit_steps()

    def _advice(self, problem: Problem) -> str:
        costs = self._scenario.costs
        if problem.reason == "NoHostMemory":
            flags = f"--host-memory is {format_size(costs.host_memory or 0)}, for {costs.gpus_per_host} GPUs"
        elif problem.reason == "DoesNotFit":
            flags = "Here, see --gpu-memory, --weights, --activations, --kv-per-token and --max-model-len"
        else:
            flags = "Here, see --gpus and --gpus-per-host"
        return f"{problem.message} {flags}."

    def _record(self, name: str, placement: Placement) -> ReplicaRecord:
        model, replica = self._scenario.models[name], str(next(self._numbers))
        terms = model.terms
        if self._run.policy != Policy.HOTSEAT:
            terms = replace(terms, max_wait=_FOR_EVER, timeout=2 * _FOR_EVER, priority=Terms.priority)
        bounds = Bounds.of(model.deployment.spec, placement, "cuda", displaces=False)
        record = ReplicaRecord(
            replica, replica, placement.gpus, terms, None, model.deployment.key, bounds=bounds
        )
        self._records[replica], self._model_names[replica] = record, name
        host, most = self._hosts[placement.gpu], self._run.host_memory
        most[host] = max(most.get(host, 0), self._host_memory()[host])
        return record

    def _start(
        self, record: ReplicaRecord, placement: Placement, grant: int | None, *, after: Engine | None = None
    ) -> Engine:
        """Starts a replica's engine. One that comes `after` another is expected to be as busy."""
        model, clock = self._scenario.models[self._model_names[record.name]], self._clock
        device = self._gpus[placement.gpu].device
        engine = self._engines[record.name] = Engine(
            record.name, model, placement.footprint, device, grant, self._hear
        )
        sibling = self._gpus[self._records[after.name].gpus[0]].states[after.name] if after else None
        for gpu in record.gpus:
            self._gpus[gpu].put_replica(
                record, lambda order: clock.after(0.0, lambda: engine.obey(order)), sibling=sibling
            )
        engine.report()
        return engine

    def _stop(self, engine: Engine) -> None:
        name = self._model_names.pop(engine.name)
        del self._engines[engine.name]
        for gpu in self._records.pop(engine.name).gpus:
            self._gpus[gpu].remove_replica(engine.name)
            self._run.changes.append(Change(self._clock.now, gpu, name, State.STOPPED, busy=False))

    def _limit_steps(self) -> None:
        """Tells each engine how short its neighbours need its steps to be, as the fleet does."""
        for name, engine in self._engines.items():
            record = self._records[name]
            states = (state for gpu in record.gpus for state in self._gpus[gpu].states.values())
            neighbours = (state.record.terms for state in states if state.record is not record)
            engine.obey(Patience(record.terms.timeout, step_limit(neighbours)))

    def _hear(self, engine: Engine, report: Report) -> None:
        if (record := self._records.get(engine.name)) is None:
            return
        run, before, state, busy = self._run, engine.reported, report.state, bool(report.demand.requests)
        if before.holdings and (before.state, bool(before.demand.requests)) != (state, busy):
            name = self._model_names[engine.name]
            run.changes += [Change(self._clock.now, gpu, name, state, busy) for gpu in record.gpus]
            run.swaps += state == State.AWAKE and before.state in (State.ASLEEP, State.LOADING)
            run.pauses += busy and before.state == State.AWAKE != state
            run.restarts += before.state != state == State.LOADING and report.loaded
        for gpu in record.gpus:
            self._gpus[gpu].hear(engine.name, report)

    # Requests.

    def _expect(self, requests: Iterator[Request]) -> None:
        """Schedules only the next request, so that nothing in the run can know of later ones."""
        if request := next(requests, None):
            self._clock.at(request.time, lambda: self._arrive(request, requests))

    def _arrive(self, request: Request, later: Iterator[Request]) -> None:
        name, time, prompt, final = (
            request.model,
            request.time,
            request.prompt,
            request.prompt + request.output,
        )
        # Like the gateway, this takes the most awake replica, and among equals the least busy.
        engine = min(self._routes[name], key=lambda each: (speed(each.state), len(each.batch)), default=None)
        if engine is None or final > engine.footprint.max_model_len:
            self._run.refused[name] += 1
        else:
            job = Job(name, time, prompt, final, engine.footprint.max_model_len, length=prompt, served=time)
            self._run.jobs.append(job)
            self._gpus[self._records[engine.name].gpus[0]].submit(engine, job)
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
            before = mover.move
            residents = {
                name: [self._resident(state.record, name) for state in gpu.states.values()]
                for name, gpu in self._gpus.items()
            }
            deployed = self._scenario.models.values()
            models = {model.deployment.key: (model.deployment, model.size) for model in deployed}
            move = mover.review(self._loads(residents), models, now)
            if move and before is None and self._records.keys() == self._serving_replicas():
                self._move(move)
        busy = any(engine.batch for route in self._routes.values() for engine in route)
        # The reviews end in a lull, and the next request starts them again.
        self._reviewing = (missed or busy or mover.move is not None) and self._clock.has_events
        if self._reviewing:
            self._clock.after(REVIEW_SECONDS, self._review)

    def _serving_replicas(self) -> set[str]:
        """The replicas that take requests. There are others for as long as an earlier move drags on."""
        return {engine.name for route in self._routes.values() for engine in route}

    def _move(self, move: Move) -> None:
        name = self._model_names[move.replica]
        old, record = self._engines[move.replica], self._record(name, move.to)
        self._run.moves += 1

        def start() -> None:
            self._hand_over(old, self._start(record, move.to, None, after=old))
            self._limit_steps()

        self._clock.after(self._scenario.costs.pod_start, start)

    def _hand_over(self, old: Engine, new: Engine) -> None:
        """Once the new replica is ready it gets the new requests, and the old one ends with its last."""
        route = self._routes[self._model_names[new.name]]
        if new.loaded and old in route:
            route[route.index(old)] = new
        if new.loaded and not old.batch:
            self._stop(old)
            self._limit_steps()
        else:
            self._clock.after(_MOVE_CHECK_SECONDS, lambda: self._hand_over(old, new))

    # What placement sees.

    def _loads(self, residents: Mapping[str, list[Resident]]) -> list[GpuLoad]:
        costs, taken = self._scenario.costs, self._host_memory()
        return [
            GpuLoad(
                gpu,
                "cuda",
                costs.gpu_memory,
                {},
                tuple(residents[gpu]),
                host,
                None if costs.host_memory is None else costs.host_memory - taken[host],
            )
            for gpu, host in self._hosts.items()
        ]

    def _host_memory(self) -> Counter[str]:
        taken = Counter[str]()
        for record in self._records.values():
            taken[self._hosts[record.gpus[0]]] += record.bounds.host_memory
        return taken

    def _resident(self, record: ReplicaRecord, gpu: str) -> Resident:
        return Resident(
            model=record.model,
            floor=record.bounds.floor,
            always_awake=record.terms.always_awake,
            name=record.name,
            overhead=record.bounds.overhead,
            usage=self._gpus[gpu].usage(record.name),
            multi_gpu=len(record.gpus) > 1,
            usual=record.bounds.usual,
        )
