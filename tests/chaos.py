"""Requests to six models on two devices, through a seeded run of faults. `make chaos` runs this.

Between them the models are quantized, adapted, windowed and recurrent, and they see, embed and rerank: see
`_specs`.

Every answer must equal the one from a calm run beforehand. The seed fixes which faults and requests there
are, and not how they fall in time.
"""

import argparse
import contextlib
import itertools
import json
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import psutil
import yaml

from tests.adapters import write_tiny_adapter
from tests.asking import ask, ask_about, embed, rerank
from tests.engine.references import save_tiny
from tests.engine.vision_models import picture, save_vision
from tests.models import write_tiny_model
from tests.operator.resources import manifest
from tests.pooling_models import write_embedder, write_reranker
from tests.processes import anonymous_memory, gone, serving, wait_for, workers_of
from tests.quantized import write_tiny_quantized
from tests.sabotage import Sabotage

TEXT_MODELS, OTHER_MODELS = ["a", "b", "c"], ["embedder", "reranker", "vision"]
MODELS = TEXT_MODELS + OTHER_MODELS
# These have more adapters than slots. Whichever two models share a device, one of them is among these.
ADAPTERS = {model: [f"{model}{index}" for index in range(4)] for model in ("a", "b")}
# Each model has this many different requests, and this many clients.
CASES, CLIENTS = 24, 4
# The texts that share a step decide the order of its sums, and so the last bits of their results.
TOLERANCE = 1e-4
# Two models fit on a device while their requests are short. This prompt needs a grant that pauses the other.
LONG_PROMPT = "".join(random.Random(0).choices("abcdefgh ", k=4500))
# One front is never ended, so that a leak in a front has the whole run to show.
SPARED = "c"
FLAT_BYTES = 16 * 2**20
LONGEST_SECONDS = 3600


@dataclass
class Outcome:
    clients: int
    requests: int = 0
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


class Chaos:
    """Each method in `FAULTS` does its harm to a model, and returns the process that it has harmed."""

    FAULTS = ("kill_worker", "stop_worker", "kill_front", "kill_mid_swap", "kill_mid_load", "stop_front")

    def __init__(self, up, sabotage):
        self.up = up
        self.sabotage = sabotage

    def status(self):
        return json.loads(self.up.http("/status")[1])

    def replica(self, model):
        return next(each for each in self.status()["models"] if each["name"] == model)["replicas"][0]

    def front(self, model):
        return wait_for(lambda: self.up.descendants(f"--served-model-name={model}"))[0]

    def worker(self, model, other_than=None):
        def workers():
            with contextlib.suppress(psutil.NoSuchProcess):
                return [each for each in workers_of(self.front(model).pid) if each != other_than]

        return wait_for(workers)[0]

    def wait_until_serving(self, model):
        wait_for(lambda: (replica := self.replica(model))["state"] == "Awake" and replica["requests"])

    def kill_worker(self, model):
        (worker := self.worker(model)).kill()
        return worker

    def stop_worker(self, model):
        (worker := self.worker(model)).suspend()
        return worker

    def kill_front(self, model):
        (front := self.front(model)).kill()
        return front

    def stop_front(self, model):
        (front := self.front(model)).suspend()
        return front

    def kill_mid_swap(self, model):
        """The worker is held still until it owes the confirmation of a shrink, and is killed then."""
        name, worker = self.replica(model)["pod"], self.stop_worker(model)

        def owes():
            status = self.status()
            booked = {each["replica"]: each["bytes"] for gpu in status["gpus"] for each in gpu["bookings"]}
            granted = {
                each["pod"]: each["grantBytes"] for model in status["models"] for each in model["replicas"]
            }
            return booked[name] > granted[name] or gone([worker])

        wait_for(owes)
        worker.kill()
        return worker

    def kill_mid_load(self, model):
        """A load is over too soon to be hit by chance, so this one is drawn out."""
        self.sabotage.plan({"when": "start", "sleep": 1})
        successor = self.worker(model, other_than=self.kill_worker(model))
        self.sabotage.plan()
        successor.kill()
        return successor


def _specs(folder):
    """Writes the checkpoints. In each text model a token has 1Ki of KV that lasts as long as its request."""
    length, inner = {"max_position_embeddings": 4608}, 2048
    window = {"sliding_window": 64, "layer_types": ["sliding_attention", "full_attention"]}
    window |= {"model_type": "ministral", "architectures": ["MinistralForCausalLM"]}
    write_tiny_quantized(folder / "a", "int4", inner=inner, head_dim=128, **window, **length)
    write_tiny_model(folder / "b", seed=1, inner=inner, head_dim=64, **length)
    one_head = {"hidden_size": 128, "num_attention_heads": 1, "num_key_value_heads": 1}
    save_tiny("granite 4 hybrid", folder / "c", tie_word_embeddings=False, **one_head, **length)

    # Their tables of positions make these two large enough to swap, and cost no time in a step.
    write_embedder(folder / "embedder", max_position_embeddings=57344)
    write_reranker(folder / "reranker", max_position_embeddings=57344)
    save_vision("qwen3-vl", folder / "vision", tie_word_embeddings=False, **length)

    specs = {name: {"model": str(folder / name), "args": ["--step-timeout=3"]} for name in MODELS}
    specs["b"]["quantization"] = "fp8"
    for model, names in ADAPTERS.items():
        for seed, name in enumerate(names):
            write_tiny_adapter(
                folder / name, seed=seed, rank=1 + seed, inner=inner, targets=("up_proj", "down_proj")
            )
        specs[model]["adapters"] = [{"name": name, "model": str(folder / name)} for name in names]
        specs[model]["args"].append("--max-loras=2")
    return specs


def _answer(api, model, seed, stream=True):
    if model in ("embedder", "reranker"):
        # The larger requests take several steps, so that a fault finds them part of the way through.
        chance = random.Random(seed)
        texts = ["".join(chance.choices("abcdefgh ", k=chance.randint(1, 400))) for _ in range(1 + seed)]
        return (
            embed(api, texts, model=model) if model == "embedder" else rerank(api, "bead", texts, model=model)
        )
    if model == "vision":
        # The requests differ only in their pictures, some of which they share, so that caches are tried.
        pictures = [picture(40, 24, each) for each in (seed % 3, seed)[seed % 2 :]]
        return ask_about(api, pictures, model=model, tokens=24, stream=stream)
    prompt = f"{LONG_PROMPT} {seed}" if seed % 8 == 2 else None
    names = [model, *ADAPTERS.get(model, [])]
    return ask(api, seed, model=names[seed % len(names)], tokens=16 + 2 * seed, stream=stream, prompt=prompt)


def _same(one, other):
    if isinstance(one, np.ndarray):
        return one.shape == other.shape and np.allclose(one, other, rtol=0, atol=TOLERANCE)
    return one == other


def _check_that_answers_differ(api, models, expected):
    """Otherwise an answer from the wrong adapter, to the wrong picture or in the wrong order would pass."""
    for model in ADAPTERS.keys() & models:
        assert len({ask(api, 0, model=name) for name in (model, *ADAPTERS[model])}) == 1 + len(
            ADAPTERS[model]
        )
    if "vision" in models:
        assert len({expected["vision", seed] for seed in range(CASES)}) == CASES
    for model in {"embedder", "reranker"}.intersection(models):
        results = expected[model, CASES - 1]
        assert np.mean([_same(np.array(a), np.array(b)) for a, b in itertools.pairwise(results)]) < 0.1


def run(folder, *, requests, faults, seed, models=MODELS):
    specs = _specs(folder)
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
        outcome.left_behind = not gone(processes) or len(list((folder / "state").iterdir())) > 1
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
                if not _same(_answer(api, *case, stream=chance.random() < 0.75), expected[case]):
                    outcome.wrong.append(str(case))
            except Exception as error:
                outcome.lost.append(f"{case}: {error!r}")
            with lock:
                outcome.requests += 1

    with ThreadPoolExecutor(outcome.clients) as pool:
        expected = dict(zip(cases, pool.map(lambda case: _answer(api, *case), cases), strict=True))
        _check_that_answers_differ(api, models, expected)
        measure()
        homes = {model: chaos.replica(model)["gpus"] for model in models}
        sharing = [model for model in models if list(homes.values()).count(homes[model]) > 1]
        clients = [pool.submit(client, model, random.Random(chance.random())) for model in models * CLIENTS]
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("requests", 2000), ("faults", 54), ("seed", 0)):
        parser.add_argument(f"--{name}", type=int, default=default)
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        outcome = run(Path(folder), **vars(parser.parse_args()))
    print(f"{outcome.requests} requests in {time.monotonic() - began:.0f} s, over {outcome.turns} turns")
    print(f"{outcome.faults.total()} faults: {dict(outcome.faults)}")
    print(
        f"{len(outcome.lost)} lost, {len(outcome.wrong)} wrong",
        *outcome.lost[:10],
        *outcome.wrong[:10],
        sep="\n",
    )
    for name, (before, after) in outcome.memory.items():
        files = " to ".join(map(str, outcome.open_files[name]))
        print(f"{name}: {before / 2**20:.1f} to {after / 2**20:.1f} MiB, {files} open files")
    print(
        "passed" if outcome.passed else "FAILED", "(something was left behind)" if outcome.left_behind else ""
    )
    sys.exit(not outcome.passed)


if __name__ == "__main__":
    main()
