"""The short life of a process that writes a rank's weight image, before the replica asks for a turn."""

import contextlib
from collections.abc import Callable
from pathlib import Path

from hotseat_engine.ipc.heartbeat import HeartbeatWriter, Phase
from hotseat_engine.ipc.messages import ImageProgress
from hotseat_engine.ipc.worker_setup import WorkerSetup
from hotseat_engine.memory.host import near
from hotseat_engine.memory.image_file import ImageFiles, Parts
from hotseat_engine.models.weights import image_parts
from hotseat_engine.worker.devices.cpu import limit_threads

# The front hears of the progress about this many times.
_REPORTS = 20


def write_image(
    setup: WorkerSetup, heartbeat: HeartbeatWriter, send: Callable[[ImageProgress], None]
) -> None:
    """Reads, cuts and converts the checkpoint into the front's file. It never touches the device."""
    heartbeat.enter(Phase.READING)
    limit_threads(ranks=setup.ranks)
    # The image is written from the CPUs near the GPU, which may be fewer than this rank's share of all.
    with near(setup.near_cpus):
        limit_threads()
    # A file in memory counts toward no process's size, so the OOM killer would otherwise pick a bystander.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")

    def reported(parts: Parts) -> Parts:
        unwritten = last_told = size = setup.image_size
        for offset, part in parts:
            yield offset, part
            heartbeat.tick()
            unwritten -= len(part)
            if 0 < unwritten <= last_told - size / _REPORTS:
                send(ImageProgress(setup.rank, last_told := unwritten))

    with contextlib.closing(ImageFiles(setup)) as files:
        files.make(reported(image_parts(setup.spec, setup.weight_files, setup.drafter_files)))
    heartbeat.enter(Phase.WRITTEN)
    send(ImageProgress(setup.rank, 0))
