"""Fits a spec to a checkpoint's safetensors headers, and checks that they have the tensors that it needs."""

import itertools
import re

from msgspec.structs import replace

from hotseat_engine.checkpoint.quantization import INSTEAD
from hotseat_engine.checkpoint.sources.interface import Headers
from hotseat_engine.checkpoint.storages import codes_of
from hotseat_engine.errors import Unservable, few
from hotseat_engine.models.layout import stored_tensors
from hotseat_engine.models.scope import Naming
from hotseat_engine.models.spec import ModelSpec
from hotseat_engine.models.tensors import FLOATS

# The prefix of a multimodal checkpoint's text model depends on the version of transformers that wrote it.
_PREFIXES = ("model.language_model.", "language_model.model.", "language_model.")
_HEADS = ("lm_head.weight", "language_model.lm_head.weight")
_KV_SCALES = (".k_scale", ".v_scale", ".kv_scale", ".k_proj.output_scale", ".v_proj.output_scale")
# Old checkpoints store RoPE's frequencies, and only fp8 KV needs its scales.
_UNREAD = "|".join(f".*{re.escape(end)}" for end in ("inv_freq", *_KV_SCALES))
_LORA = re.compile(r"[._]lora_(embedding_)?([ab]|up|down)\b", re.IGNORECASE)
# A wrapper renames many tensors, so a few names show it.
_NAMES_TRIED = 100
MERGE_ADVICE = "Merge the adapter into its base model, as PEFT's merge_and_unload does, and serve the result."


def as_stored(spec: ModelSpec, found: Headers) -> ModelSpec:
    """Returns the spec with this checkpoint's prefix, its head, and its way of storing experts."""
    naming = spec.naming
    prefixes = _PREFIXES if naming.prefix == "model." else ()
    prefix = next((each for each in prefixes if f"{each}{naming.norm}.weight" in found), naming.prefix)
    head = next((each for each in _HEADS if codes_of(found, each)), naming.head)
    embedding = prefix + naming.embedding.removeprefix(naming.prefix)
    kv_scales = tuple((name, header.shape) for name, header in found.items() if name.endswith(_KV_SCALES))
    naming = replace(naming, prefix=prefix, embedding=embedding, head=head, kv_scales=kv_scales)
    if spec.tied_embeddings and codes_of(found, head):
        # As in transformers, a stored head overrides the config. If stored alone, it is the embedding too.
        if naming.embedding in found:
            spec = replace(spec, tied_embeddings=False)
        else:
            naming = replace(naming, embedding=head)
    return replace(spec, naming=_with_experts(spec, naming, found))


def _with_experts(spec: ModelSpec, naming: Naming, found: Headers) -> Naming:
    for index, layer in enumerate(spec.layers):
        if experts := layer.experts:
            names = (experts.names.stacked_gate_up, experts.names.stacked_down)
            stored = [found.get(codes_of(found, naming.layer_prefix(index) + name) or "") for name in names]
            if any(stored):
                # One of the two matrices may be square, but not both, so together they show the orientation.
                columns = [header.shape[1:2] if header else () for header in stored]
                transposed = columns == [(spec.hidden_size,), (experts.inner,)]
                return replace(naming, experts="transposed" if transposed else "joined")
    return naming


def check_tensors(model: str, found: Headers, spec: ModelSpec) -> set[str]:
    """Refuses missing, unexpected and misshapen tensors. Returns the dtypes of its float matrices."""
    wanted, unread = stored_tensors(spec), re.compile("|".join((_UNREAD, *spec.naming.unread)))
    found = {name: header for name, header in found.items() if name in wanted or not unread.fullmatch(name)}
    for name, header in found.items():
        if header.dtype not in FLOATS and (name not in wanted or header.dtype != wanted[name].dtype):
            raise Unservable(
                "UnsupportedQuantization",
                f"tensor {name} of model {model} is {header.dtype}. Only the linear layers and experts of a "
                f"model with a quantization_config may be quantized. {INSTEAD}",
            )
    _check_names(model, sorted(wanted.keys() - found.keys()), sorted(found.keys() - wanted.keys()))
    for name, (shape, _) in wanted.items():
        if found[name].shape != shape:
            raise Unservable(
                "InvalidModel",
                f"tensor {name} of model {model} is {found[name].shape}, but its config says {shape}",
            )
    matrices = (header for name, header in found.items() if name.endswith("weight") and len(header.shape) > 1)
    return {FLOATS[header.dtype] for header in matrices if header.dtype in FLOATS}


def _check_names(model: str, missing: list[str], extra: list[str]) -> None:
    if lora := list(filter(_LORA.search, extra)):
        raise Unservable(
            "InvalidModel", f"model {model} has an adapter's tensors: {few(lora)}. {MERGE_ADVICE}"
        )
    if renamed := _wrapped(extra, missing):
        stored, meant, part = renamed
        how = "under the prefix" if stored.startswith(part) else "whose names have the added part"
        raise Unservable(
            "InvalidModel",
            f"model {model} has tensors {how} `{part}`, such as {stored} for {meant}. Wrappers like "
            "torch.compile's do that. Save the unwrapped model, or take that part out of the names.",
        )
    if renamed := _wrapped(missing, extra):
        meant, stored, part = renamed
        raise Unservable(
            "InvalidModel",
            f"model {model} has tensors whose names lack `{part}`, such as {stored} for {meant}. "
            "Save it from the class that generates text, such as AutoModelForCausalLM. To embed with it, "
            "pass --runner pooling.",
        )
    if missing:
        raise Unservable("CorruptWeights", f"model {model} lacks tensors: {few(missing)}")
    if extra:
        raise Unservable("InvalidModel", f"model {model} has unexpected tensors: {few(extra)}")


def _wrapped(longer: list[str], shorter: list[str]) -> tuple[str, str, str] | None:
    """Finds a name that is one of the `shorter` with a part added. Returns the two names, and that part."""
    known = set(shorter)
    for name in longer[:_NAMES_TRIED]:
        starts = [0, *(dot.end() for dot in re.finditer(r"\.", name[:256]))]
        for start, end in itertools.combinations(starts, 2):
            if (without := name[:start] + name[end:]) in known:
                return name, without, name[start:end]
    return None
