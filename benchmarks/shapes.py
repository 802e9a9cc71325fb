"""The policy beside its baselines on each generated trace. All figures are simulated."""

from benchmarks.traces import SHAPES, generate
from hotseat_operator.simulator.costs import Costs
from hotseat_operator.simulator.models import describe
from hotseat_operator.simulator.replay import Policy, Scenario
from hotseat_operator.simulator.study import Study

GPUS = {"bursty": 3, "uniform": 3, "shifting": 3, "long-outputs": 3}


def main():
    print("| Within `maxWait`, and p99 | Requests | GPUs |", " | ".join(Policy), "|")
    print("| --- " * (3 + len(Policy)) + "|")
    for name, gpus in GPUS.items():
        requests = generate(SHAPES[name])
        scenario = Scenario(requests, describe(requests, Costs.gpu_memory))
        outcomes = Study.of(scenario, gpus, None, baselines=True).outcomes
        figures = (f"{each.within_max_wait:.1%}, {each.wait_seconds.p99:.1f} s" for each in outcomes)
        print(f"| {name} | {outcomes[0].requests:,} | {gpus} |", " | ".join(figures), "|")


if __name__ == "__main__":
    main()
