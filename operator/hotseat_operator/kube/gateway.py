"""`hotseat gateway` in a cluster: its directory follows the ModelDeployments' status."""

import contextlib

from hotseat_operator.gateway.directory import Directory
from hotseat_operator.gateway.server import gateway
from hotseat_operator.kube.client import MODELS, Client, Object
from hotseat_operator.kube.cluster import parse_model
from hotseat_operator.kube.mirror import Mirror, key_of
from hotseat_operator.kube.watch import watching


async def run_gateway(port: int) -> None:
    directory = Directory()

    def changed(body: Object, gone: bool) -> None:
        if not gone and (model := parse_model(body)):
            directory.put(model)
        else:
            directory.remove(key_of(body))

    async with Client.in_cluster() as client, contextlib.AsyncExitStack() as serving:

        async def serve() -> None:
            await serving.enter_async_context(gateway(directory, "", port))

        await watching(client, [Mirror(MODELS, changed)], serve)
