"""Hashes of what a Pod is made from. One whose annotations hold others is outdated."""

import hashlib
import json

from hotseat_operator.api.engine_flags import size_flags
from hotseat_operator.api.model_deployment import ModelDeployment
from hotseat_operator.kube.objects.settings import Settings
from hotseat_operator.kube.pods.control_key import control_token


def sizing_inputs(model: ModelDeployment) -> str:
    spec = model.spec
    token = spec.hf_token_secret_ref.dump() if spec.hf_token_secret_ref else None
    return _digest(size_flags(spec), spec.model, token, spec.pod_template)


def engine_inputs(model: ModelDeployment) -> str:
    """Pods are replaced when this changes. How a model shares its GPU is not part of it."""
    spec = model.spec
    return _digest(
        sizing_inputs(model),
        model.served_names,
        [spec.sharing.sleep_level, spec.drain_timeout],
        [spec.gpu.count, spec.gpu.min_memory, spec.gpu.max_memory, spec.sharing.always_awake],
    )


def release_of(settings: Settings, control_key: bytes) -> str:
    """And when this does, one at a time on each GPU."""
    cache = [settings.model_cache.enabled, settings.model_cache.fs_group]
    chosen = [settings.images.engine, settings.gpu.dump(), settings.hub.dump(), cache, settings.log_format]
    return _digest(chosen, control_token(control_key, ""))


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:12]
