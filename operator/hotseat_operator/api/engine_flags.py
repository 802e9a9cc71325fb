"""A ModelDeployment as the command lines of `hotseat-engine`."""

from collections.abc import Sequence
from pathlib import Path

from hotseat_engine.contract import TEXT_ONLY_VARIABLE, ModelSize
from hotseat_operator.api.fields import seconds
from hotseat_operator.api.model_deployment import Adapter, ModelDeployment, Spec

# Where a Pod mounts the claim of a pvc:// model. Its adapters' other claims go under the second, by name.
CLAIM_MOUNT, ADAPTER_MOUNTS = "/models", "/adapters"


def claim_of(owner: Spec | Adapter) -> str | None:
    return owner.model.removeprefix("pvc://").partition("/")[0] if owner.model.startswith("pvc://") else None


def adapter_claim(spec: Spec, adapter: Adapter) -> str | None:
    """The claim that has to be mounted for an adapter. The model's own is there already."""
    claim = claim_of(adapter)
    return None if claim == claim_of(spec) else claim


def adapter_claims(spec: Spec) -> list[str]:
    return list(dict.fromkeys(filter(None, (adapter_claim(spec, adapter) for adapter in spec.adapters))))


def adapter_source(spec: Spec, adapter: Adapter) -> str:
    claim = adapter_claim(spec, adapter)
    return _source(adapter, f"{ADAPTER_MOUNTS}/{claim}" if claim else CLAIM_MOUNT)


def size_flags(spec: Spec) -> list[str]:
    return ["size", *_model_flags(spec, spec.revision, spec.max_model_len), *spec.args]


def runner_flags(model: ModelDeployment) -> list[str]:
    """They keep an upgrade from changing a model's task. Engines of earlier releases accept them too."""
    return ["--runner=generate"] if model.status.keeps_generating else []


def serve_flags(
    model: ModelDeployment,
    size: ModelSize,
    *,
    device: str,
    other_devices: Sequence[str] = (),
    max_model_len: int,
    host_kv: int,
    host: str,
    port: int,
    control_port: int,
    state_dir: Path,
) -> list[str]:
    """`max_model_len` and `host_kv` are what the replica was placed with. The latter is each rank's."""
    spec = model.spec
    # A size that an earlier release stored has no pool, and a later engine must not take one uncounted.
    told = size.host_kv_yields or not host_kv
    pool = [f"--kv-offloading-size={host_kv * spec.gpu.count / 2**30}"] if told else []
    return [
        "serve",
        *_model_flags(spec, size.revision or spec.revision, max_model_len),
        *(f"--served-model-name={name}" for name in model.served_names),
        f"--sleep-level={spec.sharing.sleep_level}",
        f"--drain-timeout={max(seconds(spec.drain_timeout), 0.001):.3f}",
        *(f"--device={each}" for each in (device, *other_devices)),
        f"--host={host}",
        f"--port={port}",
        f"--control-port={control_port}",
        f"--state-dir={state_dir}",
        *pool,
        *spec.args,
        *runner_flags(model),
    ]


def serve_variables(size: ModelSize, text_only: str) -> dict[str, str]:
    """`text_only` is why the replica was placed without its vision tower, if it was."""
    if size.image_memory is None:
        # The engine's image may have been replaced under its name since, and must take no memory uncounted.
        text_only = "an earlier release sized it. For images, add --limit-mm-per-prompt to spec.args"
    return {TEXT_ONLY_VARIABLE: text_only} if text_only else {}


def _source(owner: Spec | Adapter, mount: str) -> str:
    """A source as an engine takes it. Its claim, if it has one, is at `mount`."""
    if claim := claim_of(owner):
        return mount + owner.model.removeprefix(f"pvc://{claim}")
    return owner.model if owner.model.startswith("/") or "://" in owner.model else f"hf://{owner.model}"


def _model_flags(spec: Spec, revision: str, max_model_len: int | None) -> list[str]:
    source = _source(spec, CLAIM_MOUNT)
    quantized = [f"--quantization={spec.quantization}"] if spec.quantization else []
    length = [f"--max-model-len={max_model_len}"] if max_model_len else []
    ranks = [f"--tensor-parallel-size={spec.gpu.count}"] if spec.gpu.count > 1 else []
    return [source, f"--revision={revision}", f"--dtype={spec.dtype}", *quantized, *length, *ranks]
