"""The gateway's read-only routes. Each shows only the namespaces that the request's key reaches."""

import time
from collections.abc import Callable, Container, Iterable, Mapping

from aiohttp import web

from hotseat_operator.api.views.overview import STATUS_PATH, GpuOverview, ModelOverview, Overview
from hotseat_operator.gateway.directory import Addressee, Directory
from hotseat_operator.gateway.keys import CALLER, EVERYWHERE
from hotseat_operator.gateway.views.page import page
from hotseat_shared.http.model_cards import card_for, listing_for

Gpus = Callable[[], Iterable[GpuOverview]]


def views(
    directory: Directory, gpus: Gpus, open_requests: Mapping[str, int], warning: Callable[[], str | None]
) -> list[web.RouteDef]:
    started = int(time.time())

    def card(name: str, found: Addressee, reach: Container[str]) -> dict[str, object]:
        fixed = {"object": "model", "created": started, "owned_by": "hotseat"}
        parent = {"parent": directory.names_of(Addressee(found.model), reach)[0]} if found.adapter else {}
        served = {"max_model_len": found.model.status.max_model_len, "task": found.model.status.task}
        return {"id": name, "root": found.key, **parent, **fixed, **served}

    async def models(request: web.Request) -> web.Response:
        cards = [card(*each, request[CALLER].reach) for each in directory.listing(request[CALLER].reach)]
        return web.json_response(listing_for(request.headers, cards))

    async def one_model(request: web.Request) -> web.Response:
        name, reach = request.match_info["name"], request[CALLER].reach
        name = name if directory.find(name, reach) else name.strip("/")
        return web.json_response(card_for(request.headers, card(name, directory.resolve(name, reach), reach)))

    async def health(request: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})

    async def status(request: web.Request) -> web.Response:
        every = [ModelOverview.of(model) for _, model in sorted(directory.models.items())]
        whole = Overview(gpus=list(gpus()), models=every, warning=warning())
        seen = whole if request[CALLER].reach is EVERYWHERE else whole.within(request[CALLER].reach)
        return web.json_response(text=seen.model_dump_json(by_alias=True))

    async def activity(request: web.Request) -> web.Response:
        reach = request[CALLER].reach
        counts = {key: count for key, count in open_requests.items() if key.partition("/")[0] in reach}
        return web.json_response({"lanes": directory.timeline.lanes(reach), "open": counts})

    return [
        web.get("/", page),
        web.get("/v1/models", models),
        web.get("/v1/models/{name:.+}", one_model),
        web.get("/health", health),
        web.get(STATUS_PATH, status),
        web.get("/activity", activity),
    ]
