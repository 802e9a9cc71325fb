"""Where one more replica of a busy model would shorten waits, and where a model at zero would fit."""

from collections import Counter
from dataclasses import replace

from hotseat_engine.contract import ModelSize, Problem
from hotseat_operator.api.model_deployment import ModelDeployment
from hotseat_operator.policy.placement.choice import alike, options
from hotseat_operator.policy.placement.gpu_load import GpuLoad, Resident
from hotseat_operator.policy.placement.rebalance import has_room, keeps_missing


def spare_gpus(model: ModelDeployment, size: ModelSize, loads: list[GpuLoad]) -> list[GpuLoad]:
    """Returns the GPUs on which a new replica could compute at once, in whole sets of `gpu.count`.

    Beside another replica of its model, it would only split that one's GPU. Where it had to take turns with
    busy neighbours, it would add their waits to its own.
    """
    count = model.spec.gpu.count
    others = [load for load in loads if all(each.model != model.key for each in load.residents)]
    found = options(model, size, [load for load in others if not keeps_missing(load)])
    roomy = [
        load
        for load, option in ([] if isinstance(found, Problem) else found)
        if has_room(load, Resident(model.key, option.floor, False, multi_gpu=count > 1, usual=option.usual))
    ]
    return [load for group in alike(roomy) for load in group[: len(group) - len(group) % count]]


def emptied(loads: list[GpuLoad]) -> list[GpuLoad]:
    """Returns the GPUs of one node of each make, without their replicas.

    Whether a model fits on these changes with the pool alone, and is quick to work out for thousands.
    """
    makes = {
        (group[0].kind, *Counter(load.capacity for load in group).items()): group for group in alike(loads)
    }
    return [replace(load, residents=(), free_host_memory=None) for group in makes.values() for load in group]
