"""A model in a folder: its files as they are, or Hugging Face's cache layout (`models--org--name`)."""

from collections.abc import Callable
from pathlib import Path

from safetensors import SafetensorError, safe_open

from hotseat_engine.checkpoint.sources.cache import Hold, lock_folder
from hotseat_engine.checkpoint.sources.interface import LFS_POINTER, SUBFOLDERS, TensorHeader
from hotseat_engine.errors import Unservable


class Folder:
    """A `Source` whose files are already local, so it downloads nothing."""

    def __init__(self, path: Path, revision: str) -> None:
        self.name = str(path)
        self.revision: str | None = None
        if not path.is_dir():
            what = "is a file; name the folder that holds it" if path.exists() else "does not exist"
            raise Unservable("ModelNotFound", f"model folder {path} {what}")
        if (path / "snapshots").is_dir() and not (path / "config.json").exists():
            ref = path / "refs" / revision
            self.revision = ref.read_text().strip() if ref.is_file() else revision
            snapshots = sorted(each.name for each in (path / "snapshots").iterdir() if each.is_dir())
            # A download of one commit writes no refs.
            if self.revision == "main" and len(snapshots) == 1:
                self.revision = snapshots[0]
            path = path / "snapshots" / self.revision
            if not path.is_dir():
                known = ", ".join(snapshots) or "none"
                raise Unservable(
                    "RevisionNotFound", f"{self.name} has no revision {revision}; it has {known}"
                )
        self._root = path
        in_cache = path.parent.name == "snapshots" and len(path.parents) > 2 and lock_folder(path).is_dir()
        # A folder in a model cache must not be trimmed under its reader.
        self.hold = Hold(path) if in_cache else None
        files = [*path.iterdir(), *(file for folder in SUBFOLDERS for file in path.glob(f"{folder}/*"))]
        self.files = frozenset(str(file.relative_to(path)) for file in files if file.is_file())

    def path(self, file: str) -> Path:
        return self._root / file

    def tensors(self, file: str) -> dict[str, TensorHeader]:
        path = self.path(file)
        with path.open("rb") as stream:
            is_pointer = stream.read(len(LFS_POINTER)) == LFS_POINTER
        if is_pointer:
            raise Unservable(
                "CorruptWeights", f"{path} is a Git LFS pointer, not weights; run `git lfs pull`"
            )
        try:
            with safe_open(path, "numpy") as weights:
                views = {name: weights.get_slice(name) for name in weights.keys()}  # noqa: SIM118
                return {name: TensorHeader(v.get_dtype(), tuple(v.get_shape())) for name, v in views.items()}
        except SafetensorError as error:
            raise Unservable(
                "CorruptWeights",
                f"weight file {path} ({path.stat().st_size} bytes) is cut off or corrupt: {error}. "
                "Download or copy it again.",
            ) from error

    def download_bytes(self, files: list[str]) -> int:
        return 0

    def fetch(self, files: list[str], progress: Callable[[int, int], None]) -> Path:
        return self._root
