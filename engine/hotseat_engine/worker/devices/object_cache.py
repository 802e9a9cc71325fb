"""Keeps the CPU's compiled kernels on disk, as Triton does a GPU's."""

import hashlib
import logging
from pathlib import Path

from hotseat_shared.stored import write_whole

log = logging.getLogger(__name__)

# Another layout of the files gets another folder.
_FOLDER = "cpu-1"
_DIGEST_BYTES = 32


class ObjectFolder:
    """The compiler's cache, with a file for each kernel. Engines may share the folder, and anyone empty it.

    A file begins with a digest of the rest, since damaged machine code would crash every worker that ran it.
    """

    def __init__(self, kernel_cache: Path) -> None:
        self._folder = kernel_cache / _FOLDER

    def get(self, key: str) -> bytes | None:
        try:
            stored = (self._folder / key).read_bytes()
        except OSError:
            return None
        digest, machine_code = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        return machine_code if digest == hashlib.sha256(machine_code).digest() else None

    def __setitem__(self, key: str, machine_code: bytes) -> None:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            write_whole(self._folder / key, hashlib.sha256(machine_code).digest() + machine_code)
        except OSError as error:
            log.warning("the next worker will compile a kernel again, since it cannot be kept: %s", error)
