"""The host's work for a decode step of 128 sequences, in a worker's real loop.

On the CPU the model is left out, and the loop's CPU time is given by part. With `--device cuda:0` a
random model runs, and the time from one step to the next stands beside the GPU's own time for a step.
"""

import argparse
import contextlib
import gc
import random
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path
from unittest import mock

import torch
from msgspec.structs import replace

from hotseat_engine.ipc.messages import Abort, SamplingParams
from hotseat_engine.models.decoder import Decoder
from hotseat_engine.models.layers.linear import Head
from hotseat_engine.scheduler.scheduler import Scheduler
from hotseat_engine.selftest.gauges import anonymous_memory
from hotseat_engine.selftest.random_model import llama_shaped, setup_for, write_weights
from hotseat_engine.worker import runner as runner_module
from hotseat_engine.worker.loop import WorkerLoop
from hotseat_engine.worker.runner import Runner
from hotseat_engine.worker.sampling.pipeline import PendingStep
from hotseat_shared.linux.heap import trim_heap
from tests.engine.worker.inprocess import worker_with

SEQUENCES, BATCH_TOKENS = 128, 8192
# In a round each sequence fills one block.
ROUNDS, STEPS = 12, 16
# Room for the tokens that the first sequences make while the last are still in prefill.
OUTPUT = 1024
# Gemma 4 31B has this window, in this many block tables.
WINDOW, WINDOW_TABLES = 1024, 10
SAMPLINGS = {"greedy": {}, "temperature": {"temperature": 0.8}, "top-p": {"temperature": 0.8, "top_p": 0.95}}
LEAST = {"vocab": 64, "hidden": 8, "inner": 8, "layers": 1, "heads": 1, "kv_heads": 1, "head_dim": 8}
REAL = {"vocab": 49152, "hidden": 2048, "inner": 8192, "heads": 32, "kv_heads": 8, "head_dim": 64}
PARTS = {
    "schedule": [(Scheduler, "schedule"), (Scheduler, "schedule_ahead")],
    "inputs": [(Runner, "forward")],
    "sampler": [(runner_module, "sample_step")],
    "results": [(PendingStep, "finish"), (WorkerLoop, "_record"), (WorkerLoop, "_report")],
}


@contextlib.contextmanager
def worker_on(device, shape, longest, window_tables=0):
    spec = llama_shaped("float32" if device == "cpu" else "bfloat16", **shape)
    sliding = replace(spec.layers[0], mixer=replace(spec.layers[0].mixer, window=WINDOW))
    spec = replace(spec, layers=spec.layers + (sliding,) * window_tables, trims_windows=True)
    limits = {"max_model_len": longest + OUTPUT, "max_num_seqs": SEQUENCES, "max_batch_tokens": BATCH_TOKENS}
    with (
        tempfile.TemporaryDirectory() as folder,
        worker_with(setup_for(spec, write_weights(spec, Path(folder)), device, **limits)) as worker,
    ):
        # As in a worker, where the collector never visits the modules.
        gc.freeze()
        yield worker


@contextlib.contextmanager
def decoding(worker, length, queued, sampling):
    """Inside, every place is taken by a sequence that decodes. Gives the ms and Mi that this has taken."""
    draw, vocabulary, requests = random.Random(), range(worker.setup.spec.vocab_size), []
    # This step maps the worker's KV cache, so that the cache does not count as the requests' memory.
    worker.loop.step()
    before = memory()
    for seed in range(SEQUENCES + queued):
        prompt = draw.choices(vocabulary, k=length)
        worker.send(request := worker.order(prompt, OUTPUT, SamplingParams(seed=seed, **SAMPLINGS[sampling])))
        requests.append(request.request_id)
    began = time.thread_time()
    while len(worker.tokens()) < SEQUENCES:
        worker.loop.step()
    yield (time.thread_time() - began) * 1e3, (memory() - before) / 2**20
    assert not any(token.finish for token in worker.tokens())
    for request in requests:
        worker.send(Abort(request))
    while worker.loop.step():
        pass
    worker.tokens()


def memory():
    trim_heap()
    return anonymous_memory()


def round_time(worker, clock):
    """Milliseconds a step."""
    began = clock()
    for _ in range(STEPS):
        worker.loop.step()
    return (clock() - began) / STEPS * 1e3


def step_time(worker):
    return statistics.median(round_time(worker, time.perf_counter) for _ in range(ROUNDS))


def part_times(worker):
    """The parts' times in the fastest round, which other processes have disturbed the least."""
    spent, rounds = Counter(), []

    def timed(part, function):
        def call(*arguments):
            began = time.thread_time()
            result = function(*arguments)
            spent[part] += time.thread_time() - began
            return result

        return call

    with contextlib.ExitStack() as stack:
        for part, places in PARTS.items():
            for owner, name in places:
                stack.enter_context(mock.patch.object(owner, name, timed(part, getattr(owner, name))))
        for _ in range(ROUNDS):
            spent.clear()
            whole = round_time(worker, time.thread_time)
            rounds.append([*(spent[part] / STEPS * 1e3 for part in PARTS), whole])
    return min(rounds, key=lambda times: times[-1])


def device_time(worker):
    """The GPU's own ms for a step. The GPU is kept busy until the whole step has been launched."""
    runner, times = worker.loop.runner, []
    with mock.patch.object(runner, "forward", wraps=runner.forward) as launch:
        while not launch.called:
            worker.loop.step()
    chunks = launch.call_args.args[0]
    for _ in range(9):
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(40_000_000)
        start.record()
        runner.sample(runner.forward(chunks))
        stop.record()
        stop.synchronize()
        times.append(start.elapsed_time(stop))
    return statistics.median(times)


def row(*cells):
    print("|", " | ".join(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells), "|")


def table(*names):
    row(*names)
    row(*["---"] * len(names))


def without_the_model():
    def hidden(decoder, inputs, kernels):
        return inputs.tokens

    def head(_, states, *kernels):
        return logits[: len(states)]

    torch.set_num_threads(1)
    logits = torch.zeros(SEQUENCES, LEAST["vocab"])
    cases = [(256, 0, name) for name in SAMPLINGS] + [(2560, 0, "greedy"), (25600, 0, "greedy")]
    cases += [(256, 1000, "greedy"), (256, 10000, "greedy")]
    heads = ("Prompt", "Queued", "Sampling", "Window tables", *map(str.title, PARTS))
    table(*heads, "A step, ms", "All prompts, ms", "Mi")
    for case, tables in [(case, 0) for case in cases] + [((2560, 0, "greedy"), WINDOW_TABLES)]:
        with (
            mock.patch.object(Decoder, "hidden", hidden),
            mock.patch.object(Head, "__call__", head),
            worker_on("cpu", LEAST, case[0], tables) as worker,
            decoding(worker, *case) as intake,
        ):
            row(*case, tables, *part_times(worker), *intake)


def on_a_gpu(device, layers):
    # The GPU's own time is taken twice, since the sequences grow meanwhile.
    table("Prompt", "Sampling", "A step, ms", "The GPU's own", "With none run ahead", "The GPU's own")
    with worker_on(device, REAL | {"layers": layers}, 2560) as worker:
        for length, sampling in ((length, name) for length in (256, 2560) for name in SAMPLINGS):
            with decoding(worker, length, 0, sampling):
                ahead, own = step_time(worker), device_time(worker)
                with mock.patch.object(Scheduler, "schedule_ahead", lambda *_: ([], [])):
                    in_turn, own_later = step_time(worker), device_time(worker)
            row(length, sampling, ahead, own, in_turn, own_later)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--layers", type=int, default=16, help="of the model on a GPU, 61M parameters each")
    arguments = parser.parse_args()
    if arguments.device == "cpu":
        without_the_model()
    else:
        on_a_gpu(arguments.device, arguments.layers)


if __name__ == "__main__":
    main()
