"""A model in a bucket. Its copy has the layout of the hub's, in the same cache, and is trimmed with those."""

import hashlib
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import msgspec
from filelock import FileLock

from hotseat_engine.checkpoint.sources import cache, ranges
from hotseat_engine.checkpoint.sources.folder import Folder
from hotseat_engine.checkpoint.sources.interface import LFS_POINTER, Source, TensorHeader, is_subfolder
from hotseat_engine.checkpoint.sources.object_store import ObjectStore, StoredObject
from hotseat_engine.errors import Unservable, few

# One request for this much brings nearly any file's header. safetensors refuses one that is above the second.
_FIRST_BYTES, _LONGEST_HEADER = 128 * 2**10, 100_000_000
_REF = "main"


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def cached(store: ObjectStore) -> Source | None:
    """The copy that was last downloaded whole, if the cache has one."""
    if not (_home(store) / "refs" / _REF).is_file():
        return None
    copy = Folder(_home(store), _REF)
    copy.name, copy.revision = store.url, None
    return copy


class Bucket:
    """A `Source` in a bucket. It lists the objects once, and reads each as it was then.

    Like a folder it has no revision, since a bucket cannot be asked for what has been overwritten. Each
    listing is a snapshot in the cache, and an object that has not changed is downloaded only once.
    """

    def __init__(self, store: ObjectStore) -> None:
        self.name = store.url
        self.revision: str | None = None
        self._store = store
        self._objects, folders = store.list()
        for folder in filter(is_subfolder, folders):
            self._objects |= store.list(folder)[0]
        if not self._objects:
            inside = f" It has these folders: {few(sorted(folders))}." if folders else ""
            raise Unservable(
                "ModelNotFound", f"model {self.name} has no files. Name the folder that holds them.{inside}"
            )
        self.files = frozenset(self._objects)
        listing = _digest(*sorted(map(_blob_name, self._objects.values())))
        self._hold = cache.Hold(_home(store) / "snapshots" / listing)
        self._hold.make_room_for_small_files()

    def path(self, file: str) -> Path:
        with self._filling():
            return self._copy(file, lambda done: None)

    def tensors(self, file: str) -> dict[str, TensorHeader]:
        stored = self._objects[file]
        first = bytes(self._store.read(stored, 0, min(stored.size, _FIRST_BYTES)))
        if first.startswith(LFS_POINTER):
            raise self._corrupt(file, "it is a Git LFS pointer. Run `git lfs pull`, and upload it again")
        end = 8 + int.from_bytes(first[:8], "little")
        if end > min(stored.size, _LONGEST_HEADER):
            raise self._corrupt(file, "it has no whole header. Upload it again")
        try:
            header = first[8:end] + self._store.read(stored, len(first), end)
            fields = msgspec.json.decode(header, type=dict[str, object])
            fields.pop("__metadata__", None)
            entries = msgspec.convert(fields, dict[str, _Entry])
        except (msgspec.DecodeError, UnicodeError) as error:
            raise self._corrupt(file, f"its header is corrupt ({error}). Upload it again") from error
        if (size := end + max((each.data_offsets[1] for each in entries.values()), default=0)) != stored.size:
            raise self._corrupt(file, f"its header is for a file of {size} bytes. Upload it again")
        return {name: TensorHeader(each.dtype, each.shape) for name, each in entries.items()}

    def download_bytes(self, files: list[str]) -> int:
        return sum(self._objects[file].size for file in files)

    def fetch(self, files: list[str], progress: Callable[[int, int], None]) -> Path:
        total, before = self.download_bytes(files), 0

        def report(done: int) -> None:
            progress(before + done, total)

        self._hold.make_room(total)
        with self._filling():
            for file in files:
                self._copy(file, report)
                before += self._objects[file].size
            self._hold.record_as(_REF)
        return self._hold.snapshot

    def _copy(self, file: str, progress: Callable[[int], None]) -> Path:
        stored, snapshot = self._objects[file], self._hold.snapshot
        link, blob = snapshot / file, snapshot.parents[1] / "blobs" / _blob_name(stored)
        if link.exists():
            return link
        for folder in (link.parent, blob.parent):
            folder.mkdir(parents=True, exist_ok=True)
        with FileLock(cache.lock_folder(snapshot) / f"{blob.name}.lock", mode=0o664):
            if not blob.exists():
                # In the snapshot, a partial file is counted and trimmed with it.
                unfinished = snapshot / f".{blob.name}.partial"
                ranges.download(partial(self._store.read, stored), stored.size, unfinished, blob, progress)
            with suppress(FileExistsError):
                link.symlink_to(os.path.relpath(blob, link.parent))
        return link

    @contextmanager
    def _filling(self) -> Iterator[None]:
        try:
            with self._hold.filling():
                yield
        except OSError as error:
            message = f"cannot keep model {self.name} in {cache.root()}: {error.strerror or error}"
            raise Unservable("DownloadFailed", message, transient=True) from error

    def _corrupt(self, file: str, cause: str) -> Unservable:
        size = self._objects[file].size
        return Unservable(
            "CorruptWeights", f"{file} ({size} bytes) of model {self.name} is not usable: {cause}."
        )


def _home(store: ObjectStore) -> Path:
    """No name on the hub has two dots in a row, so none can lead to this folder."""
    words = "-".join(re.findall(r"[A-Za-z0-9]+", store.url))[:80]
    return cache.root() / f"models--{words}..{_digest(store.place)[:12]}"


def _blob_name(stored: StoredObject) -> str:
    return _digest(stored.key, str(stored.size), stored.version)


def _digest(*parts: str) -> str:
    return hashlib.sha256(msgspec.json.encode(parts)).hexdigest()[:40]
