"""The runs that answer one command: the policy's, its baselines', and a search for the fewest GPUs."""

import math
from dataclasses import dataclass

from hotseat_operator.simulator.outcome import Outcome, fewest_gpus, outcome
from hotseat_operator.simulator.replay import Policy, Run, Scenario, replay


@dataclass(frozen=True)
class Search:
    target: float
    # The fewest GPUs that meet the target. None if even one GPU for each model falls short.
    gpus: int | None
    # The share of requests within maxWait, for each count that was tried.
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
            runs[count] = replay(scenario, count)
            shares[count] = outcome(scenario, runs[count]).within_max_wait
            return shares[count]

        search, models = None, len(scenario.models)
        if target is not None:
            # Far too few GPUs take the longest to simulate, so the search starts where all workers fit.
            costs = scenario.costs
            guess = gpus or math.ceil(3 * models * costs.context / costs.gpu_memory)
            fewest = fewest_gpus(lambda count: share(count) >= target, guess, models)
            search = Search(target, fewest, dict(sorted(shares.items())))
        count = gpus or (search and search.gpus) or models
        run = runs.get(count) or replay(scenario, count)
        others = [replay(scenario, count, each) for each in Policy if baselines and each != run.policy]
        return cls(scenario, run, [outcome(scenario, each) for each in (run, *others)], search)
