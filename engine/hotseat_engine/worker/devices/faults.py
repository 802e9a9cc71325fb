"""Tells what kind of error ended a worker: a fault of the program, or a sign of a sick GPU."""

import re

from hotseat_engine.contract import GPU_FAULT, OUT_OF_MEMORY, Problem
from hotseat_engine.errors import Unservable
from hotseat_engine.ipc.messages import PROGRAM_FAULT, WORKER_FAILED

# These match each error both in the CUDA runtime's words, which torch and Triton pass on, and by its name.
_PROGRAM = re.compile(
    r"device-side assert|illegal memory access|illegal instruction|misaligned address|invalid program counter"
    r"|hardware stack error|operation not supported on global/shared address space"
    r"|CUDA_ERROR_(ASSERT|ILLEGAL_ADDRESS|ILLEGAL_INSTRUCTION|MISALIGNED_ADDRESS|INVALID_PC"
    r"|HARDWARE_STACK_ERROR|INVALID_ADDRESS_SPACE)"
)
_GPU = re.compile(
    r"unspecified launch failure|uncorrectable (ECC|NVLink) error|launch timed out|busy or unavailable"
    r"|no CUDA-capable device|CUDA(\]| error): unknown error|GPU is lost|fallen off the bus"
    r"|CUDA_ERROR_(LAUNCH_FAILED|ECC_UNCORRECTABLE|NVLINK_UNCORRECTABLE|LAUNCH_TIMEOUT|DEVICE_UNAVAILABLE"
    r"|NO_DEVICE|UNKNOWN)"
)
# These are gloo's and NCCL's words for a rank that has gone.
_LOST_PEER = re.compile(r"gloo/transport|by peer|remote process exited|ncclRemoteError")
_NCCL_CAUSE = re.compile(r"Last error:\s*(.+)")
_NO_MEMORY = re.compile(r"out of memory|can't allocate memory|CUBLAS_STATUS_ALLOC_FAILED")


def is_out_of_memory(error: Exception) -> bool:
    """Whether memory ran out, which is the one error that leaves a CUDA context fit for use."""
    return isinstance(error, MemoryError) or bool(_NO_MEMORY.search(str(error)))


def is_lost_peer(error: Exception) -> bool:
    """Whether the error only follows from the end of another rank."""
    return bool(_LOST_PEER.search(str(error)))


def diagnose(error: Exception) -> Problem:
    if isinstance(error, Unservable):
        return error.problem
    # Only the first line counts, because torch always follows it with advice about device-side assertions.
    # NCCL gives its cause further down, so that is added.
    lines = [str(error).strip().partition("\n")[0], *_NCCL_CAUSE.findall(str(error))]
    said = f"{type(error).__name__}: {' '.join(lines)}"[:500]
    if _PROGRAM.search(said):
        return Problem(PROGRAM_FAULT, f"{said} (a fault of the program, not of the GPU)", transient=True)
    if _GPU.search(said):
        return Problem(GPU_FAULT, f"{said} (a sign of a sick GPU)", transient=True)
    return Problem(OUT_OF_MEMORY if is_out_of_memory(error) else WORKER_FAILED, said, transient=True)
