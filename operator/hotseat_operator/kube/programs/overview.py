"""What the `hotseat` command reads and changes in a cluster."""

from datetime import UTC, datetime

from hotseat_operator.api.gpu_health import CordonRequest
from hotseat_operator.api.overview import GpuOverview, ModelOverview, Overview
from hotseat_operator.api.shared_gpu import SharedGPU
from hotseat_operator.kube.objects.stored import parse_model
from hotseat_operator.kube.runtime.client import GPUS, MODELS, ApiError, Client


async def cluster_overview(client: Client, namespace: str | None = None) -> Overview:
    """Someone who asks for one namespace may have no right to the GPUs, and then gets none."""
    models = filter(None, map(parse_model, (await client.list(MODELS, namespace=namespace))["items"]))
    try:
        gpus = list(map(SharedGPU.model_validate, (await client.list(GPUS))["items"]))
    except ApiError as error:
        if not (namespace and error.status == 403):
            raise
        gpus = []
    return Overview(gpus=list(map(GpuOverview.of, gpus)), models=list(map(ModelOverview.of, models)))


async def set_cordon(client: Client, gpu: str, request: CordonRequest) -> None:
    metadata = {"name": gpu, "annotations": request.annotations(datetime.now(UTC))}
    await client.merge(GPUS, {"metadata": metadata, "spec": {"unschedulable": request.unschedulable}})
