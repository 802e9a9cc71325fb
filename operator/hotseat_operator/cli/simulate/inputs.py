"""What `hotseat simulate` replays: a trace's requests, and their models from manifests and flags."""

import asyncio
import os
import sys
import unicodedata
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from hotseat_engine.contract import ModelSize
from hotseat_operator.api.engine_flags import claim_of
from hotseat_operator.api.model_deployment import ModelDeployment, Spec
from hotseat_operator.cli.console import fail, note
from hotseat_operator.cli.manifests import read_models
from hotseat_operator.cli.simulate.flags import ALL, by_model, flag_of
from hotseat_operator.local.engines import SharedSizings
from hotseat_operator.simulator.models import DEFAULT_FOOTPRINT, Manifest, Model, Names, Settings, describe
from hotseat_operator.simulator.trace import Request, Unusable, read_trace


def read_inputs(
    trace: Path, time_unit: str, files: list[Path], params: Mapping[str, Any]
) -> tuple[list[Request], dict[str, Model]]:
    """`params` are the command's. Whatever has to be assumed about a name is noted on standard error."""
    if [str(path) for path in (trace, *files)].count("-") > 1:
        fail("standard input can be read only once; save the trace or the manifests to a file", status=2)
    # A mistyped flag is reported before any file is read.
    by_model(params)
    deployments = read_models(files) if files else []
    names = Names(deployments)
    try:
        requests = read_trace(sys.stdin.buffer.read() if str(trace) == "-" else trace.read_bytes(), time_unit)
        requests = [replace(request, model=names.resolve(request.model)) for request in requests]
    except OSError as error:
        fail(f"cannot read {trace}: {error.strerror}")
    except Unusable as error:
        fail(f"{trace}: {error}")

    own = by_model(params, names.resolve)
    for_all = _with_offload(own.pop(ALL), params["kv_offload"])
    asked_for = {request.model for request in requests}
    deployed = {names.of(model): model for model in deployments}
    for name in sorted(own.keys() - asked_for - deployed.keys()):
        fail(f"{flag_of(next(iter(own[name])))} names {name!r}, and there is no such model", status=2)

    by_hand = {name for name in own if "weights" in own[name]}
    sizes = asyncio.run(_size({name: model for name, model in deployed.items() if name not in by_hand}))
    manifests = {name: Manifest(model, sizes.get(name)) for name, model in deployed.items()}
    settings = {name: Settings(**values) for name, values in own.items()}
    models = describe(requests, params["gpu_memory"], Settings(**for_all), settings, manifests)

    _note_lookalikes(list(models))
    if manifests:
        _note_names(asked_for - manifests.keys() - by_hand, "has no manifest, and takes flags and defaults")
        _note_names(manifests.keys() - asked_for, "has no request, and stays idle on its GPU")
    for setting in for_all:
        stating = {name for name, manifest in manifests.items() if setting in manifest.stated}
        kept = {name for name in stating if setting not in own.get(name, {})}
        _note_names(kept, f"keeps its manifest's value; {flag_of(setting)} MODEL=VALUE would replace that")
    untimed = (name for name in models if "decode_step" not in for_all | own.get(name, {}))
    unlike = {name for name in untimed if not 0.5 < _weights(models[name]) / DEFAULT_FOOTPRINT.weights < 2}
    _note_names(unlike, "is taken to run as fast as an 8B model; see --decode-step and --prefill-rate")
    return requests, models


def _weights(model: Model) -> int:
    return model.size.cuda.weights


def _with_offload(for_all: dict[str, Any], kv_offload: bool | None) -> dict[str, Any]:
    """Adds `--no-kv-offload` to the settings for all models, as a pool of size 0."""
    size = for_all.get("kv_offloading_size")
    if kv_offload is not None and size is not None and kv_offload != bool(size):
        fail(
            f"--{'' if kv_offload else 'no-'}kv-offload and --kv-offloading-size conflict; give one", status=2
        )
    return for_all | {"kv_offloading_size": 0} if kv_offload is False else for_all


async def _size(deployments: dict[str, ModelDeployment]) -> dict[str, ModelSize]:
    """Sizes models as `hotseat up` does, from their configs and their weights' headers."""
    sizings, cores = SharedSizings(), asyncio.Semaphore(min(os.cpu_count() or 1, 8))

    async def size(spec: Spec) -> ModelSize | str:
        if claim_of(spec):
            return f"{spec.model} needs a cluster"
        async with cores:
            sizing = await sizings.size(spec)
        return sizing.size or (sizing.problem.message.rstrip(".") if sizing.problem else "there is no result")

    results = await asyncio.gather(*(size(model.spec) for model in deployments.values()))
    found = dict(zip(deployments, results, strict=True))
    if errors := [
        f"cannot size model {name}: {cause}. To size it by hand, give --weights {name}=SIZE."
        for name, cause in found.items()
        if isinstance(cause, str)
    ]:
        fail(*errors)
    return {name: each for name, each in found.items() if isinstance(each, ModelSize)}


def _note_lookalikes(names: list[str]) -> None:
    first_by_spelling: dict[str, str] = {}
    for name in names:
        first = first_by_spelling.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), name)
        if first != name:
            note(f"{first!r} and {name!r} count as two models; if they are one, spell them alike")


def _note_names(names: set[str], fact: str) -> None:
    if names:
        listed = ", ".join(sorted(names)[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
        note(f"{'each of ' if len(names) > 1 else 'model '}{listed} {fact}")
