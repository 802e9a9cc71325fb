"""Runs clients and batches against `hotseat up` while it is harmed, and compares every answer."""

import contextlib
import itertools
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import psutil
import yaml

from tests.chaos.cases import (
    CASES,
    MODELS,
    answer,
    api_of,
    batch_answers,
    batch_cases,
    check_that_answers_differ,
    same,
    write_models,
)
from tests.chaos.faults import Chaos
from tests.operator.resources import manifest
from tests.processes import anonymous_memory, gone, serving, wait_for
from tests.sabotage import Sabotage

# Each model has this many clients.
CLIENTS = 4
# One front is never ended, so that a leak in a front has the whole run to show.
SPARED = "c"
FLAT_BYTES = 16 * 2**20
LONGEST_SECONDS = 3600


@dataclass
class Outcome:
    clients: int
    requests: int = 0
    apis: Counter = field(default_factory=Counter)
    batch_lines: int = 0
    lost: list[str] = field(default_factory=list)
    wrong: list[str] = field(default_factory=list)
    faults: Counter = field(default_factory=Counter)
    turns: int = 0
    # For `hotseat up` and the spared front: before and after.
    memory: dict[str, list[int]] = field(default_factory=dict)
    open_files: dict[str, list[int]] = field(default_factory=dict)
    left_behind: bool = False

    @property
    def passed(self):
        flat = all(after - before < FLAT_BYTES for before, after in self.memory.values())
        closed = all(after - before <= 2 * self.clients for before, after in self.open_files.values())
        return flat and closed and not (self.lost or self.wrong or self.left_behind)


def run(folder, *, requests, faults, seed, models=MODELS):
    specs = write_models(folder)
    manifests = [manifest(name, sharing={"maxWait": "300ms"}, **specs[name]) for name in models]
    (folder / "models.yaml").write_text(yaml.safe_dump_all(manifests))
    arguments = ["up", "-f", folder / "models.yaml", "--device=cpu:9Mi", "--device=cpu:9Mi"]
    sabotage = Sabotage(folder)
    with serving(folder, "hotseat", *arguments, OMP_NUM_THREADS="1", **sabotage.environment) as up:
        up.wait_until(lambda: f"Ready: {', '.join(models)}." in up.log.read_text())
        outcome = _storm(up, Chaos(up, sabotage), models, requests, faults, random.Random(seed))
        processes = up.descendants()
        up.process.terminate()
        up.process.wait(60)
        kept = {path.name for path in (folder / "state").iterdir()}
        outcome.left_behind = not gone(processes) or kept != {"format", "store"}
        up.log.write_text("" if outcome.passed else up.log.read_text())
        return outcome


def _storm(up, chaos, models, requests, faults, chance):
    outcome, api = Outcome(CLIENTS * len(models)), up.api.with_options(timeout=300)
    lock, calm_again, deadline = threading.Lock(), threading.Event(), time.monotonic() + LONGEST_SECONDS
    watched = {"hotseat up": psutil.Process(up.process.pid)}
    watched |= {f"front of {SPARED}": chaos.front(SPARED)} if SPARED in models else {}
    cases = list(itertools.product(models, range(CASES)))

    def measure():
        for name, process in watched.items():
            outcome.memory.setdefault(name, []).append(anonymous_memory(process))
            outcome.open_files.setdefault(name, []).append(process.num_fds())

    def client(model, chance):
        # Each keeps to one model, so that a model in trouble does not draw all the load off the others.
        while (outcome.requests < requests or not calm_again.is_set()) and time.monotonic() < deadline:
            case = model, chance.randrange(CASES)
            try:
                if not same(answer(api, *case, stream=chance.random() < 0.75), expected[case]):
                    outcome.wrong.append(str(case))
            except Exception as error:
                outcome.lost.append(f"{case}: {error!r}")
            with lock:
                outcome.requests += 1
                outcome.apis[api_of(*case)] += 1

    def batches():
        lines = batch_cases(models)
        while not calm_again.is_set():
            try:
                answers = zip(lines, batch_answers(api, lines), strict=True)
                outcome.wrong += [
                    f"{case} in a batch" for case, own in answers if not same(own, expected[case])
                ]
            except Exception as error:
                outcome.lost.append(f"a batch: {error!r}")
            outcome.batch_lines += len(lines)

    with ThreadPoolExecutor(outcome.clients + 1) as pool:
        # What a first batch loads is in memory before that is measured.
        first_batch = pool.submit(batch_answers, api, batch_cases(models)[:1])
        expected = dict(zip(cases, pool.map(lambda case: answer(api, *case), cases), strict=True))
        check_that_answers_differ(api, models, expected)
        first_batch.result()
        measure()
        homes = {model: chaos.replica(model)["gpus"] for model in models}
        sharing = [model for model in models if list(homes.values()).count(homes[model]) > 1]
        clients = [pool.submit(client, model, random.Random(chance.random())) for model in models * CLIENTS]
        clients.append(pool.submit(batches))
        plan = list(itertools.islice(itertools.cycle(Chaos.FAULTS), faults))
        chance.shuffle(plan)
        try:
            for kind in plan:
                candidates = sharing if kind == "kill_mid_swap" else models
                model = chance.choice([each for each in candidates if each != SPARED or "front" not in kind])
                chaos.wait_until_serving(model)
                time.sleep(chance.uniform(0.2, 1))
                with contextlib.suppress(psutil.NoSuchProcess):
                    harmed = getattr(chaos, kind)(model)
                    wait_for(lambda harmed=harmed: gone([harmed]))
                outcome.faults[kind] += 1
        finally:
            calm_again.set()
        for each in clients:
            each.result()
    measure()
    outcome.turns = sum(gpu["transitions"] for gpu in chaos.status()["gpus"])
    return outcome
