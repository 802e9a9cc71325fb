"""How many slots for LoRA adapters a model gets, how large they are, and what that does to its footprint."""

import logging
from concurrent.futures import ThreadPoolExecutor

from msgspec.structs import replace

from hotseat_engine.checkpoint.adapters.inspect import TOO_LARGE, with_adapter
from hotseat_engine.config.options import Options
from hotseat_engine.contract import Adapter, Footprint, ModelSize
from hotseat_engine.errors import Unservable
from hotseat_engine.models.adapters import NO_SLOTS, SlotLayout, Slots
from hotseat_engine.models.spec import ModelSpec
from hotseat_shared.sizes import format_size

log = logging.getLogger(__name__)

# The rank that is assumed until an adapter is known, as in vLLM.
_USUAL_RANK = 16
# By default there are at most this many slots. Beyond the adapters that are listed, they take at most this
# share of the weights' size, or this many bytes if that is more.
_SLOTS, _SPARE_SHARE, _SPARE_BYTES = 8, 0.1, 256 * 2**20
# By default host memory holds this many adapters, within this share of the weights or this many bytes.
_ON_HOST, _HOST_SHARE, _HOST_BYTES = 128, 0.25, 2**30
# No adapter lowers the longest request below this, which is also the least that placement accepts.
_SHORTEST = 256


def wanted_slots(
    layout: SlotLayout, options: Options, weights: int, *, rank: int = 0, size: int = 0, listed: int = 0
) -> Slots:
    """The slots for `listed` adapters, of which none has a higher `rank` or takes more than `size` bytes.

    They have room for every linear layer at that rank, so that most later adapters fit them too.
    """
    rank = options.max_lora_rank or rank or _USUAL_RANK
    size = max(size, layout.size_at(rank))
    spare = int(max(weights * _SPARE_SHARE, _SPARE_BYTES) // size)
    return Slots(options.max_loras or min(max(listed, spare, 2), _SLOTS), size, rank)


def fitted_slots(
    slots: Slots, plain: Footprint, options: Options, room: int, *, may_shorten: bool
) -> tuple[Slots, Footprint]:
    """Lowers what the user left to its default, until the model and its slots fit in `room` bytes.

    The longest request gives way first, down to half. Then there are fewer slots, and then it falls further.
    """
    counts = [slots.count] if options.max_loras else range(slots.count, 0, -1)
    shortest = min(_SHORTEST, plain.max_model_len)
    for count in counts:
        footprint = _with_slots(plain, fewer := replace(slots, count=count))
        fitting = footprint.shortened(room) if may_shorten else footprint
        least = shortest if count == counts[-1] else max(plain.max_model_len // 2 + 1, shortest)
        if fitting.minimum <= room and fitting.max_model_len >= least:
            return fewer, fitting
    raise Unservable(
        TOO_LARGE,
        f"with {format_size(fewer.total)} of slots for adapters, the model needs "
        f"{format_size(footprint.minimum)} on its device, and has {format_size(room)}. "
        "Lower --max-loras, --max-lora-rank or maxModelLen (--max-model-len), or raise gpu.maxMemory.",
    )


def adapter_memory(layout: SlotLayout, options: Options, weights: int) -> int:
    """The most host memory that a replica's adapters take, over all ranks."""
    each, ranks = wanted_slots(layout, options, weights).size, layout.spec.shard.ranks
    if options.max_cpu_loras:
        return options.max_cpu_loras * each * ranks
    return min(_ON_HOST * each * ranks, max(int(weights * ranks * _HOST_SHARE), _HOST_BYTES))


def with_adapters(size: ModelSize, spec: ModelSpec, options: Options) -> ModelSize:
    """Adds what adapters take to a model's size. A bad adapter takes nothing, since it will fail alone."""
    if spec.pooler:
        return size
    layout, weights = SlotLayout.of(spec), size.cpu.weights

    def need(adapter: Adapter) -> tuple[int, int] | None:
        try:
            return with_adapter(
                adapter,
                layout,
                options.max_lora_rank,
                lambda found: (found.rank, layout.place(found.rank_of)[1]),
            )
        except Unservable as error:
            log.warning("%s", error)
            return None

    with ThreadPoolExecutor(8) as pool:
        needs = list(filter(None, pool.map(need, options.lora_modules)))
    rank, largest = map(max, zip((0, 0), *needs, strict=True))
    slots = wanted_slots(layout, options, weights, rank=rank, size=largest, listed=len(options.lora_modules))
    now = slots if needs or options.enable_lora else NO_SLOTS
    return replace(
        size,
        cpu=_with_slots(size.cpu, now),
        cuda=_with_slots(size.cuda, now),
        adapter_slots=slots.total - now.total,
        adapter_memory=adapter_memory(layout, options, weights),
    )


def _with_slots(footprint: Footprint, slots: Slots) -> Footprint:
    """Slots count as weights, so an operator of any release books them."""
    return replace(footprint, weights=footprint.weights + slots.total)
