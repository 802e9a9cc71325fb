"""A trace on few GPUs with default settings: all of it, and each half by time. All figures are simulated."""

import argparse
from pathlib import Path

from hotseat_operator.simulator.costs import Costs
from hotseat_operator.simulator.models import describe
from hotseat_operator.simulator.replay import Scenario
from hotseat_operator.simulator.study import Study
from hotseat_operator.simulator.trace import read_trace


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("gpus", type=int, nargs="*", default=[4, 3, 2])
    given = parser.parse_args()
    requests = read_trace(given.trace.read_bytes())
    scenario, middle = Scenario(requests, describe(requests, Costs.gpu_memory)), requests[-1].time / 2
    print("| GPUs | Within `maxWait` | First half | Second half | Wait, p99 | Wait, most | Worker restarts |")
    print("| --- " * 7 + "|")
    for gpus in given.gpus:
        study = Study.of(scenario, gpus, None, baselines=False)
        halves = [], []
        for job in study.run.jobs:
            halves[job.arrived >= middle].append(job.wait <= scenario.models[job.model].terms.max_wait)
        (whole,), waits = study.outcomes, study.outcomes[0].wait_seconds
        shares = [whole.within_max_wait, *(sum(half) / len(half) for half in halves)]
        cells = [gpus, *(f"{share:.2%}" for share in shares), f"{waits.p99:.1f} s", f"{waits.max:.0f} s"]
        print("|", " | ".join(map(str, [*cells, whole.restarts])), "|", flush=True)


if __name__ == "__main__":
    main()
