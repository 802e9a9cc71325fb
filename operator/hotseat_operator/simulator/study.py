"""The runs that answer one command: the policy's, its baselines', and a search for the fewest GPUs."""

import math
import multiprocessing
import signal
from dataclasses import dataclass
from functools import partial

from hotseat_operator.simulator.cluster import Unplaced
from hotseat_operator.simulator.outcome import Outcome, fewest_gpus, outcome
from hotseat_operator.simulator.replay import Policy, Run, Scenario, replay

_MOST_GPUS = 1000
# A shorter trace is replayed before another process could have started.
_MANY_REQUESTS = 3000


@dataclass(frozen=True)
class Search:
    target: float
    # The fewest GPUs that meet the target. None if even GPUs of its own for each replica fall short.
    gpus: int | None
    # The share of requests within maxWait, for each count that was tried. It is 0 if a model was not placed.
    tried: dict[int, float]


@dataclass(frozen=True)
class Study:
    scenario: Scenario
    run: Run
    # The outcome of Hotseat's policy comes first, and then those of the baselines.
    outcomes: list[Outcome]
    search: Search | None

    @classmethod
    def of(cls, scenario: Scenario, gpus: int | None, target: float | None, *, baselines: bool) -> "Study":
        """Runs the study on `gpus` GPUs or, if that is None, on the fewest that meet `target`."""
        runs: dict[int, Run] = {}
        shares: dict[int, float] = {}

        def share(count: int) -> float:
            try:
                runs[count] = replay(scenario, count)
            except Unplaced:
                shares[count] = 0.0
            else:
                shares[count] = outcome(scenario, runs[count]).within_max_wait
            return shares[count]

        search, most = None, _most_gpus(scenario)
        if target is not None:
            # Far too few GPUs take the longest to simulate, so the search starts where all workers fit.
            overhead = sum(model.size.cuda.overhead for model in scenario.models.values())
            guess = gpus or math.ceil(2 * overhead / scenario.costs.gpu_memory)
            fewest = fewest_gpus(lambda count: share(count) >= target, guess, most)
            search = Search(target, fewest, dict(sorted(shares.items())))
        count = gpus or (search and search.gpus) or most
        policies = list(Policy) if baselines else [Policy.HOTSEAT]
        done = [runs[count]] if count in runs else []
        done += _replay_each(scenario, count, policies[len(done) :])
        return cls(scenario, done[0], [outcome(scenario, each) for each in done], search)


def _replay_each(scenario: Scenario, gpus: int, policies: list[Policy]) -> list[Run]:
    """Replays a long trace under each policy at once, in processes that leave Ctrl-C to this one."""
    run = partial(replay, scenario, gpus)
    if len(policies) < 2 or len(scenario.requests) < _MANY_REQUESTS:
        return list(map(run, policies))
    context = multiprocessing.get_context("spawn")
    with context.Pool(len(policies), signal.signal, (signal.SIGINT, signal.SIG_IGN)) as pool:
        return pool.map(run, policies, chunksize=1)


def _most_gpus(scenario: Scenario) -> int:
    """More GPUs than these cannot help: each replica has its own, or a host if hosts may be short."""
    costs, specs = scenario.costs, [model.deployment.spec for model in scenario.models.values()]
    if costs.host_memory is None and all(spec.gpu.count == 1 for spec in specs):
        most = sum(spec.replicas for spec in specs)
    else:
        most = sum(spec.replicas for spec in specs) * costs.gpus_per_host
    return min(max(most, 1), _MOST_GPUS)
