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
    WEIGHTS,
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
from tests.standins import graphs

# One front is never ended, so that a leak in a front has the whole run to show.
SPARED = "c"
# One model has a stand-in for CUDA graphs, so that faults and pauses also find two steps in flight.
RUNS_AHEAD = "a"
# A front's end takes its model away for half a minute on two busy cores, so workers are harmed more often.
MIX = [*Chaos.FAULTS, *[kind for kind in Chaos.FAULTS if "front" not in kind] * 3]
FLAT_BYTES = 16 * 2**20
LONGEST_SECONDS = 4 * 3600
# Memory is measured this many times after the start, at even numbers of requests.
MEASURES = 10
# A client gives up after this long. Faults without a break could keep any model down for longer, so a model
# is left alone while one of its requests has been open for a third of that.
TIMEOUT_SECONDS = 300


@dataclass(frozen=True)
class Plan:
    requests: int
    faults: int
    seed: int = 0
    # Each model has this many clients.
    clients: int = 4
    # This many faults may be under way at once, each in another model.
    at_once: int = 1
    # A batch's completion window. The faults leave each model only a part of it.
    batch_seconds: int = 300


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
    steps_ahead: int = 0
    # For `hotseat up` and the spared front, from the start to the end.
    memory: dict[str, list[int]] = field(default_factory=dict)
    open_files: dict[str, list[int]] = field(default_factory=dict)
    left_behind: bool = False

    def so_far(self):
        counts = self.requests, self.faults.total(), len(self.lost), len(self.wrong)
        return "{} requests, {} faults, {} lost, {} wrong".format(*counts)

    @property
    def passed(self):
        flat = all(sizes[-1] - sizes[0] < FLAT_BYTES for sizes in self.memory.values())
        closed = all(counts[-1] - counts[0] <= 2 * self.clients for counts in self.open_files.values())
        return flat and closed and not (self.lost or self.wrong or self.left_behind)


def run(folder, plan, models=MODELS):
    specs = write_models(folder)
    manifests = [manifest(name, sharing={"maxWait": "300ms"}, **specs[name]) for name in models]
    (folder / "models.yaml").write_text(yaml.safe_dump_all(manifests))
    arguments = ["up", "-f", folder / "models.yaml", "--device=cpu:9Mi", "--device=cpu:9Mi"]
    sabotage = Sabotage(folder)
    environment = graphs.environment(sabotage, model=f"{folder / RUNS_AHEAD}/")
    with serving(folder, "hotseat", *arguments, OMP_NUM_THREADS="1", **environment) as up:
        up.wait_until(lambda: f"Ready: {', '.join(models)}." in up.log.read_text())
        outcome = Storm(up, Chaos(up, sabotage), models, plan).run()
        processes = up.descendants()
        up.process.terminate()
        up.process.wait(60)
        kept = {path.name for path in (folder / "state").iterdir()}
        outcome.left_behind = not gone(processes) or kept != {"format", "store"}
        up.log.write_text("" if outcome.passed else up.log.read_text())
        return outcome


class Storm:
    """Threads that ask, that submit batches and that do harm, until the plan's counts are both reached."""

    def __init__(self, up, chaos, models, plan):
        self.chaos, self.models, self.plan = chaos, models, plan
        self.api = up.api.with_options(timeout=TIMEOUT_SECONDS)
        self.outcome = Outcome(plan.clients * len(models))
        self.watched = {"hotseat up": psutil.Process(up.process.pid)}
        self.watched |= {f"front of {SPARED}": chaos.front(SPARED)} if SPARED in models else {}
        self.deadline = time.monotonic() + LONGEST_SECONDS
        self.lock, self.calm_again = threading.Lock(), threading.Event()
        self.expected, self.being_harmed = {}, set()
        # For each client's thread, the model of its open request and when that was sent.
        self.asking = {}

    def run(self):
        plan, chance = self.plan, random.Random(self.plan.seed)
        kinds = list(itertools.islice(itertools.cycle(MIX), plan.faults))
        chance.shuffle(kinds)
        faults = [(kind, random.Random(chance.random())) for kind in kinds]
        with ThreadPoolExecutor(self.outcome.clients + 1) as pool, ThreadPoolExecutor(plan.at_once) as harms:
            self._ask_calmly(pool)
            self._measure()
            clients = [
                pool.submit(self._keep_asking, model, random.Random(chance.random()))
                for model in self.models * plan.clients
            ]
            clients.append(pool.submit(self._keep_batching))
            try:
                for kind in harms.map(self._harm, faults):
                    self.outcome.faults[kind] += 1
            except BaseException:
                self.deadline = 0
                raise
            finally:
                self.calm_again.set()
            for client in clients:
                client.result()
        self._measure()
        self.outcome.turns = sum(gpu["transitions"] for gpu in self.chaos.status()["gpus"])
        self.outcome.steps_ahead = self.chaos.steps_ahead()
        return self.outcome

    def _ask_calmly(self, pool):
        """Learns the right answers. A first batch loads what it needs before memory is measured."""
        cases = list(itertools.product(self.models, range(CASES)))
        first_batch = pool.submit(
            batch_answers, self.api, batch_cases(self.models)[:1], self.plan.batch_seconds
        )
        self.expected = dict(zip(cases, pool.map(lambda case: answer(self.api, *case), cases), strict=True))
        check_that_answers_differ(self.api, self.models, self.expected)
        first_batch.result()

    def _measure(self):
        for name, process in self.watched.items():
            self.outcome.memory.setdefault(name, []).append(anonymous_memory(process))
            self.outcome.open_files.setdefault(name, []).append(process.num_fds())

    def _goes_on(self):
        unfinished = self.outcome.requests < self.plan.requests or not self.calm_again.is_set()
        return unfinished and time.monotonic() < self.deadline

    def _keep_asking(self, model, chance):
        """A client keeps to one model, so that a model in trouble does not draw the load off the others."""
        outcome = self.outcome
        while self._goes_on():
            case = model, chance.choices(range(CASES), WEIGHTS)[0]
            self.asking[threading.get_ident()] = model, time.monotonic()
            try:
                if not same(answer(self.api, *case, stream=chance.random() < 0.75), self.expected[case]):
                    outcome.wrong.append(str(case))
            except Exception as error:
                outcome.lost.append(f"{case}: {error!r}")
            with self.lock:
                outcome.requests += 1
                outcome.apis[api_of(*case)] += 1
                if outcome.requests % max(self.plan.requests // MEASURES, 1) == 0:
                    self._measure()
                    print(outcome.so_far(), flush=True)

    def _keep_batching(self):
        outcome, lines = self.outcome, batch_cases(self.models)
        while self._goes_on():
            try:
                for case, own in zip(
                    lines, batch_answers(self.api, lines, self.plan.batch_seconds), strict=True
                ):
                    if not same(own, self.expected[case]):
                        outcome.wrong.append(f"{case} in a batch")
            except Exception as error:
                outcome.lost.append(f"a batch: {error!r}")
            outcome.batch_lines += len(lines)

    def _harm(self, fault):
        kind, chance = fault
        model = wait_for(lambda: self._claim(self._candidates(kind), chance), TIMEOUT_SECONDS)
        self.chaos.wait_until_serving(model)
        time.sleep(chance.uniform(0.2, 1))
        with contextlib.suppress(psutil.NoSuchProcess):
            harmed = getattr(self.chaos, kind)(model)
            wait_for(lambda: gone([harmed]))
        self.being_harmed.remove(model)
        return kind

    def _candidates(self, kind):
        if "front" in kind:
            unharmed = [each for each in self.models if each not in {SPARED, *self.being_harmed}]
            return list(filter(self.chaos.would_restart_soon, unharmed))
        return self.chaos.sharing() if kind == "kill_mid_swap" else self.models

    def _claim(self, candidates, chance):
        long_ago = time.monotonic() - TIMEOUT_SECONDS / 3
        behind = {model for model, sent in self.asking.copy().values() if sent < long_ago}
        with self.lock:
            if free := [each for each in candidates if each not in self.being_harmed | behind]:
                self.being_harmed.add(model := chance.choice(free))
                return model
        return None
