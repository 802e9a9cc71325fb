"""What the `hotseat` command reads and changes in a cluster."""

from datetime import UTC, datetime

from hotseat_operator.api.gpu_health import CordonRequest
from hotseat_operator.api.shared_gpu import SharedGPU
from hotseat_operator.api.views.overview import GpuOverview, ModelOverview, Overview
from hotseat_operator.kube.doctor.installation import installed_settings
from hotseat_operator.kube.objects.stored import parse_model
from hotseat_operator.kube.runtime import election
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
    return Overview(
        gpus=list(map(GpuOverview.of, gpus)),
        models=list(map(ModelOverview.of, models)),
        warning=await _why_stale(client),
    )


async def set_cordon(client: Client, gpu: str, request: CordonRequest) -> None:
    metadata = {"name": gpu, "annotations": request.annotations(datetime.now(UTC))}
    await client.merge(GPUS, {"metadata": metadata, "spec": {"unschedulable": request.unschedulable}})


async def _why_stale(client: Client) -> str | None:
    """Someone who may not read the operator's Deployment and its Lease is told nothing."""
    try:
        if (settings := await installed_settings(client, None)) is None:
            return f"{election.NO_LEADER}. Hotseat is not installed."
        if await election.leader(client, settings.namespace, trust_clock=True):
            return None
    except ApiError as error:
        if error.status != 403:
            raise
        return None
    return f"{election.NO_LEADER}. Check deployment/{settings.deployment} in {settings.namespace}."
