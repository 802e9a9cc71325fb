"""One model under load over HTTP: streams that decode greedily or sample, and long prompts."""

import json
import random
import statistics
import string
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.gpu_serving.baseline import Transformers
from benchmarks.gpu_serving.floors import Floors
from benchmarks.gpu_serving.plan import Plan
from benchmarks.gpu_serving.report import Report
from benchmarks.gpu_serving.served import Served, check_engines, serve
from hotseat_operator.bench.client import GREEDY, Sampling

# The second is what Llama 3.1 asks for by default.
_SAMPLINGS = {"greedy": GREEDY, "top-p": Sampling(temperature=0.6, top_p=0.9)}
_PREFILL_ROUNDS, _WARM_UP_TOKENS = 3, 4


@dataclass(frozen=True)
class _Wave:
    """Requests that are sent at once."""

    streams: int
    sampling: str

    @property
    def step(self) -> str:
        return f"time per output token, {self.streams} at once, {self.sampling}"

    @property
    def rate(self) -> str:
        return f"output rate, {self.streams} at once, {self.sampling}"


def _prefill(length: int) -> str:
    return f"first token, prompt of {length}"


def measure(plan: Plan, model: Path, report: Report) -> None:
    loads = plan.loads
    waves = [_Wave(streams, sampling) for streams in loads.streams for sampling in _SAMPLINGS]
    report.note(promptTokens=loads.prompt, answerTokens=loads.answer)
    with serve(plan, model, ["a"], report) as served:
        # A small GPU lowers the longest request.
        prefills = [length for length in loads.prefills if length < served.models()["a"]["maxModelLen"]]
        _time_hotseat(served, plan, waves, prefills, report)
        check_engines(served, plan, report)

    floors = Floors.measured(plan)
    report.note(rates=floors.rates())
    for wave in waves:
        step = floors.decode(wave.streams, loads.prompt + loads.answer // 2)
        whole = floors.prefill(wave.streams, loads.prompt) + (loads.answer - 1) * step
        report.put(wave.step, floor=step)
        report.put(wave.rate, "tokens/s", floor=wave.streams * loads.answer / whole)
    for length in prefills:
        report.put(_prefill(length), floor=floors.prefill(1, length))

    _time_transformers(Transformers(plan, model), plan, waves, prefills, report)


def _time_hotseat(
    served: Served, plan: Plan, waves: list[_Wave], prefills: list[int], report: Report
) -> None:
    loads, chance = plan.loads, random.Random(0)

    def send(count: int, streams: int, prompt: int, answer: int, sampling: Sampling = GREEDY) -> Any:
        """No two prompts are alike, so the prefix cache has none."""
        lines = (json.dumps("".join(chance.choices(string.ascii_letters, k=prompt))) for _ in range(count))
        flags = ["--completions", "--prompts=-", "-c", streams, "--max-tokens", answer, "--ignore-eos"]
        if sampling.temperature:
            flags += ["--temperature", sampling.temperature, "--top-p", sampling.top_p]
        result = served.bench("serve", *flags, prompts="\n".join(lines))
        counted, expected = (result["promptTokens"], result["outputTokens"]), (count * prompt, count * answer)
        report.require(counted == expected, f"a load read and made {counted} tokens, and not {expected}")
        return result

    send(max(loads.streams), max(loads.streams), loads.prompt, _WARM_UP_TOKENS, _SAMPLINGS["top-p"])
    for wave in waves:
        with report.step(wave.rate):
            result = send(wave.streams, wave.streams, loads.prompt, loads.answer, _SAMPLINGS[wave.sampling])
            report.put(wave.step, hotseat=result["tpotSeconds"]["p50"])
            report.put(wave.rate, "tokens/s", hotseat=result["outputTokensPerSecond"])
    for length in prefills:
        with report.step(_prefill(length)):
            report.put(_prefill(length), hotseat=send(_PREFILL_ROUNDS, 1, length, 1)["ttftSeconds"]["p50"])


def _time_transformers(
    baseline: Transformers, plan: Plan, waves: list[_Wave], prefills: list[int], report: Report
) -> None:
    loads = plan.loads
    for wave in waves:
        with report.step(f"transformers, {wave.rate}"):
            _, first, whole = (
                baseline.generate(wave.streams, loads.prompt, answer, _SAMPLINGS[wave.sampling])
                for answer in (_WARM_UP_TOKENS, 1, loads.answer)
            )
            report.put(wave.step, transformers=(whole - first) / (loads.answer - 1))
            report.put(wave.rate, "tokens/s", transformers=wave.streams * loads.answer / whole)
    for length in prefills:
        with report.step(f"transformers, {_prefill(length)}"):
            times = [baseline.generate(1, length, 1) for _ in range(_PREFILL_ROUNDS)]
            report.put(_prefill(length), transformers=statistics.median(times))
