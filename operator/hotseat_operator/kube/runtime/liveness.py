"""The operator's `/healthz`. It fails while a watch is dead, so that kubelet starts the process again."""

from contextlib import AbstractAsyncContextManager

from aiohttp import web

from hotseat_operator.kube.runtime.cache import ObjectCache
from hotseat_operator.kube.runtime.side_port import answering

_PORT = 8081
_DEAD_SECONDS = 20.0


def answering_probes(caches: list[ObjectCache]) -> AbstractAsyncContextManager[None]:
    async def healthz(request: web.Request) -> web.Response:
        if dead := [cache.kind.plural for cache in caches if cache.stale_for > _DEAD_SECONDS]:
            return web.Response(status=503, text=f"the watch of {', '.join(dead)} is dead")
        return web.Response(text="ok")

    return answering("/healthz", healthz, _PORT)
