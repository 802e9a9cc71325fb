"""A ModelDeployment as the command lines of `hotseat-engine`."""

from collections.abc import Sequence
from pathlib import Path

from hotseat_engine.contract import ModelSize
from hotseat_operator.api.fields import seconds
from hotseat_operator.api.model_deployment import ModelDeployment, Spec

# Where a Pod mounts the claim of a pvc:// model.
CLAIM_MOUNT = "/models"


def claim_of(spec: Spec) -> str | None:
    return spec.model.removeprefix("pvc://").partition("/")[0] if spec.model.startswith("pvc://") else None


def size_flags(spec: Spec) -> list[str]:
    return ["size", *_model_flags(spec, spec.revision, spec.max_model_len), *spec.args]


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
    ]


def _model_flags(spec: Spec, revision: str, max_model_len: int | None) -> list[str]:
    if claim := claim_of(spec):
        source = CLAIM_MOUNT + spec.model.removeprefix(f"pvc://{claim}")
    elif spec.model.startswith(("/", "file://", "hf://")):
        source = spec.model
    else:
        source = f"hf://{spec.model}"
    length = [f"--max-model-len={max_model_len}"] if max_model_len else []
    ranks = [f"--tensor-parallel-size={spec.gpu.count}"] if spec.gpu.count > 1 else []
    return [source, f"--revision={revision}", f"--dtype={spec.dtype}", *length, *ranks]
