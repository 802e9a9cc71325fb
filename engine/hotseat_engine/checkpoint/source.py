"""What the engine needs from a place that keeps a model."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol


@dataclass(frozen=True)
class TensorHeader:
    dtype: str
    shape: tuple[int, ...]


class Source(Protocol):
    # How the user named it.
    name: str
    # The commit, where there is one.
    revision: str | None
    # The names of its top-level files.
    files: frozenset[str]

    def path(self, file: str) -> Path:
        """Where a small file can be read."""

    def tensors(self, file: str) -> dict[str, TensorHeader]:
        """The header of a safetensors file, without its weights."""

    def download_bytes(self, files: list[str]) -> int:
        """What `fetch` would write to an empty cache for these weight files, once their headers are read."""

    def fetch(self, files: list[str], progress: Callable[[int, int], None]) -> Path:
        """A folder that has these files. `progress` hears of bytes done and bytes in all."""
