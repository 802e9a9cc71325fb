"""Decides which feature a replica's next workers turn off, after a worker has died of it. Pure.

A fault in a kernel poisons the CUDA context, so the worker that meets it cannot fall back by itself. A
fallback lasts for as long as the front lives, since nothing would show that its cause has gone.
"""

from dataclasses import dataclass

from msgspec.structs import replace

from hotseat_engine.contract import GPU_FAULT, Problem
from hotseat_engine.front.workers.process import DIED
from hotseat_engine.front.workers.watchdog import STUCK
from hotseat_engine.ipc.heartbeat import Heartbeat, Phase
from hotseat_engine.ipc.messages import GRAPHS_FAILED, KERNELS_FAILED, PROGRAM_FAULT, WORKER_FAILED
from hotseat_engine.ipc.worker_setup import WorkerSetup

# The deaths that a worker's own work may have caused, unlike a signal or a lack of memory. CUDA reports
# some faults of kernels in the same words as a sick GPU's.
_WORKER_FAULTS = (PROGRAM_FAULT, GPU_FAULT, DIED, STUCK, WORKER_FAILED)
_KERNEL_PHASES = (Phase.KERNELS, Phase.REHEARSING, Phase.FIRST_STEPS)


@dataclass(frozen=True)
class Fallback:
    # What is turned off and why, for the replica's condition.
    problem: Problem
    # Each rank's setup from now on.
    setups: list[WorkerSetup]
    # The next worker uses memory in another way, so what the last one measured no longer holds.
    remeasure: bool = True


def fallback_after(fault: Problem, heartbeat: Heartbeat, setups: list[WorkerSetup]) -> Fallback | None:
    """The fallback for this death, or None if no optional feature is likely to have caused it."""
    setup, workers_fault = setups[0], fault.reason in _WORKER_FAULTS
    on_gpu = setup.device != "cpu"

    def problem(reason: str, outcome: str, advice: str = "Restart the replica to try it again.") -> Problem:
        cause = f"a worker failed {heartbeat.where} ({fault.reason}: {fault.message})"
        return Problem(reason, f"serving {outcome}, since {cause}. {advice}")

    if heartbeat.activity == "stepping" and setup.speculation:
        plain = [replace(each, speculation=None) for each in setups]
        return Fallback(problem("SpeculationOff", "without speculation"), plain, remeasure=False)
    if workers_fault and heartbeat.phase == Phase.CONNECTING and on_gpu and setup.peer_to_peer:
        advice = "NCCL's first collective hangs where PCIe ACS or the IOMMU is in the way. Check those."
        through_host = [replace(each, peer_to_peer=False) for each in setups]
        return Fallback(problem("PeerToPeerOff", "with NCCL_P2P_DISABLE=1", advice), through_host)
    if workers_fault and heartbeat.phase == Phase.GRAPHS:
        eager = [replace(each, enforce_eager=True) for each in setups]
        return Fallback(problem(GRAPHS_FAILED, "without CUDA graphs"), eager)
    in_warm_up = workers_fault and heartbeat.phase in _KERNEL_PHASES
    in_service = on_gpu and fault.reason == PROGRAM_FAULT and heartbeat.activity != "loading"
    if setup.fast_kernels and (in_warm_up or in_service):
        reference = [replace(each, reference_kernels=True) for each in setups]
        return Fallback(problem(KERNELS_FAILED, "on the reference kernels"), reference)
    return None


def combined(problems: list[Problem]) -> Problem | None:
    """Joins problems into one condition, with the reason of the first and the messages of all."""
    messages = [problem.message for problem in problems]
    return Problem(problems[0].reason, " It is also ".join(messages)) if problems else None
