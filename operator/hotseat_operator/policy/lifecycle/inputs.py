"""Hashes of the parts of a spec that a sizing or a replica is made from. Another hash means outdated."""

import hashlib
import json

from hotseat_operator.api.engine_flags import size_flags
from hotseat_operator.api.model_deployment import Adapter, ModelDeployment


def sizing_inputs(model: ModelDeployment) -> str:
    """The model is sized again when this changes."""
    spec = model.spec
    token = spec.hf_token_secret_ref.dump() if spec.hf_token_secret_ref else None
    # A model without it keeps the hash that earlier releases gave it.
    credentials = [spec.source_secret_ref.name] if spec.source_secret_ref else []
    return digest(size_flags(spec), spec.model, token, spec.pod_template, *credentials)


def without_stale_sizing(model: ModelDeployment) -> ModelDeployment:
    """Drops a sizing of an earlier spec from the status."""
    if model.status.sizing is None or model.status.sizing.inputs == sizing_inputs(model):
        return model
    return model.model_copy(update={"status": model.status.model_copy(update={"sizing": None})})


def engine_inputs(model: ModelDeployment) -> str:
    """Replicas are replaced when this changes. Their terms for turns and their adapters are no part of it."""
    spec = model.spec
    return digest(
        sizing_inputs(model),
        model.served_names,
        [spec.sharing.sleep_level, spec.drain_timeout],
        [spec.gpu.count, spec.gpu.min_memory, spec.gpu.max_memory, spec.sharing.always_awake],
    )


def adapter_inputs(adapter: Adapter | None) -> str:
    """An adapter is loaded again when this changes. None stands for one that is given in `args`."""
    return digest(adapter.model, adapter.revision) if adapter else ""


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:12]
