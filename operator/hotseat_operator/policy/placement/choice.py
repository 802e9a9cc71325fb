"""Which GPU a new replica goes to, or which like GPUs of one node."""

from collections import defaultdict
from dataclasses import dataclass, replace

import msgspec

from hotseat_engine.contract import DeviceKind, Footprint, ModelSize, Problem, rank_memory, tower_costs_length
from hotseat_operator.api.model_deployment import ModelDeployment, Spec
from hotseat_operator.api.shared_gpu import PRODUCT_LABEL
from hotseat_operator.policy.cordon import NO_GPU
from hotseat_operator.policy.placement.gpu_load import GpuLoad, Resident
from hotseat_operator.policy.placement.host_pool import Budget, Ceiling, Shortage, spare_in_budget
from hotseat_operator.policy.terms import Terms
from hotseat_operator.policy.usage import Usage
from hotseat_shared.sizes import format_size

# A length that has to be lowered leaves this share of the GPU for sleeping neighbours' overhead.
_NEIGHBOURS_SHARE = 0.1
# Lowered below this, a model would be of no use, and is refused instead.
_SHORTEST = 256
# A turn is expected to hold the KV of this many tokens, however long its model's requests may be.
_USUAL_TOKENS = 4096


@dataclass(frozen=True)
class Placement:
    # The GPUs are in the order of their names, which is that of the replica's ranks.
    gpus: tuple[str, ...]
    # What the replica needs on each of them, at the length that they can hold.
    footprint: Footprint
    # What a turn takes with its longest request, and what one usually takes.
    floor: int
    usual: int = 0
    # True if its pool for KV is the default, and what has lowered that pool, if anything has.
    pool_yields: bool = False
    pool_lowered_by: str = ""
    # True if the footprint holds slots for adapters, and the host memory that those may then take.
    adapted: bool = False
    adapter_memory: int = 0
    # The host memory for its images, and why it goes without the vision tower that it could have.
    image_memory: int = 0
    text_only: str = ""

    @property
    def gpu(self) -> str:
        """The GPU of rank 0."""
        return self.gpus[0]

    def default_pool(self, spec: Spec) -> int:
        """Returns the pool of all its ranks together, or 0 if the user gave its size."""
        return spec.gpu.count * self.footprint.host_kv if self.pool_yields else 0

    def under(self, ceiling: Ceiling, spec: Spec) -> "Placement":
        """Returns this placement with a default pool no larger than the ceiling allows."""
        if self.default_pool(spec) <= ceiling.pool:
            return self
        footprint = self.footprint.with_host_kv(ceiling.pool // spec.gpu.count)
        return replace(self, footprint=footprint, pool_lowered_by=ceiling.cause)


class Bounds(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    """The memory that a replica was placed for. It keeps to that when its model's spec changes.

    A Pod has it in an annotation, so the fields keep their names.
    """

    floor: int = 0
    min_memory: int | None = None
    max_memory: int | None = None
    always_awake: bool = False
    overhead: int = 0
    host_memory: int = 0
    # The replica does not fit beside its predecessor, which must leave before this one can load.
    displaces: bool = False
    usual: int = 0
    # Its default pool for KV. That is part of `host_memory`, unless the user has set the Pod's request.
    pool: int = 0
    fixed_request: bool = False
    # The other fields count its adapters' slots and host memory.
    adapted: bool = False
    # They count a vision tower, and host memory for images.
    images: bool = False

    @property
    def reclaimable(self) -> int:
        """The host memory that others would gain if it had no default pool."""
        return 0 if self.fixed_request else self.pool

    @property
    def host_needs(self) -> int:
        return self.host_memory - self.reclaimable

    @classmethod
    def of(cls, spec: Spec, placement: Placement, kind: DeviceKind, *, displaces: bool) -> "Bounds":
        terms = Terms.of(spec)
        return cls(
            placement.floor,
            terms.min_memory,
            terms.max_memory,
            terms.always_awake,
            placement.footprint.overhead,
            host_memory(spec, placement, kind),
            displaces,
            placement.usual,
            placement.default_pool(spec),
            adapted=placement.adapted,
            images=placement.image_memory > 0,
        )


def eligible(model: ModelDeployment, loads: list[GpuLoad]) -> list[GpuLoad] | Problem:
    """Returns the GPUs that a model may use whatever its size, or why there are none."""
    name, gpu = model.metadata.name, model.spec.gpu
    if not loads:
        advice = "Check `kubectl get sharedgpus` and the chart's pool values."
        return Problem(NO_GPU, f"the pool has no GPU in service. {advice}", transient=True)
    matching = [load for load in loads if gpu.selector.matches(load.labels)]
    if not matching:
        return Problem("NoMatchingGPU", f"no GPU in service has the labels in gpu.selector of model {name}")
    groups = alike(matching)
    if enough := [load for group in groups if len(group) >= gpu.count for load in group]:
        return enough
    message = (
        f"model {name} needs {gpu.count} GPUs of one product on one node; the most in service that it may "
        f"use is {max(map(len, groups))}. Lower gpu.count, or add GPUs to a node's pool."
    )
    return Problem("TooFewGPUs", message)


def alike(loads: list[GpuLoad]) -> list[list[GpuLoad]]:
    """Groups the GPUs by node and product. A replica's GPUs all come from one group."""
    groups = defaultdict(list)
    for load in loads:
        groups[load.node, load.kind, load.labels.get(PRODUCT_LABEL)].append(load)
    return list(groups.values())


def place(model: ModelDeployment, size: ModelSize, loads: list[GpuLoad]) -> Placement | Problem:
    """Chooses the GPUs for a new replica, or says why it fits nowhere.

    It prefers a GPU that holds its adapters, then its vision tower, then the whole length, then one far from
    the other replicas, and then the least busy.
    """
    found = options(model, size, loads)
    if isinstance(found, Problem):
        return found
    others = [each.usage.busy for load in loads for each in load.residents if each.model == model.key]
    count, always_awake = model.spec.gpu.count, model.spec.sharing.always_awake
    usage = Usage(busy=sum(others) / (len(others) + count))
    offers = {load.name: option for load, option in found}

    def cost(load: GpuLoad) -> tuple[tuple[bool, bool, int], tuple[int, int], float, str]:
        option = offers[load.name]
        newcomer = Resident(
            model.key,
            option.floor,
            always_awake,
            "",
            option.footprint.overhead,
            usage,
            count > 1,
            option.usual,
        )
        crowding = load.crowding(load.burden(newcomer))
        lacks = not option.adapted, bool(option.text_only), -option.footprint.max_model_len
        return lacks, siblings(model.key, load, loads), crowding, load.name

    # A set of GPUs is as good as its worst, and all ranks take the length that the worst can hold.
    sets = (sorted(group, key=cost)[:count] for group in alike([load for load, _ in found]))
    chosen = min(sets, key=lambda each: cost(each[-1]))
    return replace(offers[chosen[-1].name], gpus=tuple(sorted(load.name for load in chosen)))


def options(
    model: ModelDeployment, size: ModelSize, loads: list[GpuLoad]
) -> list[tuple[GpuLoad, Placement]] | Problem:
    """Returns each GPU that could take a replica or one of its ranks, or why none can."""
    candidates = eligible(model, loads)
    if isinstance(candidates, Problem):
        return candidates
    terms = Terms.of(model.spec)
    count = model.spec.gpu.count
    shareable = [load for load in candidates if not _shuts_out(terms, count > 1, load)]
    groups = [group for group in alike(shareable) if len(group) >= count]
    if not groups:
        return _no_turn(model)
    tried = [[(load, _placement(model, terms, size, load)) for load in group] for group in groups]

    def spare(pair: tuple[GpuLoad, Placement]) -> int:
        return _room(terms, pair[0]) - pair[1].floor

    roomy = ([pair for pair in group if spare(pair) >= 0] for group in tried)
    fitting = [pair for group in roomy if len(group) >= count for pair in group]
    if not fitting:
        nearest = (sorted(group, key=spare)[-count] for group in tried)
        return _does_not_fit(model, terms, *max(nearest, key=spare))

    lacking = {load.name: _lacking(model.spec, load, option) for load, option in fitting}
    groups = alike([load for load, _ in fitting if not lacking[load.name]])
    housed = {load.name for group in groups if len(group) >= count for load in group}
    if not housed:
        return _no_host_memory(model, [pair for pair in fitting if lacking[pair[0].name]])
    return [(load, _within_node(model.spec, load, option)) for load, option in fitting if load.name in housed]


def room_on(terms: Terms, loads: list[GpuLoad]) -> int | None:
    """Returns the largest grant that a running replica can get. `loads` are its GPUs without it."""
    return min((_room(terms, load) for load in loads), default=None)


def with_adapters(spec: Spec, size: ModelSize, bounds: Bounds, kind: DeviceKind, room: int) -> Bounds:
    """Returns the bounds of a replica that was placed without adapters, once it has some.

    Where `room` is short, its engine takes fewer slots or shorter requests, and so stays within that.
    """
    slots = min(size.adapter_slots, room)
    floor = max(min(bounds.floor + slots, room), bounds.floor)
    before, after = (
        rank_memory(kind, spec.sharing.sleep_level, weights=weights, arena=arena)
        for weights, arena in ((0, bounds.floor), (slots, floor))
    )
    return msgspec.structs.replace(
        bounds,
        floor=floor,
        usual=min(bounds.usual + slots, floor),
        host_memory=bounds.host_memory + spec.gpu.count * (after - before) + size.adapter_memory,
        adapted=True,
    )


def siblings(model: str, load: GpuLoad, loads: list[GpuLoad]) -> tuple[int, int]:
    """Counts a model's replicas on this GPU, and on its node."""
    near = [each for other in loads if other.node == load.node for each in other.residents]
    return sum(each.model == model for each in load.residents), sum(each.model == model for each in near)


def host_memory(spec: Spec, placement: Placement, kind: DeviceKind) -> int:
    """Estimates a replica's host memory: its processes, its offloaded KV, its adapters and its images.

    On a CPU device the arena counts too, and on a GPU the libraries of CUDA and the pinned weight image.
    """
    footprint = placement.footprint
    own = rank_memory(kind, spec.sharing.sleep_level, weights=footprint.weights, arena=placement.floor)
    return spec.gpu.count * (own + footprint.host_kv) + placement.adapter_memory + placement.image_memory


def host_needs(spec: Spec, placement: Placement, kind: DeviceKind) -> int:
    """Returns the part of a replica's host memory that it cannot do without: all but a default pool."""
    return host_memory(spec, placement, kind) - placement.default_pool(spec)


def host_peak(spec: Spec, placement: Placement, kind: DeviceKind, capacity: int) -> int:
    """Returns `host_needs` at the largest grant. On a CPU device, a grant is host memory too."""
    largest = min(capacity, placement.footprint.maximum, Terms.of(spec).max_memory or capacity)
    return host_needs(spec, replace(placement, floor=max(largest, placement.floor)), kind)


def _lacking(spec: Spec, load: GpuLoad, option: Placement) -> int:
    """Returns the host memory that the GPU's node lacks, even for a replica without a default pool."""
    if load.free_host_memory is None:
        return 0
    return max(host_needs(spec, option, load.kind) - load.free_host_memory, 0)


def _within_node(spec: Spec, load: GpuLoad, option: Placement) -> Placement:
    if load.free_host_memory is None:
        return option
    needs = host_needs(spec, option, load.kind)
    spare = spare_in_budget(load.free_host_memory, needs, load.host_needs, load.returning_host_memory)
    return option.under(Ceiling(spare, f"the memory that node {load.node} has left"), spec)


def _placement(model: ModelDeployment, terms: Terms, size: ModelSize, load: GpuLoad) -> Placement:
    """A vision tower is left out where the model would not fit with it, or would lose too much to it."""
    whole = replace(_adapted(model, terms, size, load), image_memory=size.image_memory or 0)
    if size.text_only is None:
        return whole
    text, length = _adapted(model, terms, size.text_only, load), whole.footprint.max_model_len
    if whole.floor > _room(terms, load) or whole.adapted < text.adapted:
        cause = f"its GPU has no room for its vision tower. For images, {_more_room(model, terms, load)}"
    elif tower_costs_length(whole.footprint, text.footprint, model.status.text_length or 0):
        cause = (
            f"its vision tower would lower its longest request from {text.footprint.max_model_len} to "
            f"{length} tokens. For images, set maxModelLen to {length}"
        )
    else:
        return whole
    return replace(text, text_only=cause)


def _more_room(model: ModelDeployment, terms: Terms, load: GpuLoad) -> str:
    advice = "raise gpu.maxMemory" if _room(terms, load) == terms.max_memory else "use a GPU with more room"
    return f"lower maxModelLen, or {advice}" if model.spec.max_model_len else advice


def _adapted(model: ModelDeployment, terms: Terms, size: ModelSize, load: GpuLoad) -> Placement:
    """Where the usual slots do not fit, it is placed without, so that only its adapters can fail."""
    footprint = size.on(load.kind)
    # With --enable-lora, the size holds the slots from the start.
    if model.spec.adapters or (size.adapter_memory and not size.adapter_slots):
        larger = msgspec.structs.replace(footprint, weights=footprint.weights + size.adapter_slots)
        option = _fitted(model, terms, larger, load)
        if option.floor <= _room(terms, load):
            return replace(
                option, pool_yields=size.host_kv_yields, adapted=True, adapter_memory=size.adapter_memory
            )
    return replace(_fitted(model, terms, footprint, load), pool_yields=size.host_kv_yields)


def _fitted(model: ModelDeployment, terms: Terms, whole: Footprint, load: GpuLoad) -> Placement:
    """Lowers a default length, if the GPU cannot hold it. The result may still not fit."""
    footprint, room = whole, _room(terms, load)
    if model.spec.max_model_len is None and whole.minimum > room:
        choices = (
            whole.shortened(min(room, int(load.capacity * (1 - _NEIGHBOURS_SHARE)))),
            whole.shortened(room),
        )
        shortest = whole.shortened(whole.for_request(_SHORTEST))
        footprint = next((each for each in choices if each.max_model_len >= _SHORTEST), shortest)
    least = terms.min_memory or 0
    floor, usual = max(footprint.minimum, least), max(footprint.floor(_USUAL_TOKENS), least)
    return Placement((load.name,), footprint, floor, usual)


def _room(terms: Terms, load: GpuLoad) -> int:
    """Returns the most that a replica could hold there, such that every resident can still have a turn."""
    room = load.capacity - sum(resident.floor for resident in load.residents if resident.always_awake)
    if terms.always_awake:
        room -= max((resident.floor for resident in load.residents if not resident.always_awake), default=0)
    return min(room, terms.max_memory or room)


def _shuts_out(terms: Terms, multi_gpu: bool, load: GpuLoad) -> bool:
    """Whether the replica and a resident could not compute side by side, and one would never give way."""
    return any(
        (multi_gpu or each.multi_gpu) and (terms.always_awake or each.always_awake) for each in load.residents
    )


def _no_turn(model: ModelDeployment) -> Problem:
    message = (
        f"model {model.metadata.name} cannot be placed: a model with several GPUs computes alone on them, "
        "so neither it nor its neighbours can be alwaysAwake. Drop alwaysAwake, or add GPUs."
    )
    return Problem("DoesNotFit", message)


def _does_not_fit(model: ModelDeployment, terms: Terms, load: GpuLoad, option: Placement) -> Problem:
    room, count = _room(terms, load), model.spec.gpu.count
    if room == terms.max_memory:
        limit, advice = f"gpu.maxMemory is {format_size(room)}", "raise gpu.maxMemory"
    elif room < load.capacity and option.floor <= load.capacity:
        limit = f"the roomiest has {format_size(max(room, 0))} to spare, as alwaysAwake models never give way"
        advice = "drop alwaysAwake, or add a GPU"
    else:
        largest = "the largest has" if count == 1 else f"the best {count} have as little as"
        limit, advice = f"{largest} {format_size(load.capacity)}", "use a larger GPU, or raise gpu.count"
    if option.floor > option.footprint.minimum:
        advice = f"lower gpu.minMemory, or {advice}"
    elif model.spec.max_model_len and option.footprint.for_request(_SHORTEST) <= room:
        advice = f"lower maxModelLen, or {advice}"
    where = "a GPU" if count == 1 else f"each of {count} GPUs"
    needs = f"model {model.metadata.name} needs {format_size(option.floor)} on {where}"
    return Problem("DoesNotFit", f"{needs}; {limit}. {advice[0].upper()}{advice[1:]}.")


def _no_host_memory(model: ModelDeployment, tried: list[tuple[GpuLoad, Placement]]) -> Shortage:
    spec = model.spec
    # The nearest miss comes last, so it is the one that is kept for each node.
    tried = sorted(tried, key=lambda pair: -_lacking(spec, *pair))
    load, option = tried[-1]
    needs, has = host_needs(spec, option, load.kind), max(load.free_host_memory or 0, 0)
    ways = [
        *(["set sleepLevel: 2"] if load.kind == "cuda" and spec.sharing.sleep_level == 1 else []),
        *(["lower --kv-offloading-size"] if option.footprint.host_kv and not option.pool_yields else []),
        "add host memory",
    ]
    advice = ", or ".join(ways)
    message = (
        f"model {model.metadata.name} needs {format_size(needs)} of host memory; the roomiest node that "
        f"could take it has {format_size(has)} left. {advice[0].upper()}{advice[1:]}."
    )
    missing = {Budget("node", load.node): _lacking(spec, load, option) for load, option in tried}
    return Shortage("NoHostMemory", message, missing=missing, requested=needs, certain=True)
