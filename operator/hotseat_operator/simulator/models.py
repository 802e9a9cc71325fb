"""The simulated models: each one's size and settings, from its manifest, the flags and the defaults.

Of these the most specific wins: a flag that names the model, then what its manifest or checkpoint states,
then a flag for all models, and then the default.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from typing import Any

from msgspec.structs import replace

from hotseat_engine.contract import Footprint, ModelSize, default_host_kv
from hotseat_operator.api.fields import API_VERSION
from hotseat_operator.api.model_deployment import ModelDeployment, Selector, Spec
from hotseat_operator.policy.terms import Terms
from hotseat_operator.simulator.trace import Request, Unusable

_MiB = 2**20
# What `hotseat-engine size` gives for Llama 3.1 8B in 16 bits on a GPU. `_model` adds the pool for KV.
DEFAULT_FOOTPRINT = Footprint(
    overhead=1536 * _MiB,
    activations=2_779_308_032,
    weights=16_060_522_752,
    block_bytes=2 * _MiB,
    block_size=16,
    chunk=128 * _MiB,
    max_model_len=131_072,
    max_num_seqs=128,
    serving_tokens=2048,
)
DECODE_STEP, PREFILL_RATE = 0.007, 30_000
# A manifest states these settings if its `args` have the engine's flag.
_ENGINE_FLAGS = {
    "context": "--resident-overhead",
    "max_num_seqs": "--max-num-seqs",
    "kv_offloading_size": "--kv-offloading-size",
}
_BLANK = ModelDeployment.model_validate(
    {"apiVersion": API_VERSION, "kind": "ModelDeployment", "metadata": {"name": "m"}, "spec": {"model": "m"}}
)


@dataclass(frozen=True)
class Settings:
    """What the flags of these names say of one model, or of all. None leaves a setting open."""

    max_wait: float | None = None
    weights: int | None = None
    context: int | None = None
    activations: int | None = None
    min_kv: int | None = None
    kv_per_token: int | None = None
    kv_offloading_size: int | None = None
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    decode_step: float | None = None
    prefill_rate: int | None = None

    @property
    def given(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if value is not None}


@dataclass(frozen=True)
class Manifest:
    deployment: ModelDeployment
    # None if the flags size the model, so that its checkpoint was not read.
    size: ModelSize | None = None

    @property
    def stated(self) -> set[str]:
        """The settings that a flag for all models does not change."""
        spec = self.deployment.spec
        flags = {arg.partition("=")[0].replace("_", "-") for arg in spec.args}
        names = {"max_wait", "max_model_len"} & {*spec.model_fields_set, *spec.sharing.model_fields_set}
        if self.size:
            names |= {"weights", "kv_per_token"} | {
                name for name, flag in _ENGINE_FLAGS.items() if flag in flags
            }
        return names


@dataclass(frozen=True)
class Model:
    name: str
    deployment: ModelDeployment
    size: ModelSize
    terms: Terms
    # Where its size is from: "manifest", "flags" or "default".
    source: str
    decode_step: float = DECODE_STEP
    prefill_rate: int = PREFILL_RATE


class Names:
    """Finds the model that a name means, as the gateway does.

    An adapter's name means its model, and a name without a manifest means itself.
    """

    def __init__(self, deployments: Collection[ModelDeployment]) -> None:
        claims: dict[str, list[ModelDeployment]] = {}
        for model in deployments:
            for name in {name for name, _ in model.spellings}:
                claims.setdefault(name, []).append(model)
        self._claims = claims | {model.key: [model] for model in deployments}

    def of(self, model: ModelDeployment) -> str:
        """The name under which the results list a model."""
        return model.metadata.name if len(self._claims[model.metadata.name]) == 1 else model.key

    def resolve(self, name: str) -> str:
        claimants = self._claims.get(name, [])
        if len(claimants) > 1:
            keys = " or ".join(model.key for model in claimants)
            raise Unusable(f"model {name} could be {keys}. Write one of these.")
        return self.of(claimants[0]) if claimants else name


def describe(
    requests: list[Request],
    gpu_memory: int,
    for_all: Settings | None = None,
    own: Mapping[str, Settings] | None = None,
    manifests: Mapping[str, Manifest] | None = None,
) -> dict[str, Model]:
    """Returns each model that has requests or a manifest, in the order of their names."""
    for_all, own, manifests = for_all or Settings(), own or {}, manifests or {}
    longest = dict.fromkeys(manifests, 2)
    for request in requests:
        longest[request.model] = max(longest.get(request.model, 0), request.prompt + request.output)
    models = {}
    for name in sorted(longest):
        manifest = manifests.get(name) or Manifest(_with(_BLANK, metadata=_with(_BLANK.metadata, name=name)))
        general = {key: value for key, value in for_all.given.items() if key not in manifest.stated}
        settings = Settings(**general | own.get(name, Settings()).given)
        models[name] = _model(name, manifest, settings, longest[name], gpu_memory)
    return models


def _model(name: str, manifest: Manifest, settings: Settings, longest: int, gpu_memory: int) -> Model:
    spec, size = manifest.deployment.spec, manifest.size
    length = settings.max_model_len or spec.max_model_len
    if size is None:
        footprint = _adjusted(_default_with(settings.weights), settings)
        if not length and (longest > footprint.max_model_len or footprint.minimum > gpu_memory):
            # Nothing says how long this model's requests may be, so it has to take those of the trace.
            length = max(longest, footprint.serving_tokens or 0)
        size = ModelSize("simulated", "auto", None, footprint, footprint, host_kv_yields=True)

    sharing = _with(spec.sharing, max_wait=f"{settings.max_wait:f}s") if settings.max_wait else spec.sharing
    # The simulated GPUs are all alike, and have no labels to select them by.
    spec = _with(spec, max_model_len=length, sharing=sharing, gpu=_with(spec.gpu, selector=Selector()))
    return Model(
        name,
        _with(manifest.deployment, spec=spec),
        _with_settings(size, spec, settings),
        Terms.of(spec),
        "manifest" if manifest.size else "flags" if settings.weights else "default",
        settings.decode_step or DECODE_STEP,
        settings.prefill_rate or PREFILL_RATE,
    )


def _with_settings(size: ModelSize, spec: Spec, settings: Settings) -> ModelSize:
    footprint = _adjusted(size.cuda, settings)
    footprint = replace(footprint, max_model_len=spec.max_model_len or footprint.max_model_len)
    given = settings.kv_offloading_size
    yields = given is None and size.host_kv_yields
    if yields or given is not None:
        pool = default_host_kv(footprint, spec.gpu.count) if given is None else given // spec.gpu.count
        footprint = footprint.with_host_kv(pool)
    text_only = size.text_only and _with_settings(size.text_only, spec, settings)
    return replace(size, cuda=footprint, host_kv_yields=yields, text_only=text_only)


def _default_with(weights: int | None) -> Footprint:
    """The default model with other weights. A smaller model's activations are smaller in proportion."""
    default = DEFAULT_FOOTPRINT
    if weights is None:
        return default
    return replace(
        default,
        weights=weights,
        activations=default.activations * min(weights, default.weights) // default.weights,
        # As in the engine, a chunk is a power of two near a hundredth of the weights.
        chunk=min(1 << (weights // 128).bit_length(), 256 * _MiB),
    )


def _adjusted(footprint: Footprint, settings: Settings) -> Footprint:
    per_token = settings.kv_per_token or footprint.block_bytes // footprint.block_size
    changes = {
        "overhead": settings.context,
        "activations": settings.activations,
        "max_num_seqs": settings.max_num_seqs,
    }
    if footprint.has_kv:
        changes["block_bytes"] = settings.kv_per_token and per_token * footprint.block_size
        changes["serving_tokens"] = settings.min_kv and max(
            settings.min_kv // per_token - footprint.block_size, 1
        )
    return replace(footprint, **{name: value for name, value in changes.items() if value is not None})


def _with(resource: Any, **changes: Any) -> Any:
    """Changes fields without validating them, since a trace's names need not be legal in Kubernetes."""
    return resource.model_copy(update=changes)
