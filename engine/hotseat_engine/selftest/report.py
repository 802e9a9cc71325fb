"""Loads the selftest's model, and prints its table a row at a time, so that a crash shows where it was."""

import tempfile
from contextlib import closing
from pathlib import Path

import torch

from hotseat_engine.errors import Unservable
from hotseat_engine.selftest.checks import REPEATS, Checks, Row
from hotseat_engine.selftest.random_model import llama_shaped, setup_for, write_weights
from hotseat_engine.worker.runner import Runner

# Four layers of an 8B model on a GPU, and eight of a 135M one on the CPU.
GPU_MODEL = llama_shaped(
    "bfloat16", vocab=49152, hidden=4096, inner=14336, layers=4, heads=32, kv_heads=8, head_dim=128
)
CPU_MODEL = llama_shaped(
    "bfloat16", vocab=16384, hidden=576, inner=1536, layers=8, heads=9, kv_heads=3, head_dim=64
)
LIMITS = {"max_model_len": 256, "max_num_seqs": 16, "max_batch_tokens": 256}


def selftest(device: str | None) -> bool:
    """Whether every check passed. With no device named, it takes the first GPU, or else the CPU."""
    device = device or ("cuda:0" if torch.cuda.is_available() else "cpu")
    spec = CPU_MODEL if device == "cpu" else GPU_MODEL
    print(
        f"A random {spec.dtype} model of {spec.layers} layers, {spec.hidden_size} wide, on {device} with "
        f"torch {torch.__version__}. Times are medians of {REPEATS}.",
        flush=True,
    )
    with tempfile.TemporaryDirectory() as folder:
        setup = setup_for(spec, write_weights(spec, Path(folder)), device, **LIMITS)
        try:
            runner = Runner(setup)
        except Unservable as error:
            return _show(Row("start", str(error), passed=False))
    if device == "cpu":
        _show(Row("device", f"{torch.get_num_threads()} threads; Triton kernels and graphs need a GPU"))
    else:
        _show(Row("device", torch.cuda.get_device_name()))
    with closing(runner):
        failures = sum(not _show(row) for row in Checks(setup, runner).rows())
    print(f"Checks failed: {failures}." if failures else "All checks passed.")
    return not failures


def _show(row: Row) -> bool:
    verdict = {True: "ok", False: "FAIL", None: ""}[row.passed]
    print(f"{verdict:<5} {row.name:<40} {row.result}", flush=True)
    return row.passed is not False
