"""Copies of one model under `hotseat up`, and what their engines say of themselves."""

import contextlib
import json
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import yaml

from benchmarks.gpu_serving.plan import Plan
from benchmarks.gpu_serving.report import Report
from hotseat_operator.policy.lifecycle.status import UNDER_WAY
from tests.operator.resources import manifest
from tests.processes import Server, gone, run, serving, total, wait_for, workers_of

_START_SECONDS = 360
# Time enough for an engine to start another worker. After that, waiting would only use up the GPU's time.
_STALLED_SECONDS = 45


class Served:
    def __init__(self, up: Server) -> None:
        self.up = up

    def models(self) -> dict[str, Any]:
        return {model["name"]: model for model in json.loads(self.up.http("/status")[1])["models"]}

    def metric(self, name: str, **labels: str) -> float:
        """The sum over all engines."""
        found = 0.0
        for model in self.models().values():
            with urllib.request.urlopen(f"{model['replicas'][0]['url']}/metrics", timeout=60) as answer:
                found += total(answer.read().decode(), name, **labels)
        return found

    def worker(self, model: str) -> psutil.Process:
        (worker,) = workers_of(self.up.descendants(f"--served-model-name={model}")[0].pid)
        return worker

    def bench(self, *flags: object, prompts: str | None = None) -> Any:
        done = run("hotseat", "bench", *flags, "--url", self.up.url, "-o", "json", input=prompts)
        if done.returncode:
            raise RuntimeError(done.stderr)
        return json.loads(done.stdout)

    def wait_until_ready(self) -> None:
        began = moving_at = time.monotonic()
        shown = ""

        def ready() -> bool:
            nonlocal shown, moving_at
            if self.up.process.poll() is not None:
                raise RuntimeError(f"hotseat up ended: {self.up.log.read_text()}")
            models = self.models()
            news = "; ".join(f"{name}: {each['reason']}, {each['message']}" for name, each in models.items())
            if news != shown:
                shown = news
                print(f"after {time.monotonic() - began:.0f} s, {news}", flush=True)
            if all(each["ready"] or each["reason"] in UNDER_WAY for each in models.values()):
                moving_at = time.monotonic()
            elif time.monotonic() - moving_at > _STALLED_SECONDS:
                raise RuntimeError(f"a model does not start. {news}")
            return all(each["ready"] for each in models.values())

        wait_for(ready, seconds=_START_SECONDS)


def check_engines(served: Served, plan: Plan, report: Report, *, killed: int = 0) -> None:
    """A GPU's worker that lacks Triton's kernels or its graphs, for whatever reason, is degraded."""
    degraded = served.metric("hotseat_degraded")
    reasons = "; ".join(dict.fromkeys(model["message"] for model in served.models().values()))
    report.note(degraded=reasons if degraded else None)
    report.require(not (plan.on_gpu and degraded), f"not on Triton's kernels and CUDA graphs: {reasons}")
    deaths = served.metric("hotseat_worker_deaths_total")
    report.require(deaths <= killed, "a worker died that nobody had killed; the log has the cause")


@contextlib.contextmanager
def serve(plan: Plan, model: Path, names: list[str], report: Report) -> Iterator[Served]:
    """Every setting is the default, but that two models do not fit on the device together."""
    fields = {"model": str(model), "gpu": {"minMemory": plan.exclusive_grant} if len(names) > 1 else {}}
    device = plan.device if plan.on_gpu else f"cpu:{plan.capacity}"
    with tempfile.TemporaryDirectory() as scratch:
        file, began = Path(scratch, "models.yaml"), time.monotonic()
        file.write_text(yaml.safe_dump_all(manifest(name, **fields) for name in names))
        with serving(Path(scratch), "hotseat", "up", "-f", file, f"--device={device}") as up:
            served = Served(up)
            served.wait_until_ready()
            lengths = [each["maxModelLen"] for each in served.models().values()]
            report.note(startSeconds=time.monotonic() - began, maxModelLen=min(lengths))
            check_engines(served, plan, report)
            yield served
            workers = up.workers
    # Their memory is free only when they have ended.
    wait_for(lambda: gone(workers))
