"""A CUDA GPU as a device: finds it, keeps torch within the grant, and measures the footprint."""

import logging
import os
import shutil
import sys
from contextlib import ExitStack

import torch
from msgspec.structs import replace
from torch import Tensor

from hotseat_engine.config.gpu_names import gpu_index
from hotseat_engine.contract import GPU_NOT_FOUND, Problem
from hotseat_engine.errors import Unservable
from hotseat_engine.ipc.heartbeat import HeartbeatWriter, Phase
from hotseat_engine.ipc.messages import KERNELS_FAILED, WRONG_NUMBERS
from hotseat_engine.ipc.worker_setup import WorkerSetup
from hotseat_engine.memory.arena import OutOfMemory
from hotseat_engine.memory.cuda import CudaBacking, DriverError, enter_context
from hotseat_engine.memory.image_file import ImageFiles
from hotseat_engine.memory.kv_pool import KvPool
from hotseat_engine.memory.weight_store import WeightStore
from hotseat_engine.models.footprint import CUDA_CONTEXT, NCCL, MiB
from hotseat_engine.worker.devices.interface import Fingerprint, ImageStore, WarmUp
from hotseat_engine.worker.devices.meter import held_bytes
from hotseat_engine.worker.devices.toolchain import built_capabilities
from hotseat_engine.worker.distributed.collectives import Nccl
from hotseat_engine.worker.execution.device_model import DeviceModel
from hotseat_engine.worker.execution.warmup import enable_fast_paths, rehearse
from hotseat_shared.sizes import format_size

log = logging.getLogger(__name__)
# This is room for kernels that CUDA loads after the warm-up, as when cuBLAS meets a new shape.
_LATE_CODE = 128 * MiB


class GpuDevice:
    """A GPU as a `WorkerDevice`. It owns the CUDA context, the pinned host memory and the allocator's cap.

    Most of it is `warm_up`, which goes on in `execution/warmup.py`.
    """

    def __init__(self, setup: WorkerSetup, heartbeat: HeartbeatWriter) -> None:
        name, footprint = setup.device, setup.footprint
        self._kv_pool = KvPool(footprint.host_kv, footprint.block_bytes, setup.near_cpus)
        if setup.kernel_cache:
            os.environ.setdefault("TRITON_CACHE_DIR", f"{setup.kernel_cache}/triton")
        index = find_gpu(name)
        self._near_cpus = setup.near_cpus
        self._heartbeat = heartbeat
        self._device = torch.device("cuda", index)
        self._cleanup = ExitStack()
        try:
            enter_context(index)
        except (OutOfMemory, DriverError) as error:
            raise Unservable(
                "GPUUnavailable",
                f"cannot open {name} ({error}). Check with nvidia-smi that it is healthy, that nothing else "
                "fills it, and that its compute mode is Default.",
                transient=True,
            ) from error
        torch.cuda.set_device(index)
        # On the plain path cuDNN's attention would build a plan for every new length, in mid-step.
        torch.backends.cuda.enable_cudnn_sdp(False)

    def reserve(self, size: int, chunk: int) -> CudaBacking:
        return CudaBacking(size, chunk, self._device)

    def connect(self, setup: WorkerSetup) -> Nccl:
        return Nccl(self._device, setup.ranks, peer_to_peer=setup.peer_to_peer)

    def store_weights(self, files: ImageFiles) -> ImageStore:
        store = WeightStore(files, self._near_cpus, self.synchronize, self._heartbeat.tick)
        self._cleanup.callback(store.close)
        return store

    def host_pool(self) -> tuple[Tensor, Problem | None]:
        self._cleanup.callback(self._kv_pool.close)
        return self._kv_pool.pin(self._heartbeat.tick)

    @torch.inference_mode()
    def warm_up(self, setup: WorkerSetup, model: DeviceModel) -> WarmUp:
        # `outside` is what the process holds apart from torch's allocator.
        estimate, outside = setup.footprint, CUDA_CONTEXT + NCCL["cuda"] * (setup.ranks > 1)
        self._limit((estimate.resident or max(estimate.overhead - outside, 0)) + estimate.activations)
        self._cleanup.callback(torch.cuda.set_per_process_memory_fraction, 1.0)
        torch.cuda.reset_peak_memory_stats()
        problem = self._enable_fast_paths(setup, model) if setup.fast_kernels else None
        if setup.measured and problem is None:
            # This worker takes the same paths as the one that measured, so a rehearsal would find the same.
            self._heartbeat.enter(Phase.FIRST_STEPS)
            return WarmUp(estimate, None, _fingerprint(model))
        # A restarted worker repeats these checks within the measured footprint, so that must cover them.
        checks = torch.cuda.max_memory_allocated()
        self.trim()
        self._heartbeat.enter(Phase.REHEARSING)
        torch.cuda.reset_peak_memory_stats()
        try:
            rehearse(setup, model, self._heartbeat.tick)
        except torch.OutOfMemoryError as error:
            raise OutOfMemory(
                f"the largest step does not fit in {format_size(estimate.activations)}"
            ) from error
        fingerprint = _fingerprint(model)
        peak = max(torch.cuda.max_memory_reserved(), checks)
        self.trim()
        self._heartbeat.enter(Phase.MEASURING)
        resident = torch.cuda.memory_reserved()
        # Real steps fragment the allocator's segments more than the rehearsal did.
        needed = peak - resident
        activations = max(needed, min(needed * 5 // 4 + 64 * MiB, estimate.activations))
        self._limit(resident + activations)

        held = held_bytes(_uuid(self._device.index), model, estimate.chunk)
        if held is not None and held >= model.arena.size + resident:
            overhead = held - model.arena.size + _LATE_CODE
        else:
            log.info("NVML does not show this process's memory, so its overhead stays an estimate")
            overhead = max(estimate.overhead, outside + resident)
        measured = replace(estimate, overhead=overhead, activations=activations, resident=resident)
        return WarmUp(measured, problem, fingerprint)

    def verify(self, model: DeviceModel, expected: Fingerprint | None) -> None:
        try:
            found = _fingerprint(model)
        except torch.OutOfMemoryError as error:
            raise OutOfMemory("the GPU has no room for activations") from error
        if found != expected:
            message = "after its wake the model gives other numbers than before it slept"
            raise Unservable(WRONG_NUMBERS, message, transient=True)

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def trim(self) -> None:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()

    def close(self) -> None:
        # In torch 2.11 a stream's cuBLAS workspace outlives its graphs, and would count against the next cap.
        torch._C._cuda_clearCublasWorkspaces()
        self.trim()
        self._cleanup.close()

    def _enable_fast_paths(self, setup: WorkerSetup, model: DeviceModel) -> Problem | None:
        """Triton never mends a cache that is damaged, full or another user's, and its errors do not tell.

        Kernels that fail therefore get one more try in an empty cache. All ranks fail, and so try, together.
        """
        problem = enable_fast_paths(setup, model, self._heartbeat)
        if not (problem and problem.reason == KERNELS_FAILED and setup.spare_kernel_cache):
            return problem
        shared, folder = os.environ.get("TRITON_CACHE_DIR"), f"{setup.spare_kernel_cache}/{setup.rank}"
        log.warning("compiling the kernels again in %s, in case %s is at fault", folder, shared)
        _compile_anew_in(folder)
        return enable_fast_paths(setup, model, self._heartbeat)

    def _limit(self, size: int) -> None:
        """Caps torch's allocator, so that it reuses its cache instead of growing into a neighbour's grant."""
        total = torch.cuda.get_device_properties(self._device.index).total_memory
        torch.cuda.set_per_process_memory_fraction(min(size / total, 1.0))


def _compile_anew_in(folder: str) -> None:
    """Gives Triton an empty cache, and has it forget the kernels that it has read from the one before."""
    shutil.rmtree(folder, ignore_errors=True)
    os.environ["TRITON_CACHE_DIR"] = folder
    modules = [module for name, module in sys.modules.items() if name.startswith("hotseat_kernels.triton.")]
    for module in modules:
        for kernel in vars(module).values():
            # Triton is not imported to ask for the type, since its import may be what has failed.
            if hasattr(kernel, "device_caches"):
                kernel.device_caches.clear()


@torch.inference_mode()
def _fingerprint(model: DeviceModel) -> Fingerprint:
    """Sums all the weights, and runs one small step."""
    numbers = model.probe()
    return model.checksum(), numbers.cpu().view(torch.uint8).numpy().tobytes()


def find_gpu(name: str) -> int:
    """Returns the index of the GPU named `cuda:N` or by its UUID. Raises if torch cannot use that GPU."""
    if not torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
        raise Unservable(
            GPU_NOT_FOUND,
            f"{name} cannot be used: torch {torch.__version__} is built without CUDA. Install a CUDA build.",
        )
    try:
        torch.cuda.init()  # type: ignore[no-untyped-call]
    except RuntimeError as error:
        return gpu_index(name, [], str(error).strip().splitlines()[0])
    index = gpu_index(name, [_uuid(index) for index in range(torch.cuda.device_count())], None)
    if (capability := capability_of(index)) < (oldest := min(built_capabilities(), default=0)):
        raise Unservable(
            "UnsupportedGPU",
            f"{name} is sm_{capability}, and torch {torch.__version__} has code only from sm_{oldest} on. "
            "Install a build of torch for an earlier CUDA, or use a newer GPU.",
        )
    return index


def capability_of(index: int) -> int:
    """Returns a GPU's compute capability, such as 75 for sm_75."""
    properties = torch.cuda.get_device_properties(index)
    return int(10 * properties.major + properties.minor)


def _uuid(index: int) -> str:
    """Returns a GPU's UUID as nvidia-smi writes it, with the prefix that torch leaves out."""
    return f"GPU-{torch.cuda.get_device_properties(index).uuid}"
