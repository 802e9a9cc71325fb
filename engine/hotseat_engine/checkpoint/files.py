"""Opens a model wherever it is, and reads its JSON files and safetensors headers."""

import json
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from hotseat_engine.checkpoint.quantization import unsupported
from hotseat_engine.checkpoint.sources.folder import Folder
from hotseat_engine.checkpoint.sources.hub import Hub, cached
from hotseat_engine.checkpoint.sources.interface import TEMPLATES_FOLDER, Headers, Source
from hotseat_engine.errors import Unservable, few

_INDEX = "model.safetensors.index.json"
# Any one of these makes a tokenizer.
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tekken.json")
_TOKENIZER_FILES = (
    *_VOCABULARIES,
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "merges.txt",
    "processor_config.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
    "tokenizer.*.json",
    f"{TEMPLATES_FOLDER}/*.jinja",
)
T = TypeVar("T")


def opened(model: str, revision: str, read: Callable[[Source], T]) -> T:
    """Calls `read` with the model's source, which is a folder, a bucket or a repository on the hub."""
    with readable():
        if model.endswith(".gguf") and Path(model.removeprefix("file://")).is_file():
            raise unsupported(model, "GGUF")
        if model.startswith(("file://", "/", ".", "~")) or Path(model).is_dir():
            return read(Folder(Path(model.removeprefix("file://")).expanduser().absolute(), revision))
        source, copy = _remote(model, revision)
        try:
            return read(source())
        except Unservable as error:
            # If the source cannot be reached, a complete copy in the local cache is read instead.
            with suppress(Unservable):
                if error.problem.transient and (kept := copy()):
                    return read(kept)
            raise


def _remote(model: str, revision: str) -> tuple[Callable[[], Source], Callable[[], Source | None]]:
    """Returns the ways to open a model's source, and its copy in the cache."""
    if model.startswith(("s3://", "gs://", "az://")):
        # Only a model in a bucket needs obstore.
        from hotseat_engine.checkpoint.sources import bucket, object_store

        store = object_store.ObjectStore(model)
        return partial(bucket.Bucket, store), partial(bucket.cached, store)
    repo = model.removeprefix("hf://")
    return partial(Hub, repo, revision), partial(cached, repo, revision)


@contextmanager
def readable() -> Iterator[None]:
    """Turns an I/O error into a problem that is worth a retry."""
    try:
        yield
    except OSError as error:
        raise Unservable("ModelUnreadable", f"cannot read the model: {error}", transient=True) from error


def read_json(source: Source, file: str) -> dict[str, Any]:
    if file not in source.files:
        raise _lacking(source, file)
    try:
        content = json.loads(source.path(file).read_bytes(), object_hook=_with_floats)
    except ValueError as error:
        raise Unservable("InvalidModel", f"{file} of model {source.name} is not JSON: {error}") from error
    if not isinstance(content, dict):
        raise Unservable("InvalidModel", f"{file} of model {source.name} is not a JSON object")
    return content


def _lacking(source: Source, what: str) -> Unservable:
    if any(name.endswith(".gguf") for name in source.files):
        return unsupported(source.name, "GGUF")
    return Unservable("InvalidModel", f"model {source.name} has no {what}")


def _with_floats(fields: dict[str, Any]) -> Any:
    """Reads the object that transformers writes for an infinite number, which JSON cannot express."""
    return float(str(fields["__float__"])) if fields.keys() == {"__float__"} else fields


def weight_files_of(source: Source) -> list[str]:
    if "model.safetensors" in source.files:
        return ["model.safetensors"]
    if _INDEX in source.files:
        shards = read_json(source, _INDEX).get("weight_map")
        if not isinstance(shards, dict):
            raise Unservable("InvalidModel", f"{_INDEX} of model {source.name} has no weight_map")
        files = sorted(set(map(str, shards.values())))
        if missing := [file for file in files if file not in source.files]:
            raise Unservable("CorruptWeights", f"model {source.name} lacks weight files: {few(missing)}")
        return files
    if files := sorted(file for file in source.files if file.endswith(".safetensors") and "/" not in file):
        # Mistral publishes the same weights a second time, under its own names.
        return [file for file in files if not file.startswith("consolidated")] or files
    raise _lacking(source, "safetensors weights, the only format read")


def tokenizer_files_of(source: Source) -> list[str]:
    """The files that may hold a tokenizer or a chat template."""
    return sorted(file for file in source.files if any(fnmatchcase(file, name) for name in _TOKENIZER_FILES))


def require_tokenizer(source: Source) -> None:
    if source.files.isdisjoint(_VOCABULARIES):
        raise Unservable(
            "InvalidModel",
            f"model {source.name} has no {' or '.join(_VOCABULARIES)}. Add the tokenizer of its base model.",
        )


def read_headers(source: Source, files: list[str]) -> Headers:
    """The stages of a pooling head all use the same names, so a tensor in a subfolder has that before it."""
    # A large model has a hundred files, and each costs round trips to the hub.
    with ThreadPoolExecutor(8) as pool:
        return {
            "".join(file.rpartition("/")[:2]) + name: header
            for file, headers in zip(files, pool.map(source.tensors, files), strict=True)
            for name, header in headers.items()
        }
