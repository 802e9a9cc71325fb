"""A model on the Hugging Face hub, or in its local cache."""

import io
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants, errors, hf_hub_download, try_to_load_from_cache
from huggingface_hub.file_download import repo_folder_name
from tqdm import tqdm  # type: ignore[import-untyped]

from hotseat_engine.checkpoint.sources import cache, partial_files
from hotseat_engine.checkpoint.sources.folder import Folder
from hotseat_engine.checkpoint.sources.interface import Source, TensorHeader, is_subfolder
from hotseat_engine.errors import Unservable

_TIMEOUT_SECONDS = 30
_CONFIGS = ("config.json", "adapter_config.json")
_TOKEN_ADVICE = "give a token that may read it (hfTokenSecretRef, or HF_TOKEN)"


def cached(repo: str, revision: str) -> Source | None:
    """The local cache's copy of a model or an adapter, which may be incomplete."""
    find = partial(try_to_load_from_cache, repo, revision=revision)
    config = next((path for path in map(find, _CONFIGS) if isinstance(path, str)), None)
    return Folder(Path(config).parents[2], revision) if config else None


def _is_read(path: str) -> bool:
    *folders, _ = path.split("/")
    return not folders or (len(folders) == 1 and is_subfolder(folders[0]))


class Hub:
    """A `Source` on the hub. It resolves its revision to a commit once, and reads every file at that commit.

    It remembers the size of each weight file whose header it has read. `_explain` words the hub's errors.
    """

    def __init__(self, repo: str, revision: str) -> None:
        self.name = repo
        self._asked = revision
        self.revision: str | None = revision
        with self._explained():
            info = HfApi().model_info(repo, revision=revision, timeout=_TIMEOUT_SECONDS)
        self.revision = info.sha
        home = cache.root() / repo_folder_name(repo_id=repo, repo_type="model")
        self._hold = cache.Hold(home / "snapshots" / str(info.sha))
        self._hold.make_room_for_small_files()
        paths = (file.rfilename for file in info.siblings or [])
        self.files = frozenset(filter(_is_read, paths))
        # The weight files' sizes come from their headers, since a mirror of the hub may list none.
        self._sizes: Counter[str] = Counter()

    def path(self, file: str) -> Path:
        with self._explained(), self._hold.filling():
            return Path(hf_hub_download(self.name, file, revision=self.revision))

    def tensors(self, file: str) -> dict[str, TensorHeader]:
        with self._explained():
            header = HfApi().parse_safetensors_file_metadata(
                self.name, file, revision=self.revision, timeout=_TIMEOUT_SECONDS
            )
        self._sizes[file] = max((info.data_offsets[1] for info in header.tensors.values()), default=0)
        return {name: TensorHeader(info.dtype, tuple(info.shape)) for name, info in header.tensors.items()}

    def download_bytes(self, files: list[str]) -> int:
        return sum(self._sizes[file] for file in files)

    def fetch(self, files: list[str], progress: Callable[[int, int], None]) -> Path:
        partial_files.remove_abandoned()
        total, done, size = self.download_bytes(files), 0, 0
        self._hold.make_room(total)

        class Reporter(tqdm):  # type: ignore[misc]
            def __init__(self, *args: Any, **kwargs: Any) -> None:
                super().__init__(*args, **kwargs | {"file": io.StringIO(), "disable": False})

            def display(self, *args: Any, **kwargs: Any) -> None:
                progress(done + min(int(self.n), size), total)

        for file in files:
            size = self._sizes[file]
            with self._explained(), self._hold.filling():
                path = hf_hub_download(self.name, file, revision=self.revision, tqdm_class=Reporter)
            done += size
        folder = Path(path).parents[file.count("/")]
        # A download by commit records no branch. Record it here, so that the cache can resolve it offline.
        if self._asked != self.revision:
            self._hold.record_as(self._asked)
        return folder

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise self._explain(error) from error

    def _explain(self, error: BaseException) -> Unservable:
        if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
            error = error.__cause__
        status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
        name, cause = self.name, " ".join(str(error).split())[:300]
        if isinstance(error, errors.GatedRepoError):
            return Unservable("ModelGated", f"model {name} is gated. Accept its terms, and {_TOKEN_ADVICE}.")
        if isinstance(error, errors.RevisionNotFoundError):
            return Unservable("RevisionNotFound", f"model {name} has no revision {self.revision}")
        if isinstance(error, errors.HFValidationError):
            return Unservable("ModelNotFound", f"{name} is neither a folder nor a hub name like org/name")
        if status in (401, 403, 404):
            return Unservable(
                "ModelNotFound",
                f"model {name} (revision {self.revision}) was not found on the hub, or access is denied "
                f"(HTTP {status}). Check the name; if it is private or gated, {_TOKEN_ADVICE}.",
            )
        if isinstance(error, errors.SafetensorsParsingError):
            return Unservable("CorruptWeights", f"model {name} has a corrupt weight file: {cause}")
        return Unservable(
            "DownloadFailed",
            f"could not get model {name} from {constants.ENDPOINT}: {type(error).__name__}: {cause}",
            transient=True,
        )
