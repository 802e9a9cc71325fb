"""The overview of a cluster, from its SharedGPUs and ModelDeployments."""

from hotseat_operator.api.conditions import holds
from hotseat_operator.api.model_deployment import ModelDeployment
from hotseat_operator.api.overview import GpuOverview, ModelOverview, Overview
from hotseat_operator.api.shared_gpu import SharedGPU
from hotseat_operator.kube.client import GPUS, MODELS, Client


async def cluster_overview(client: Client) -> Overview:
    gpus = map(SharedGPU.model_validate, (await client.list(GPUS))["items"])
    models = map(ModelDeployment.model_validate, (await client.list(MODELS))["items"])
    return Overview(gpus=list(map(_gpu_overview, gpus)), models=list(map(ModelOverview.of, models)))


def _gpu_overview(gpu: SharedGPU) -> GpuOverview:
    status = gpu.status
    return GpuOverview(
        name=gpu.metadata.name,
        product=status.product,
        capacity_bytes=status.capacity_bytes,
        cordoned=holds(status.conditions, "Cordoned"),
        holder=status.holder,
        transitions=status.transitions,
        bookings=status.bookings,
    )
