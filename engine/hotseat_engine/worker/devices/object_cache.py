"""Keeps the CPU's compiled kernels on disk, as Triton does a GPU's, and the choices among them."""

import contextlib
import hashlib
import itertools
import logging
import os
import secrets
from pathlib import Path

from hotseat_shared.stored import write_whole

log = logging.getLogger(__name__)

# Another layout of the files gets another folder.
_FOLDER = "cpu-1"
_DIGEST_BYTES = 32


class ObjectFolder:
    """The compiler's cache, with a file for each key. Engines may share the folder, and anyone empty it.

    A file begins with a digest of the rest, since damaged machine code would crash every worker that ran it.
    """

    def __init__(self, kernel_cache: Path) -> None:
        self._folder = kernel_cache / _FOLDER

    def get(self, key: str) -> bytes | None:
        return self._find(key)[1]

    def __setitem__(self, key: str, machine_code: bytes) -> None:
        try:
            self._write(self._folder / key, machine_code)
        except OSError as error:
            log.warning("the next worker will compile a kernel again, since it cannot be kept: %s", error)

    def setdefault(self, key: str, content: bytes) -> bytes | None:
        """Of workers that race, one makes the link. No lock is held, so none waits for a stopped one."""
        draft = self._folder / f".{secrets.token_hex(8)}.draft"
        try:
            self._write(draft, content)
            path, kept = self._find(key)
            if kept is None:
                with contextlib.suppress(FileExistsError):
                    os.link(draft, path)
        except OSError as error:
            log.warning("serving with the usual kernels, since the timed choice cannot be kept: %s", error)
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()
        return self.get(key)

    def _find(self, key: str) -> tuple[Path, bytes | None]:
        """Returns the key's first sound file and its content, or else its first free name.

        Replacing a damaged file could undo another worker's repair, so the repair takes the next name.
        """
        path = self._folder / key
        for repairs in itertools.count(1):
            if not os.path.lexists(path):
                break
            with contextlib.suppress(OSError):
                stored = path.read_bytes()
                if stored[:_DIGEST_BYTES] == hashlib.sha256(stored[_DIGEST_BYTES:]).digest():
                    return path, stored[_DIGEST_BYTES:]
            path = self._folder / f"{key}.{repairs}"
        return path, None

    def _write(self, path: Path, content: bytes) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        write_whole(path, hashlib.sha256(content).digest() + content)
