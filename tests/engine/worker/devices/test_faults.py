import pytest
import torch

from hotseat_engine.worker.devices.faults import diagnose

ADVICE = "\nCompile with `TORCH_USE_CUDA_DSA` to enable device-side assertions."
NCCL = (
    "NCCL error in: ProcessGroupNCCL.cpp:3690, unhandled cuda error, NCCL version 2.29.7\n"
    "ncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\nCuda failure "
)


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (RuntimeError("CUDA error: device-side assert triggered" + ADVICE), "ProgramFault"),
        (RuntimeError("Triton Error [CUDA]: an illegal memory access was encountered"), "ProgramFault"),
        (RuntimeError("cuCtxSynchronize failed: CUDA_ERROR_MISALIGNED_ADDRESS"), "ProgramFault"),
        (RuntimeError("CUDA error: unspecified launch failure" + ADVICE), "GPUFault"),
        (RuntimeError("CUDA error: uncorrectable ECC error encountered" + ADVICE), "GPUFault"),
        (RuntimeError("CUDA error: unknown error" + ADVICE), "GPUFault"),
        (RuntimeError("cuMemUnmap failed: CUDA_ERROR_LAUNCH_FAILED"), "GPUFault"),
        (RuntimeError(NCCL + "'unspecified launch failure'"), "GPUFault"),
        (RuntimeError(NCCL + "700 'an illegal memory access was encountered'"), "ProgramFault"),
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"), "OutOfMemory"),
        (MemoryError(), "OutOfMemory"),
        (RuntimeError("CUDA error: invalid argument" + ADVICE), "WorkerFailed"),
        (KeyError("anything"), "WorkerFailed"),
    ],
)
def test_a_fault_of_the_program_is_told_from_a_sick_gpu(error, reason):
    assert diagnose(error).reason == reason


def test_the_cpus_own_allocator_failing_is_out_of_memory():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**60, dtype=torch.uint8)
    assert diagnose(caught.value).reason == "OutOfMemory"
