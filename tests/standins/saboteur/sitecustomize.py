"""Wraps the runner of each worker that starts with this folder on PYTHONPATH. See tests/sabotage.py."""

import contextlib
import ctypes
import dataclasses
import functools
import json
import mmap
import os
import signal
import sys
import time
from array import array
from pathlib import Path

_ADVICE = "\nCompile with `TORCH_USE_CUDA_DSA` to enable device-side assertions."
_WORKER = {"rank": 0, "files": ""}
_GIVEN = {
    "triton": lambda: "hotseat_kernels.triton.kernels" in sys.modules,
    "llvm": lambda: "hotseat_kernels.cpu.kernels" in sys.modules,
    "p2p": lambda: os.environ.get("NCCL_P2P_DISABLE") != "1",
}


def _take(when, chunks=(), texts=None, fed=None):
    """The planned fault that is due now, if any."""
    file = Path(os.environ["SABOTAGE"])
    for fault in json.loads(file.read_text()):
        seeds = [chunk.sampling.seed for chunk in chunks if chunk.sampling]
        done = file.with_name(fault["id"])
        if (
            fault["when"] == when
            and fault.get("rank", 0) in (_WORKER["rank"], "all")
            and fault.get("model", "") in _WORKER["files"]
            and ("given" not in fault or _GIVEN[fault["given"]]())
            and ("fed" not in fault or fed is not None)
            and ("seed" not in fault or fault["seed"] in seeds)
            and ("position" not in fault or any(chunk.start == fault["position"] for chunk in chunks))
            and max((chunk.drafts for chunk in chunks), default=0) >= fault.get("drafts", 0)
            and ("holding" not in fault or (texts and fault["holding"] in array("i", texts.tokens)))
            and sum(texts.lengths if texts else (len(chunk.tokens) for chunk in chunks))
            >= fault.get("tokens", 0)
            and done.stat().st_size < fault.get("times", float("inf"))
        ):
            # In a Pod the plan is on a read-only volume.
            with contextlib.suppress(OSError), done.open("a") as tally:
                tally.write("x")
            return fault
    return {}


def _strike(fault):
    time.sleep(fault.get("sleep", 0))
    if "error" in fault:
        raise RuntimeError(fault["error"] + _ADVICE)
    if "signal" in fault:
        os.kill(os.getpid(), getattr(signal, fault["signal"]))
    if "segfault" in fault:
        ctypes.string_at(0)
    if "poison" in fault:
        ctypes.c_size_t.in_dll(ctypes.CDLL("libcuda.so.1"), "standin_pending").value = fault["poison"]
    for _ in range(fault.get("crawl", 0)):
        with mmap.mmap(-1, mmap.PAGESIZE) as page:
            page[0] = 1
        time.sleep(0.1)


def _before(when, owner, name):
    """A fault that is planned for `when` strikes as this function is called."""
    function = getattr(owner, name)

    @functools.wraps(function)
    def sabotaged(*arguments, **options):
        _strike(_take(when))
        return function(*arguments, **options)

    setattr(owner, name, sabotaged)


def _wrap():
    from hotseat_engine.memory.arena import OutOfMemory
    from hotseat_engine.memory.transfers import Download
    from hotseat_engine.models import weights
    from hotseat_engine.worker import ranks
    from hotseat_engine.worker.base_runner import BaseRunner
    from hotseat_engine.worker.execution.device_model import DeviceModel
    from hotseat_engine.worker.execution.model import LoadedModel
    from hotseat_engine.worker.execution.pooling import LoadedPoolingModel
    from hotseat_engine.worker.runner import Runner

    start, logits, resize = BaseRunner.__init__, LoadedModel.logits, DeviceModel.resize
    pool = LoadedPoolingModel.rows

    write_image = ranks.write_image

    def sabotaged_write_image(setup, *arguments):
        _WORKER.update(rank=setup.rank, files=" ".join(setup.weight_files))
        write_image(setup, *arguments)

    def sabotaged_start(self, setup, *arguments, **options):
        _WORKER.update(rank=setup.rank, files=" ".join(setup.weight_files))
        _strike(_take("start"))
        start(self, setup, *arguments, **options)
        if "STANDIN_GRAPHS" in os.environ and os.environ["STANDIN_GRAPHS"] in _WORKER["files"]:
            from tests.standins.graphs import Uncaptured

            self.model.graphs = Uncaptured(
                self.model, setup.footprint.max_num_seqs, setup.footprint.max_model_len
            )

    def sabotaged_logits(self, chunks, **options):
        fault = _take("step", chunks, fed=options.get("fed"))
        _strike(fault)
        if "token" in fault:
            chunks = [
                dataclasses.replace(chunk, tokens=[fault["token"]] * len(chunk.tokens)) for chunk in chunks
            ]
        rows = logits(self, chunks, **options)
        if "nan" in fault:
            rows = rows.clone()
            rows[[chunk.sampling.seed for chunk in chunks if chunk.sampling].index(fault["seed"])] = float(
                "nan"
            )
        return rows

    def sabotaged_pool(self, batch, layers):
        fault = _take("step", texts=batch)
        _strike(fault)
        rows = pool(self, batch, layers)
        return rows * float("nan") if "nan" in fault and rows is not None else rows

    def sabotaged_resize(self, size):
        if size > self.arena.size and size > _take("growth").get("room", size):
            raise OutOfMemory("something else holds the device")
        resize(self, size)

    LoadedPoolingModel.rows = sabotaged_pool
    BaseRunner.__init__, LoadedModel.logits, DeviceModel.resize = (
        sabotaged_start,
        sabotaged_logits,
        sabotaged_resize,
    )
    ranks.write_image = sabotaged_write_image
    arrived = Download.arrived
    Download.arrived = lambda download: "late" not in _take("tokens") and arrived(download)
    _before("read", weights, "_runs")
    _before("first steps", Runner, "run")
    _before("tower", Runner, "run_tower")


if "hotseat_engine.worker.devices.probe" in sys.orig_argv:
    _strike(_take("probe"))
if "hotseat_engine.worker" in sys.orig_argv:
    _strike(_take("import"))
    _wrap()
    if "STANDIN_CUDA" in os.environ:
        from tests.standins import cuda_worker

        cuda_worker.install(_before)
