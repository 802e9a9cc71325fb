"""One run of a trace: places the models, sends in the requests, and carries out the moves."""

import enum
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from hotseat_engine.contract import ModelSize, Problem
from hotseat_operator.api.fields import API_VERSION
from hotseat_operator.api.model_deployment import ModelDeployment
from hotseat_operator.policy.placement.choice import place
from hotseat_operator.policy.placement.gpu_load import GpuLoad, Resident
from hotseat_operator.policy.placement.rebalance import REVIEW_SECONDS, Move, rebalance
from hotseat_operator.policy.terms import Terms
from hotseat_operator.simulator.batch import Job
from hotseat_operator.simulator.clock import Clock
from hotseat_operator.simulator.costs import Costs
from hotseat_operator.simulator.engine import Engine
from hotseat_operator.simulator.gpu import Change, Gpu, InOrderGpu
from hotseat_operator.simulator.trace import Request, Unusable
from hotseat_shared.sizes import format_size

# This is longer than any trace. With this maxWait no waiter is ever due, so the policy pauses nobody.
_FOR_EVER = 1e10
_MOVE_CHECK_SECONDS = 1.0


class Policy(enum.StrEnum):
    HOTSEAT = "hotseat"
    EVICT_ONLY_IDLE = "evict-only-idle"
    FIRST_COME_FIRST_SERVED = "first-come-first-served"


@dataclass(frozen=True)
class Scenario:
    # The requests are in order of time.
    requests: list[Request]
    costs: Costs = field(default_factory=Costs)
    terms: Terms = field(default_factory=Terms)
    # The terms of the models that differ from `terms`.
    own_terms: Mapping[str, Terms] = field(default_factory=dict)
    moves: bool = True

    @cached_property
    def models(self) -> set[str]:
        return {request.model for request in self.requests}

    def terms_of(self, model: str) -> Terms:
        return self.own_terms.get(model, self.terms)


@dataclass(frozen=True)
class Run:
    policy: Policy
    gpus: int
    # The jobs are in the order of the requests.
    jobs: list[Job]
    changes: list[Change]
    swaps: int
    pauses: int
    restarts: int
    moves: int


def replay(scenario: Scenario, gpus: int, policy: Policy = Policy.HOTSEAT) -> Run:
    return _Pool(scenario, gpus, policy).run()


class _Pool:
    """Owns the GPUs and the clock of one run. It stands in for the gateway and the controllers."""

    def __init__(self, scenario: Scenario, gpus: int, policy: Policy) -> None:
        self._scenario = scenario
        self._policy = policy
        self._clock = clock = Clock()
        self._changes: list[Change] = []
        kind = InOrderGpu if policy == Policy.FIRST_COME_FIRST_SERVED else Gpu
        names = [f"gpu-{index:0{len(str(gpus - 1))}}" for index in range(gpus)]
        self._gpus = {name: kind(name, clock, scenario.costs, self._changes) for name in names}
        self._jobs: list[Job] = []
        # These two go by a made-up resource's key, since a trace's names need not be legal in Kubernetes.
        self._models: dict[str, tuple[ModelDeployment, ModelSize]] = {}
        self._names: dict[str, str] = {}
        # By the trace's names: each model's key, and where its new requests go.
        self._keys: dict[str, str] = {}
        self._routes: dict[str, tuple[Gpu, Engine]] = {}
        self._moves = 0
        self._moved_at = -math.inf
        self._reviewing = False

    def run(self) -> Run:
        self._deploy()
        self._expect(iter(self._scenario.requests))
        self._clock.run()
        gpus = self._gpus.values()
        return Run(
            self._policy,
            len(gpus),
            self._jobs,
            self._changes,
            swaps=sum(gpu.swaps for gpu in gpus),
            pauses=sum(gpu.pauses for gpu in gpus),
            restarts=sum(gpu.restarts for gpu in gpus),
            moves=self._moves,
        )

    def _deploy(self) -> None:
        """Places the models in the order of their names, knowing only what their manifests would say."""
        costs, longest = self._scenario.costs, dict[str, int]()
        for request in self._scenario.requests:
            longest[request.model] = max(longest.get(request.model, 0), request.prompt + request.output)
        loads = {load.name: load for load in self._loads()}
        for index, name in enumerate(sorted(longest)):
            footprint = costs.footprint(longest[name])
            model = _resource(f"m{index}", footprint.max_model_len)
            size = ModelSize("simulated", "auto", None, footprint, footprint)
            placement = place(model, size, list(loads.values()))
            if isinstance(placement, Problem):
                raise Unusable(
                    f"model {name} needs {format_size(footprint.minimum)} on a GPU, with KV for "
                    f"{footprint.max_model_len:,} tokens; a GPU has {format_size(costs.gpu_memory)}. "
                    "Raise --gpu-memory, or lower --weights, --min-kv or --kv-per-token."
                )
            self._models[model.key], self._names[model.key], self._keys[name] = (model, size), name, model.key
            gpu, load = self._gpus[placement.gpu], loads[placement.gpu]
            engine = gpu.add(model.key, name, footprint, self._terms(name))
            self._routes[name] = gpu, engine
            loads[gpu.name] = replace(load, residents=(*load.residents, self._resident(gpu, engine)))

    def _terms(self, model: str) -> Terms:
        if self._policy == Policy.HOTSEAT:
            return self._scenario.terms_of(model)
        return Terms(max_wait=_FOR_EVER, timeout=2 * _FOR_EVER)

    def _expect(self, requests: Iterator[Request]) -> None:
        """Schedules only the next request, so that nothing in the run can know of later ones."""
        if request := next(requests, None):
            self._clock.at(request.time, lambda: self._arrive(request, requests))

    def _arrive(self, request: Request, later: Iterator[Request]) -> None:
        job = Job(request.model, request.time, request.prompt, request.prompt + request.output, request.time)
        self._jobs.append(job)
        gpu, engine = self._routes[request.model]
        gpu.submit(engine, job)
        self._expect(later)
        if self._scenario.moves and self._policy == Policy.HOTSEAT and not self._reviewing:
            self._reviewing = True
            self._clock.after(REVIEW_SECONDS, self._review)

    def _review(self) -> None:
        now = self._clock.now
        # Without a miss there is no move, and looking for one first saves building the loads.
        missed = any(each.history.misses(now) for gpu in self._gpus.values() for each in gpu.states.values())
        if missed and (move := rebalance(self._loads(), self._models, max(now - self._moved_at, 0.0))):
            self._moves, self._moved_at = self._moves + 1, math.inf
            self._clock.after(self._scenario.costs.pod_start, lambda: self._start(move))
        self._reviewing = missed or any(engine.batch for _, engine in self._routes.values())
        if self._reviewing:
            self._clock.after(REVIEW_SECONDS, self._review)

    def _start(self, move: Move) -> None:
        name, gpu = self._names[move.model], self._gpus[move.to.gpu]
        source, old = self._routes[name]
        state = source.states[old.name]
        new = gpu.add(f"{move.model}+{self._moves}", name, move.to.footprint, state.record.terms, after=state)
        self._follow(source, old, gpu, new)

    def _follow(self, source: Gpu, old: Engine, gpu: Gpu, new: Engine) -> None:
        """Once the new replica is ready it gets the new requests, and the old one ends with its last."""
        if new.loaded:
            self._routes[new.model] = gpu, new
        if new.loaded and not old.batch:
            source.remove(old)
            self._moved_at = self._clock.now
        else:
            self._clock.after(_MOVE_CHECK_SECONDS, lambda: self._follow(source, old, gpu, new))

    def _loads(self) -> list[GpuLoad]:
        residents = {
            name: tuple(self._resident(gpu, engine) for engine in gpu.engines.values())
            for name, gpu in self._gpus.items()
        }
        return [
            GpuLoad(name, "cuda", self._scenario.costs.gpu_memory, {}, residents[name]) for name in residents
        ]

    def _resident(self, gpu: Gpu, engine: Engine) -> Resident:
        state, footprint = gpu.states[engine.name], engine.footprint
        return Resident(
            model=self._keys[engine.model],
            floor=footprint.minimum,
            always_awake=state.record.terms.always_awake,
            name=engine.name,
            overhead=footprint.overhead,
            usage=state.history.usage(self._clock.now),
        )


def _resource(name: str, max_model_len: int) -> ModelDeployment:
    return ModelDeployment.model_validate(
        {
            "apiVersion": API_VERSION,
            "kind": "ModelDeployment",
            "metadata": {"name": name},
            "spec": {"model": "simulated", "maxModelLen": min(max(max_model_len, 2), 2**30)},
        }
    )
