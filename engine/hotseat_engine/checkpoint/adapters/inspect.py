"""Fits a LoRA adapter to a model from its config and its header, and says why if it does not fit."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from hotseat_engine.checkpoint.adapters.peft_config import (
    CONFIG,
    INVALID,
    UNSUPPORTED,
    LoraConfig,
    lora_config,
)
from hotseat_engine.checkpoint.files import opened
from hotseat_engine.checkpoint.sources.interface import Headers, Source
from hotseat_engine.checkpoint.tensors import MERGE_ADVICE
from hotseat_engine.contract import Adapter
from hotseat_engine.errors import Unservable
from hotseat_engine.models.adapters import EMBEDDING, HEAD, Segment, SlotLayout
from hotseat_engine.models.layout import stored_for
from hotseat_engine.models.spec import ModelSpec
from hotseat_engine.models.tensors import FLOATS

WEIGHTS = "adapter_model.safetensors"
TOO_LARGE = "AdapterTooLarge"
# The highest rank that vLLM takes too.
MOST_RANK = 512

_WRAPPER = "base_model.model."
_HALF = re.compile(r"(?P<module>.+)\.lora_(?:embedding_)?(?P<half>[AB])(?:\.default)?(?:\.weight)?")
_COPY = re.compile(r"(?P<module>.+?)(?:\.base_layer)?\.weight")
# A text model's modules have one of these prefixes, by the class and the version that loaded it.
_PREFIX = re.compile(r"^(model\.)?(language_model\.)?(model\.)?")
# Sources word their faults for models. Any reason that is not here means an invalid adapter.
_REASONS = dict.fromkeys(("ModelNotFound", "RevisionNotFound", "ModelGated"), "AdapterNotFound")
_REASONS |= {"ModelUnreadable": "AdapterUnreadable"}
_REASONS |= {reason: reason for reason in ("DownloadFailed", "HostMemory", UNSUPPORTED, TOO_LARGE)}
T = TypeVar("T")


@dataclass(frozen=True)
class Update:
    """One module's low-rank update: the names of its two tensors, and the factor on their product."""

    a: str
    b: str
    rank: int
    scale: float


@dataclass(frozen=True)
class AdapterCheckpoint:
    """An adapter that fits its model. No weights have been read."""

    source: Source
    # By the names that the model's checkpoint has for the modules.
    updates: dict[str, Update]
    # With an embedding or a head, PEFT saves the model's own table too. These are the adapter's names for
    # such tensors, each with the model's.
    copies: dict[str, str]
    # Its tensors for each module of the vision tower. Only the decoder has slots, so they are never applied.
    tower: list[list[str]]

    @property
    def rank(self) -> int:
        return max(update.rank for update in self.updates.values())

    def rank_of(self, segment: Segment) -> int:
        return update.rank if (update := self.updates.get(segment.module)) else 0


def with_adapter(
    adapter: Adapter, layout: SlotLayout, most_rank: int | None, use: Callable[[AdapterCheckpoint], T]
) -> T:
    """Opens and checks an adapter, and returns what `use` makes of it."""
    with about(adapter):
        return opened(
            adapter.source, adapter.revision, lambda source: use(_inspect(source, layout, most_rank))
        )


@contextmanager
def about(adapter: Adapter) -> Iterator[None]:
    """Makes any `Unservable` one about this adapter."""
    try:
        yield
    except Unservable as error:
        reason, transient = _REASONS.get(error.problem.reason, INVALID), error.problem.transient
        cause = (
            str(error).replace("model folder", "folder").replace("of model ", "of ").removeprefix("model ")
        )
        raise Unservable(reason, f"adapter {adapter.name}: {cause}", transient=transient) from error


def _inspect(source: Source, layout: SlotLayout, most_rank: int | None) -> AdapterCheckpoint:
    config = lora_config(source)
    if "adapter_model.bin" in source.files and WEIGHTS not in source.files:
        raise Unservable(
            UNSUPPORTED,
            "its weights are in adapter_model.bin, a pickle, which is not supported. Load it with PEFT, and "
            f"save it again as {WEIGHTS}.",
        )
    if WEIGHTS not in source.files:
        raise Unservable(INVALID, f"{source.name} has no {WEIGHTS}")
    found = _fitted(source, config, source.tensors(WEIGHTS), layout)
    if found.rank > (most_rank or MOST_RANK):
        way_out = f"--max-lora-rank is {most_rank}. Raise that" if most_rank else f"the most is {MOST_RANK}"
        raise Unservable(TOO_LARGE, f"its rank is {found.rank}, and {way_out}.")
    return found


def _fitted(source: Source, config: LoraConfig, headers: Headers, layout: SlotLayout) -> AdapterCheckpoint:
    spec = layout.spec
    segments = {_PREFIX.sub("", segment.module): segment for segment in layout.segments}
    halves: dict[str, dict[str, str]] = {}
    tower: dict[str, list[str]] = {}
    updates, copies, tower_roots = {}, {}, _tower_roots(spec)
    for name in sorted(headers):
        named = _HALF.fullmatch(own := name.removeprefix(_WRAPPER)) or _COPY.fullmatch(own)
        segment = segments.get(_PREFIX.sub("", named["module"])) if named else None
        if segment is None and any(re.fullmatch(pattern, own) for pattern in spec.naming.unread):
            if _root(own) in tower_roots:
                tower.setdefault(named["module"] if named and named.re is _HALF else name, []).append(name)
            continue
        if headers[name].dtype not in FLOATS:
            raise Unservable(INVALID, f"tensor {name} is {headers[name].dtype}, and not a float")
        if named and segment and named.re is _HALF:
            halves.setdefault(named["module"], {})[named["half"]] = name
        elif segment and segment.layer in (EMBEDDING, HEAD):
            _require_same_tokens(name, headers[name].shape, spec.vocab_size)
            own_head = segment.layer == HEAD and not spec.tied_embeddings
            copies[name] = spec.naming.head if own_head else spec.naming.embedding
        else:
            raise _stray(name)
    for module, names in halves.items():
        segment = segments[_PREFIX.sub("", module)]
        if config.ensure_weight_tying and segment.layer in (EMBEDDING, HEAD):
            raise Unservable(
                UNSUPPORTED, f"{CONFIG} sets ensure_weight_tying, which is not supported. {MERGE_ADVICE}"
            )
        updates[segment.module] = _update(module, names, config, headers, segment)
    if not updates:
        raise Unservable(INVALID, f"{WEIGHTS} has no LoRA tensors for the model's text layers")
    return AdapterCheckpoint(source, updates, copies, list(tower.values()))


def _tower_roots(spec: ModelSpec) -> set[str]:
    """The outermost modules of the vision tower and its projector."""
    if spec.tower is None:
        return set()
    return set(map(_root, stored_for(list(spec.tower.weights(spec)), spec.tower.format)))


def _root(name: str) -> str:
    return _PREFIX.sub("", name).partition(".")[0]


def _require_same_tokens(name: str, shape: tuple[int, ...], tokens: int) -> None:
    if shape and shape[0] != tokens:
        raise Unservable(
            UNSUPPORTED,
            f"tensor {name} has {shape[0]} tokens and the model has {tokens}. A resized embedding is not "
            f"supported. {MERGE_ADVICE}",
        )


def _update(
    module: str, names: dict[str, str], config: LoraConfig, headers: Headers, segment: Segment
) -> Update:
    rank, (outputs, inputs) = config.rank(module), segment.whole
    for half, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
        if half not in names:
            raise Unservable(INVALID, f"{WEIGHTS} lacks lora_{half} of {module}")
        if (found := headers[names[half]].shape) != shape:
            raise Unservable(
                INVALID,
                f"tensor {names[half]} has the shape {found}, but this model and the rank in {CONFIG} need "
                f"{shape}. Check that it was made for this model.",
            )
    return Update(names["A"], names["B"], rank, config.scale(module))


def _stray(name: str) -> Unservable:
    if re.search(r"\.experts\.|\.block_sparse_moe\.(in|out)put_linear\.", name):
        return Unservable(UNSUPPORTED, f"it adapts experts ({name}), which is not supported. {MERGE_ADVICE}")
    if _HALF.fullmatch(name):
        message = f"the model has no linear layer for tensor {name}. Check that it was made for this model."
        return Unservable(INVALID, message)
    return Unservable(
        UNSUPPORTED, f"tensor {name} is not a LoRA matrix, which is all that is supported. {MERGE_ADVICE}"
    )
