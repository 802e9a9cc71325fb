"""A stand-in for `torch.cuda` and NVML, so that the GPU worker's own code runs on the CPU.

Use it inside `cuda_process`: the arena then goes through the stand-in driver, and kernels through Triton's
interpreter. It models order and bookkeeping, and says nothing about real sizes or times.
"""

import contextlib
import functools
from types import SimpleNamespace
from unittest import mock

import pynvml
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from tests.standins.launches import CaptureRules, diverted
from tests.standins.libcuda import ILLEGAL_ADDRESS, LAUNCH_FAILED, Driver

MiB = 2**20
UUIDS = ["GPU-0a0a0a0a-1111-2222-3333-444444444444", "GPU-b1b1b1b1-1111-2222-3333-444444444444"]
TOTAL, CONTEXT, RESIDENT, PEAK = 16384 * MiB, 500 * MiB, 40 * MiB, 60 * MiB
# As CUDA's runtime words them.
_FAULTS = {
    ILLEGAL_ADDRESS: "an illegal memory access was encountered",
    LAUNCH_FAILED: "unspecified launch failure",
}
# These wait for the GPU.
_HOST_READS = {torch.Tensor.item, torch.Tensor.tolist, torch.Tensor.cpu}


class Graph(CaptureRules):
    """Replays the captured operations on the captured tensors. Python does not run again, as on a GPU."""

    def __init__(self, runtime):
        super().__init__("cpu")
        self._runtime = runtime
        self._nodes = []

    def passed(self, operation, args, kwargs, result):
        def node():
            for fresh, kept in zip(tree_leaves(operation(*args, **kwargs)), tree_leaves(result), strict=True):
                if isinstance(fresh, torch.ScriptObject):
                    # A collective, which gloo runs in a thread of its own.
                    torch.distributed.Work.unbox(fresh).wait()
                elif fresh.data_ptr() != kept.data_ptr():
                    kept.copy_(fresh)

        self._nodes.append(node)

    def launch(self, kernel, grid, arguments, options):
        self._nodes.append(functools.partial(kernel.run, *arguments, grid=grid, warmup=False, **options))

    def replay(self):
        self._runtime.refuse_if_poisoned()
        self._runtime.replays += 1
        self._runtime.driver.busy = 1
        for node in self._nodes:
            node()


class Runtime(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.driver = Driver()
        self.device = self.limit = None
        self.replays = self.cached = self.workspaces = self.checks_peak = 0
        self._transfers, self._pinned = [], {}
        # What NVML lists: this process under a pid that is not its own, and a neighbour.
        self.processes = lambda: {
            70001: CONTEXT + RESIDENT + self.cached + self.driver.used,
            70002: 3000 * MiB,
        }

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.refuse_if_poisoned(waits=function in _HOST_READS)
        kwargs = {name: _on_host(value) for name, value in (kwargs or {}).items()}
        if function is torch.Tensor.copy_ and kwargs.get("non_blocking"):
            within_arena = len({each.untyped_storage().data_ptr() for each in args}) == 1
            pinned = (
                self.driver.is_pinned(x) or x.untyped_storage().data_ptr() in self._pinned for x in args
            )
            assert within_arena or any(pinned)
            # The transfer reads its source as late as it may.
            self._transfers.append(args)
            self.driver.busy = 1
            return args[0]
        # torch's CPU build cannot pin.
        if kwargs.pop("pin_memory", None):
            pinned = function(*args, **kwargs)
            self._pinned[pinned.data_ptr()] = pinned
            return pinned
        if function is torch.nn.functional.scaled_dot_product_attention:
            # Where heads share their keys' memory, CUDA gives a lone last query the first's mask.
            assert args[1].shape[1] == 1 or args[1].stride(1)
            # Below sm_80 only the math path takes bfloat16, and no footprint has room for its scores.
            assert args[0].dtype != torch.bfloat16 or self.driver.capability >= 80
        if function is torch.nn.functional.linear:
            self.cached, self.driver.busy = PEAK, 1
        return function(*map(_on_host, args), **kwargs)

    def new_stream(self):
        """Each has a cuBLAS workspace, which stays until all are cleared."""
        self.workspaces += 1

    def refuse_if_poisoned(self, *, waits=False):
        """Set `driver.pending` for a kernel's fault. It shows as late as it may, and then in every call."""
        if waits:
            self.driver.sticky = self.driver.pending
        if self.driver.sticky:
            raise RuntimeError(f"CUDA error: {_FAULTS[self.driver.sticky]}")

    def empty_cache(self):
        self.refuse_if_poisoned()
        self.cached = 0

    def properties(self, index):
        major, minor = divmod(self.driver.capability, 10)
        return SimpleNamespace(
            uuid=UUIDS[index].removeprefix("GPU-"), total_memory=TOTAL, major=major, minor=minor
        )

    def synchronize(self):
        self.refuse_if_poisoned(waits=True)
        while self._transfers:
            target, source = self._transfers.pop(0)
            target.copy_(source)
        self.driver.busy = 0

    @contextlib.contextmanager
    def capture(self, graph, pool, stream):
        with graph, diverted(graph.launch):
            yield


def _on_host(value):
    return torch.device("cpu") if isinstance(value, torch.device) and value.type == "cuda" else value


@contextlib.contextmanager
def cuda_runtime():
    runtime = Runtime()
    construct = torch._C._construct_storage_from_data_pointer
    cuda = {
        "init": lambda: None,
        "device_count": lambda: len(UUIDS),
        "get_device_name": lambda: "Stand-in",
        "get_device_properties": runtime.properties,
        "set_device": lambda index: setattr(runtime, "device", index),
        "synchronize": runtime.synchronize,
        "empty_cache": runtime.empty_cache,
        "memory_reserved": lambda: RESIDENT + runtime.cached,
        "max_memory_reserved": lambda: RESIDENT + PEAK,
        "max_memory_allocated": lambda: runtime.checks_peak,
        "reset_peak_memory_stats": lambda: None,
        "mem_get_info": lambda: (TOTAL - runtime.driver.used, TOTAL),
        "set_per_process_memory_fraction": lambda fraction: setattr(
            runtime, "limit", round(fraction * TOTAL)
        ),
        "Stream": runtime.new_stream,
        "stream": contextlib.nullcontext,
        "graph_pool_handle": object,
        "CUDAGraph": lambda: Graph(runtime),
        "graph": runtime.capture,
    }
    nvml = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetHandleByUUID": UUIDS.index,
        "nvmlDeviceGetComputeRunningProcesses": lambda index: [
            SimpleNamespace(pid=pid, usedGpuMemory=used)
            for pid, used in runtime.processes().items()
            if index == runtime.device
        ],
    }
    with (
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.multiple(pynvml, **nvml),
        # A GPU runs a decode's splits side by side, and the interpreter one after another.
        mock.patch("hotseat_kernels.triton.splits._PROGRAMS", 2),
        mock.patch.object(torch.backends.cuda, "is_built", lambda: True),
        mock.patch.object(
            torch._C,
            "_construct_storage_from_data_pointer",
            lambda at, on, size: construct(at, _on_host(on), size),
        ),
        mock.patch.object(
            torch._C, "_cuda_clearCublasWorkspaces", lambda: setattr(runtime, "workspaces", 0), create=True
        ),
        runtime,
    ):
        yield runtime
    assert runtime.driver.refusals == 0
