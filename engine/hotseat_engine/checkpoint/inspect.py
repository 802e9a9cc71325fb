"""Reads a model's config and safetensors headers, and refuses by name what the engine cannot run."""

import json
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from dataclasses import replace as changed
from pathlib import Path
from typing import Any, TypeVar, cast

from msgspec.structs import replace

from hotseat_engine.checkpoint.folder import Folder
from hotseat_engine.checkpoint.hub import Hub, cached
from hotseat_engine.checkpoint.pretrained import config_of
from hotseat_engine.checkpoint.source import Source, TensorHeader
from hotseat_engine.checkpoint.tensors import as_stored, check_tensors, few
from hotseat_engine.errors import Unservable
from hotseat_engine.models.families import ASSISTANTS, FAMILIES, MTP
from hotseat_engine.models.sharding import sharded
from hotseat_engine.models.spec import ITEM_SIZE, DeltaNet, DType, ModelSpec

_INDEX = "model.safetensors.index.json"
_GENERATION = "generation_config.json"
_VOCABULARIES = {"tokenizer.json", "vocab.json"}
_SMALL_FILES = _VOCABULARIES | {
    "added_tokens.json",
    "chat_template.jinja",
    "config.json",
    _GENERATION,
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer_config.json",
}
_Given = TypeVar("_Given")


@dataclass(frozen=True)
class Checkpoint:
    source: Source
    architecture: str
    spec: ModelSpec
    weight_files: list[str]
    generation_config: dict[str, Any]
    end_tokens: frozenset[int]
    # Its weights are stored in another dtype than they are served in.
    converted: bool
    # Where `spec.drafter` has a checkpoint of its own.
    drafter: "Checkpoint | None" = None

    def download(self, progress: Callable[[int, int], None]) -> Path:
        """The folder with every file that serving needs, its weights checked where they now lie."""
        folder = self.source.fetch([*sorted(_SMALL_FILES & self.source.files), *self.weight_files], progress)
        with _readable():
            local = Folder(folder, "main")
            check_tensors(local.name, _headers(local, self.weight_files), self.spec)
        return folder


def inspect(
    model: str,
    revision: str,
    dtype: str,
    *,
    ranks: int = 1,
    experts: bool = False,
    draft_tokens: int = 0,
    mtp: bool = False,
    drafter: str | None = None,
    drafter_revision: str = "main",
) -> Checkpoint:
    """Its spec is rank 0's. The drafter is the model that `drafter` names, or else with `mtp` its own."""
    checkpoint = _opened(model, revision, lambda source: _inspect(source, dtype, mtp and not drafter))
    spec = replace(checkpoint.spec, draft_tokens=draft_tokens)
    if drafter:
        found = _opened(drafter, drafter_revision, lambda source: _inspect_drafter(source, spec))
        checkpoint = changed(checkpoint, drafter=found, converted=checkpoint.converted or found.converted)
        spec = replace(spec, drafter=found.spec)
    return changed(checkpoint, spec=sharded(spec, ranks, experts=experts))


def _opened(model: str, revision: str, read: Callable[[Source], Checkpoint]) -> Checkpoint:
    with _readable():
        if model.startswith(("file://", "/", ".", "~")) or Path(model).is_dir():
            return read(Folder(Path(model.removeprefix("file://")).expanduser().absolute(), revision))
        repo = model.removeprefix("hf://")
        try:
            return read(Hub(repo, revision))
        except Unservable as error:
            # Where the hub cannot be reached, a whole copy in the cache stands in for it.
            with suppress(Unservable):
                if error.problem.transient and (kept := cached(repo, revision)):
                    return read(kept)
            raise


def _inspect(source: Source, dtype: str, mtp: bool) -> Checkpoint:
    config = _read_json(source, "config.json")
    kind, text = str(config.get("model_type")), config.get("text_config")
    texts = [config, text] if isinstance(text, dict) else [config]
    if dtype == "auto":
        stated = (each.get(key) for each in texts for key in ("dtype", "torch_dtype"))
        dtype = next((each for each in stated if each in list(ITEM_SIZE)), "float32")
    spec = _spec(source, config, FAMILIES, cast(DType, dtype))
    weight_files = _weight_files(source)
    headers = _headers(source, weight_files)
    spec = as_stored(spec, headers)
    stored = check_tensors(source.name, headers, spec)
    if mtp:
        if kind not in MTP or not any(name.startswith("mtp.") for name in headers):
            raise Unservable(
                "InvalidArguments",
                f"model {source.name} has no layer for multi-token prediction. In --speculative-config, name "
                "its assistant as `model`, or use the method ngram.",
            )
        drafter = as_stored(_spec(source, config, MTP, spec.dtype), headers)
        stored |= check_tensors(source.name, headers, drafter)
        spec = replace(spec, drafter=drafter)
    if not _VOCABULARIES & source.files:
        raise Unservable("InvalidModel", f"model {source.name} has no tokenizer.json")
    settings = _read_json(source, _GENERATION) if _GENERATION in source.files else {}
    ends = _end_tokens(source, [settings, *texts])
    return Checkpoint(source, kind, spec, weight_files, settings, ends, stored != {spec.dtype})


def _inspect_drafter(source: Source, target: ModelSpec) -> Checkpoint:
    config = _read_json(source, "config.json")
    if (kind := str(config.get("model_type"))) in ASSISTANTS:
        spec = _spec(source, config, ASSISTANTS, target)
    else:
        spec = _spec(source, config, FAMILIES, target.dtype)
    if spec.vocab_size != target.vocab_size:
        raise Unservable(
            "InvalidArguments",
            f"the drafter {source.name} has {spec.vocab_size} tokens and the model {target.vocab_size}. "
            "Use a drafter with the model's vocabulary.",
        )
    if any(isinstance(layer.mixer, DeltaNet) for layer in spec.layers):
        raise Unservable("InvalidArguments", f"the drafter {source.name} has a recurrent state; use another")
    weight_files = _weight_files(source)
    headers = _headers(source, weight_files)
    spec = as_stored(spec, headers)
    stored = check_tensors(source.name, headers, spec)
    return Checkpoint(source, kind, spec, weight_files, {}, frozenset(), stored != {spec.dtype})


def _end_tokens(source: Source, configs: list[dict[str, Any]]) -> frozenset[int]:
    stated: Any = next((each["eos_token_id"] for each in configs if each.get("eos_token_id") is not None), [])
    ends = stated if isinstance(stated, list) else [stated]
    if not all(type(token) is int and 0 <= token < 2**31 for token in ends):
        raise Unservable(
            "InvalidModel", f"eos_token_id of model {source.name} is {stated!r:.80}, not token ids"
        )
    return frozenset(ends)


@contextmanager
def _readable() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Unservable("ModelUnreadable", f"cannot read the model: {error}", transient=True) from error


def _read_json(source: Source, file: str) -> dict[str, Any]:
    if file not in source.files:
        gguf = any(name.endswith(".gguf") for name in source.files)
        advice = "; GGUF is not supported, so use the model's safetensors release" if gguf else ""
        raise Unservable("InvalidModel", f"model {source.name} has no {file}{advice}")
    try:
        content = json.loads(source.path(file).read_bytes(), object_hook=_with_floats)
    except ValueError as error:
        raise Unservable("InvalidModel", f"{file} of model {source.name} is not JSON: {error}") from error
    if not isinstance(content, dict):
        raise Unservable("InvalidModel", f"{file} of model {source.name} is not a JSON object")
    return content


def _with_floats(fields: dict[str, Any]) -> Any:
    """transformers writes an infinite number as an object, which JSON allows."""
    return float(str(fields["__float__"])) if fields.keys() == {"__float__"} else fields


def _spec(
    source: Source,
    config: dict[str, Any],
    families: dict[str, Callable[[Any, _Given], ModelSpec]],
    given: _Given,
) -> ModelSpec:
    kind = str(config.get("model_type"))
    if kind not in families:
        raise Unservable(
            "UnsupportedArchitecture",
            f"model {source.name} has the unsupported architecture {kind} "
            f"(architectures: {config.get('architectures')}). Supported: {', '.join(families)}.",
        )
    if quantization := config.get("quantization_config"):
        method = quantization.get("quant_method", "unnamed") if isinstance(quantization, dict) else "unnamed"
        raise Unservable(
            "UnsupportedQuantization",
            f"model {source.name} uses {method} quantization, which is not supported. "
            "Use its bfloat16, float16 or float32 release.",
        )
    try:
        return families[kind](config_of(config), given)
    except Unservable as error:
        raise Unservable(error.problem.reason, f"model {source.name}: {error}") from error
    except Exception as error:
        raise Unservable("InvalidModel", f"config.json of model {source.name} is invalid: {error}") from error


def _weight_files(source: Source) -> list[str]:
    if "model.safetensors" in source.files:
        return ["model.safetensors"]
    if _INDEX in source.files:
        shards = _read_json(source, _INDEX).get("weight_map")
        if not isinstance(shards, dict):
            raise Unservable("InvalidModel", f"{_INDEX} of model {source.name} has no weight_map")
        files = sorted(set(map(str, shards.values())))
        if missing := [file for file in files if file not in source.files]:
            raise Unservable("CorruptWeights", f"model {source.name} lacks weight files: {few(missing)}")
        return files
    if files := sorted(file for file in source.files if file.endswith(".safetensors")):
        return files
    raise Unservable("InvalidModel", f"model {source.name} has no safetensors weights, the only format read")


def _headers(source: Source, files: list[str]) -> dict[str, TensorHeader]:
    # A large model has a hundred files, and each costs round trips to the hub.
    with ThreadPoolExecutor(8) as pool:
        return {
            name: header for headers in pool.map(source.tensors, files) for name, header in headers.items()
        }
