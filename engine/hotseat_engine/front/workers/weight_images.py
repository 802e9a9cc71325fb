"""What the front does to the weight images' files while it has no worker. See `memory/image_file.py`."""

import os

from hotseat_engine.contract import Problem
from hotseat_engine.ipc.worker_setup import WorkerSetup
from hotseat_shared.sizes import format_size

_COPY_BYTES = 16 * 2**20


def empty_images(setups: list[WorkerSetup]) -> None:
    for setup in setups:
        for descriptor in setup.image_fds:
            os.ftruncate(descriptor, 0)


def move_images_to_disk(setups: list[WorkerSetup]) -> Problem | None:
    """Frees the images' host memory, each once it is whole on disk. Returns why it could not."""
    for setup in setups:
        memory, disk, size = setup.memory_fd, setup.image_fd, setup.image_size
        if memory is None or disk is None:
            continue
        if os.fstat(memory).st_size == size != os.fstat(disk).st_size:
            try:
                _copy(memory, disk, size)
            except OSError as error:
                os.ftruncate(disk, 0)
                message = f"cannot move the weight image of {format_size(size)} to disk: {error.strerror}."
                return Problem("ImageNotWritten", f"{message} Make room there.", transient=True)
        os.ftruncate(memory, 0)
    return None


def _copy(source: int, target: int, size: int) -> None:
    """Copies from the first byte to the last, so that only a whole image has the full size."""
    done = 0
    while done < size:
        done += os.pwrite(target, os.pread(source, _COPY_BYTES, done), done)
