"""Reads a model's config and safetensors headers, and says why if the engine cannot run it."""

from collections.abc import Callable
from dataclasses import dataclass
from dataclasses import replace as changed
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast, get_args

from msgspec.structs import replace

from hotseat_engine.checkpoint.files import (
    opened,
    read_headers,
    read_json,
    readable,
    require_tokenizer,
    tokenizer_files_of,
    weight_files_of,
)
from hotseat_engine.checkpoint.overrides import overridden
from hotseat_engine.checkpoint.pooling.task import Pooling, pooling_of
from hotseat_engine.checkpoint.pooling.text_settings import TextSettings
from hotseat_engine.checkpoint.pretrained import config_of
from hotseat_engine.checkpoint.quantization import SIDE_FILES, Declared, declared_by
from hotseat_engine.checkpoint.sources.folder import Folder
from hotseat_engine.checkpoint.sources.interface import Source
from hotseat_engine.checkpoint.storages import as_asked, with_format
from hotseat_engine.checkpoint.tensors import as_stored, check_tensors
from hotseat_engine.checkpoint.tower import PROCESSOR_FILES, with_tower
from hotseat_engine.errors import Unservable
from hotseat_engine.models.families import ASSISTANTS, FAMILIES, MTP, Family
from hotseat_engine.models.families.bert import ENCODERS
from hotseat_engine.models.sharding import sharded
from hotseat_engine.models.spec import ModelSpec
from hotseat_engine.models.tensors import FLOATS, DType

_ADAPTER = "adapter_config.json"
_GENERATION = "generation_config.json"
_Given = TypeVar("_Given")


@dataclass(frozen=True)
class Checkpoint:
    """A model that the engine can run, as its config and headers describe it. No weights have been read."""

    source: Source
    architecture: str
    spec: ModelSpec
    weight_files: list[str]
    generation_config: dict[str, Any]
    end_tokens: frozenset[int]
    # True if its weights are stored in another dtype than the one they are served in.
    converted: bool
    # Set if `spec.drafter` has a checkpoint of its own.
    drafter: "Checkpoint | None" = None
    # What its plain weights are quantized to as they load. It makes another model of the same files.
    quantized_at_load: str | None = None
    # Set for a model that embeds or reranks.
    text: TextSettings | None = None
    # The files of sentence-transformers that describe it.
    module_files: tuple[str, ...] = ()
    # Why a multimodal model has no `spec.tower`, as a clause about it.
    no_images: str = ""

    @property
    def download_bytes(self) -> int:
        return self.source.download_bytes(self.weight_files) + (
            self.drafter.download_bytes if self.drafter else 0
        )

    @property
    def files(self) -> list[str]:
        """Every file that serving needs."""
        processor = PROCESSOR_FILES if self.spec.tower else ()
        configs = sorted({"config.json", _GENERATION, *SIDE_FILES, *processor} & self.source.files)
        return [*configs, *self.module_files, *tokenizer_files_of(self.source), *self.weight_files]

    def download(self, progress: Callable[[int, int], None]) -> Path:
        """Fetches the files, checks the local headers, and returns the folder."""
        folder = self.source.fetch(self.files, progress)
        with readable():
            local = Folder(folder, "main")
            check_tensors(local.name, read_headers(local, self.weight_files), self.spec)
        if local.hold:
            local.hold.keep()
        return folder


def inspect(
    model: str,
    revision: str,
    dtype: str,
    *,
    runner: str = "auto",
    quantization: str | None = None,
    ranks: int = 1,
    experts: bool = False,
    kv_dtype: str = "auto",
    overrides: dict[str, Any] | None = None,
    draft_tokens: int = 0,
    mtp: bool = False,
    drafter: str | None = None,
    drafter_revision: str = "main",
) -> Checkpoint:
    """Reads and checks a model. The result's spec is that of rank 0.

    Its drafter is the model that `drafter` names or else, with `mtp`, the model's own prediction layer.
    """

    def read(source: Source) -> Checkpoint:
        config = overridden(_config(source), overrides or {})
        pooling = pooling_of(source, config, runner)
        if pooling and (draft_tokens or mtp or drafter):
            raise Unservable(
                "InvalidArguments",
                f"model {source.name} embeds or reranks, and so has no tokens to draft. Leave "
                "--speculative-config out.",
            )
        return _inspect(source, config, pooling, dtype, quantization, mtp and not drafter)

    checkpoint = opened(model, revision, read)
    spec = replace(checkpoint.spec, draft_tokens=draft_tokens)
    if drafter:
        found = opened(drafter, drafter_revision, lambda source: _inspect_drafter(source, spec))
        checkpoint = changed(checkpoint, drafter=found, converted=checkpoint.converted or found.converted)
        spec = replace(spec, drafter=found.spec)
    if spec.drafter:
        # It catches up on the accepted drafts in one decode.
        spec = replace(spec, drafter=replace(spec.drafter, draft_tokens=draft_tokens))
    return changed(checkpoint, spec=sharded(_with_kv_dtype(spec, kv_dtype), ranks, experts=experts))


def _with_kv_dtype(spec: ModelSpec, kv_dtype: str) -> ModelSpec:
    if spec.pooler:
        return spec
    if kv_dtype not in ("auto", "fp8", spec.dtype):
        raise Unservable(
            "InvalidArguments",
            f"--kv-cache-dtype is {kv_dtype}, and the model is served in {spec.dtype}. Use auto or fp8, or "
            f"set dtype to {kv_dtype} too.",
        )
    drafter = spec.drafter and _with_kv_dtype(spec.drafter, kv_dtype)
    return replace(spec, fp8_kv=kv_dtype == "fp8", drafter=drafter)


def _inspect(
    source: Source,
    config: dict[str, Any],
    pooling: Pooling | None,
    dtype: str,
    quantization: str | None,
    mtp: bool,
) -> Checkpoint:
    kind, text = str(config.get("model_type")), config.get("text_config")
    texts = [config, text] if isinstance(text, dict) else [config]
    if dtype == "auto":
        stated = (each.get(key) for each in texts for key in ("dtype", "torch_dtype"))
        dtype = next((str(each) for each in stated if each in get_args(DType)), dtype)
    families = FAMILIES | ENCODERS
    if pooling:
        families = {name: partial(_for_pooling, family) for name, family in families.items()}
    spec = _spec(source, config, families, cast(DType, "float32" if dtype == "auto" else dtype))
    declared = _declared(source, config)
    weight_files = [*weight_files_of(source), *(pooling.modules.weight_files if pooling else ())]
    headers = read_headers(source, weight_files)
    spec = pooling.fitted(spec, headers) if pooling else as_stored(spec, headers)
    spec = with_format(source.name, spec, headers, declared)
    if dtype == "auto" and (embedding := headers.get(spec.naming.embedding)):
        spec = replace(spec, dtype=FLOATS.get(embedding.dtype, spec.dtype))
    stored = check_tensors(source.name, headers, spec)
    as_read, spec = spec.format, as_asked(source.name, spec, headers, declared, quantization)
    if mtp:
        drafter = _spec(source, config, MTP, spec.dtype) if kind in MTP else None
        drafter = drafter and as_stored(drafter, headers)
        if not drafter or not any(name.startswith(drafter.naming.layer_prefix(0)) for name in headers):
            raise Unservable(
                "InvalidArguments",
                f"model {source.name} has no layer for multi-token prediction. In --speculative-config, name "
                "its assistant as `model`, or use the method ngram.",
            )
        drafter = with_format(source.name, drafter, headers, declared)
        stored |= check_tensors(source.name, headers, drafter)
        spec = replace(spec, drafter=drafter)
    require_tokenizer(source)
    settings = read_json(source, _GENERATION) if _GENERATION in source.files else {}
    ends = _end_tokens(source, [settings, *texts])
    at_load = quantization if spec.format != as_read else None
    converted = stored != {spec.dtype} or at_load is not None
    checkpoint = Checkpoint(
        source, kind, spec, weight_files, settings, ends, converted, quantized_at_load=at_load
    )
    if pooling:
        return changed(checkpoint, text=pooling.text_settings(spec), module_files=pooling.modules.files)
    spec, no_images = with_tower(source, config, spec, headers, declared)
    return changed(checkpoint, spec=spec, no_images=no_images)


def _for_pooling(family: Family, config: Any, dtype: DType) -> ModelSpec:
    """Gemma's family refuses attention in both directions, which for a pooling model `Pooler` states."""
    if getattr(config, "use_bidirectional_attention", None) is True:
        config.use_bidirectional_attention = False
    return family(config, dtype)


def _inspect_drafter(source: Source, target: ModelSpec) -> Checkpoint:
    config = _config(source)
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
    if spec.has_state:
        raise Unservable("InvalidArguments", f"the drafter {source.name} has a recurrent state; use another")
    declared = _declared(source, config)
    weight_files = weight_files_of(source)
    headers = read_headers(source, weight_files)
    spec = with_format(source.name, as_stored(spec, headers), headers, declared)
    stored = check_tensors(source.name, headers, spec)
    return Checkpoint(source, kind, spec, weight_files, {}, frozenset(), stored != {spec.dtype})


def _config(source: Source) -> dict[str, Any]:
    """Some trainers save the base model's config.json beside an adapter, so the weights decide."""
    weights = {file for file in source.files if file.endswith(".safetensors")}
    whole = "config.json" in source.files and weights - {"adapter_model.safetensors"}
    if _ADAPTER in source.files and not whole:
        base = read_json(source, _ADAPTER).get("base_model_name_or_path")
        of = f" of {base!s:.200}" if base else ""
        raise Unservable(
            "InvalidModel",
            f"{source.name} is an adapter{of}, not a whole model. Serve its base model, and list it in "
            "spec.adapters (--lora-modules).",
        )
    return read_json(source, "config.json")


def _declared(source: Source, config: dict[str, Any]) -> Declared | None:
    return declared_by(source.name, config, source.files, partial(read_json, source))


def _end_tokens(source: Source, configs: list[dict[str, Any]]) -> frozenset[int]:
    stated: Any = next((each["eos_token_id"] for each in configs if each.get("eos_token_id") is not None), [])
    ends = stated if isinstance(stated, list) else [stated]
    if not all(type(token) is int and 0 <= token < 2**31 for token in ends):
        raise Unservable(
            "InvalidModel", f"eos_token_id of model {source.name} is {stated!r:.80}, not token ids"
        )
    return frozenset(ends)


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
    try:
        return families[kind](config_of(config), given)
    except Unservable as error:
        raise Unservable(error.problem.reason, f"model {source.name}: {error}") from error
    except Exception as error:
        raise Unservable("InvalidModel", f"config.json of model {source.name} is invalid: {error}") from error
