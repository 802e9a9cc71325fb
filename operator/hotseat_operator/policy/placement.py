"""Which GPU a new replica goes to."""

from dataclasses import dataclass

from hotseat_engine.contract import DeviceKind, Footprint, ModelSize, Problem, format_size
from hotseat_operator.api.model_deployment import ModelDeployment
from hotseat_operator.policy.terms import Terms

# A length that has to be lowered leaves this share of the GPU for sleeping neighbours' overhead.
_NEIGHBOURS_SHARE = 0.1
# Lowered below this, a model would be of no use, and is refused instead.
_SHORTEST = 256


@dataclass(frozen=True)
class Resident:
    model: str
    # What it needs in a turn.
    floor: int
    always_awake: bool


@dataclass(frozen=True)
class Site:
    """A GPU that takes new replicas."""

    name: str
    kind: DeviceKind
    capacity: int
    labels: dict[str, str]
    residents: tuple[Resident, ...] = ()


@dataclass(frozen=True)
class Placement:
    gpu: str
    footprint: Footprint
    floor: int


def eligible(model: ModelDeployment, sites: list[Site]) -> list[Site] | Problem:
    """The GPUs that a model may use, whatever its size."""
    name, gpu = model.metadata.name, model.spec.gpu
    if gpu.count > 1:
        return Problem("Unsupported", f"model {name} has gpu.count {gpu.count}, and only 1 is supported")
    if not sites:
        advice = "Check `kubectl get sharedgpus` and the chart's pool values."
        return Problem("NoGPU", f"the pool has no GPU in service. {advice}", transient=True)
    if matching := [site for site in sites if gpu.selector.matches(site.labels)]:
        return matching
    return Problem("NoMatchingGPU", f"no GPU in service has the labels in gpu.selector of model {name}")


def place(model: ModelDeployment, size: ModelSize, sites: list[Site]) -> Placement | Problem:
    """Prefers a GPU that holds its whole length, then one without its other replicas, then the emptiest."""
    candidates = eligible(model, sites)
    if isinstance(candidates, Problem):
        return candidates
    terms = Terms.of(model.spec)
    options = [(site, _placement(model, terms, size, site)) for site in candidates]
    fitting = [(site, option) for site, option in options if option.floor <= _room(terms, site)]
    if not fitting:
        site, option = max(options, key=lambda pair: _room(terms, pair[0]) - pair[1].floor)
        return _does_not_fit(model, terms, site, option)

    def cost(pair: tuple[Site, Placement]) -> tuple[int, int, float, str]:
        site, option = pair
        siblings = sum(resident.model == model.key for resident in site.residents)
        crowding = (option.floor + sum(resident.floor for resident in site.residents)) / site.capacity
        return -option.footprint.max_model_len, siblings, crowding, site.name

    return min(fitting, key=cost)[1]


def _placement(model: ModelDeployment, terms: Terms, size: ModelSize, site: Site) -> Placement:
    footprint = whole = size.on(site.kind)
    room = _room(terms, site)
    if model.spec.max_model_len is None and whole.minimum > room:
        choices = (
            whole.shortened(min(room, int(site.capacity * (1 - _NEIGHBOURS_SHARE)))),
            whole.shortened(room),
        )
        shortest = whole.shortened(whole.awake(_SHORTEST))
        footprint = next((each for each in choices if each.max_model_len >= _SHORTEST), shortest)
    return Placement(site.name, footprint, max(footprint.minimum, terms.min_memory or 0))


def _room(terms: Terms, site: Site) -> int:
    """The most that it could hold there, such that every resident can still have a turn."""
    room = site.capacity - sum(resident.floor for resident in site.residents if resident.always_awake)
    if terms.always_awake:
        room -= max((resident.floor for resident in site.residents if not resident.always_awake), default=0)
    return min(room, terms.max_memory or room)


def _does_not_fit(model: ModelDeployment, terms: Terms, site: Site, option: Placement) -> Problem:
    room = _room(terms, site)
    if room == terms.max_memory:
        limit, advice = f"gpu.maxMemory is {format_size(room)}", "raise gpu.maxMemory"
    elif room < site.capacity and option.floor <= site.capacity:
        limit = f"the roomiest has {format_size(max(room, 0))} to spare, as alwaysAwake models never give way"
        advice = "drop alwaysAwake, or add a GPU"
    else:
        limit, advice = f"the largest has {format_size(site.capacity)}", "use a larger GPU"
    if option.floor > option.footprint.minimum:
        advice = f"lower gpu.minMemory, or {advice}"
    elif model.spec.max_model_len and option.footprint.awake(_SHORTEST) <= room:
        advice = f"lower maxModelLen, or {advice}"
    needs = f"model {model.metadata.name} needs {format_size(option.floor)} on a GPU"
    return Problem("DoesNotFit", f"{needs}; {limit}. {advice[0].upper()}{advice[1:]}.")
