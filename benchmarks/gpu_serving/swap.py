"""Two models that take turns on the device: the switch over HTTP, and the pause after a worker is killed."""

import itertools
import statistics
import time
from pathlib import Path

from benchmarks.gpu_serving.baseline import Transformers
from benchmarks.gpu_serving.floors import Floors
from benchmarks.gpu_serving.plan import Plan
from benchmarks.gpu_serving.report import Report
from benchmarks.gpu_serving.served import Served, check_engines, serve
from tests.asking import ask

_NAMES = ["a", "b"]
_SWITCH, _SLOWEST, _WARM = "switch, p50", "switch, p99", "first token with no switch, p50"
_PAUSE = "pause after a killed worker"
_KILLED_AT, _STREAMED = 5, 400


def measure(plan: Plan, model: Path, report: Report) -> None:
    with serve(plan, model, _NAMES, report) as served:
        moved, prompt = _time_switches(served, plan, report)
        check_engines(served, plan, report)
        with report.step(_PAUSE):
            _time_restart(served, report)
            check_engines(served, plan, report, killed=1)

    floors = Floors.measured(plan)
    report.note(rates=floors.rates())
    first_token = floors.prefill(1, prompt)
    for name in (_SWITCH, _SLOWEST):
        report.put(name, floor=floors.copy(moved) + first_token)
    report.put(_WARM, floor=first_token)
    report.put(_PAUSE, floor=floors.copy(plan.footprint.weights) + first_token)

    baseline = Transformers(plan, model)
    report.put(_WARM, transformers=statistics.median(baseline.generate(1, prompt, 1) for _ in range(5)))
    reloads = [baseline.switch(prompt) for _ in range(plan.loads.reloads)]
    report.put(_SWITCH, transformers=statistics.median(reloads))
    report.put(_SLOWEST, transformers=max(reloads))
    # It has no restart of its own, and any would have to load the model again.
    report.put(_PAUSE, transformers=statistics.median(reloads))


def _time_switches(served: Served, plan: Plan, report: Report) -> tuple[float, int]:
    """The bytes that a switch copied, and its prompt's tokens."""

    def greedy_answers() -> list[object]:
        # The prompt is shorter than a block, so no prefix cache changes how it is computed.
        return [ask(served.up.api, 0, model=name, tokens=8) for name in _NAMES]

    def copied() -> float:
        return served.metric("hotseat_copied_bytes_total", kind="weights")

    answers, before = greedy_answers(), copied()
    swap = served.bench("swap", "--rounds", plan.loads.switches)
    # Its untimed first request to each model is a switch too.
    moved = (copied() - before) / (swap["rounds"] + len(_NAMES))
    report.put(_SWITCH, hotseat=swap["switchSeconds"]["p50"])
    report.put(_SLOWEST, hotseat=swap["switchSeconds"]["p99"])
    report.put(_WARM, hotseat=swap["warmSeconds"]["p50"])
    replicas = [model["replicas"][0] for model in served.models().values()]
    report.note(
        switchSamples=swap["samples"],
        promptTokens=swap["promptTokens"],
        copiedBytesPerSwitch=moved,
        grantBytes=[replica["grantBytes"] for replica in replicas],
    )
    states = sorted(replica["state"] for replica in replicas)
    report.require(states == ["Asleep", "Awake"], f"after a switch the models are {' and '.join(states)}")
    report.require(moved > plan.footprint.weights / 2, "a switch copied less than half of the weights")
    report.require(greedy_answers() == answers, "a model answers otherwise after the switches than before")
    return moved, swap["promptTokens"]


def _time_restart(served: Served, report: Report) -> None:
    worker, arrivals = served.worker(_NAMES[-1]), []

    def kill_once(count: int) -> None:
        arrivals.append(time.monotonic())
        if count == _KILLED_AT:
            worker.kill()

    answer = ask(served.up.api, 0, model=_NAMES[-1], tokens=_STREAMED, on_chunk=kill_once)
    report.put(_PAUSE, hotseat=max(after - before for before, after in itertools.pairwise(arrivals)))
    made = answer.completion_tokens
    report.require(made == _STREAMED, f"after a killed worker a stream had {made} of {_STREAMED} tokens")
