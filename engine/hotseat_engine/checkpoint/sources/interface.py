"""What the engine needs from a place that keeps a model."""

from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Protocol

# This subfolder has a model's named chat templates, such as one for tool use.
TEMPLATES_FOLDER = "additional_chat_templates"
# The subfolders that are read. sentence-transformers numbers those of its stages, as in `1_Pooling`.
SUBFOLDERS = (TEMPLATES_FOLDER, "[0-9]*_*")
# A clone without Git LFS has a text that begins like this in the place of each large file.
LFS_POINTER = b"version https://git-lfs."


def is_subfolder(name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in SUBFOLDERS)


@dataclass(frozen=True)
class TensorHeader:
    dtype: str
    shape: tuple[int, ...]


# A checkpoint's tensors, by name.
Headers = dict[str, TensorHeader]


class Source(Protocol):
    # The model's name as the user gave it.
    name: str
    # The commit, where there is one.
    revision: str | None
    # The names of its top-level files, and the paths of those in `SUBFOLDERS`.
    files: frozenset[str]

    def path(self, file: str) -> Path:
        """The local path of a small file, which is downloaded first if need be."""

    def tensors(self, file: str) -> dict[str, TensorHeader]:
        """The header of a safetensors file, without its weights."""

    def download_bytes(self, files: list[str]) -> int:
        """What `fetch` would write to an empty cache for these weight files, once their headers are read."""

    def fetch(self, files: list[str], progress: Callable[[int, int], None]) -> Path:
        """Returns a folder that has these files. `progress` is called with the bytes done and the total."""
