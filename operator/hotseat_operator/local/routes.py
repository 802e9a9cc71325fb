"""The route that `hotseat up` adds to its gateway, for `hotseat cordon` and `uncordon`."""

import ipaddress

from aiohttp import web
from pydantic import ValidationError

from hotseat_operator.api.gpu_health import CordonRequest
from hotseat_operator.api.overview import GPUS_PATH
from hotseat_operator.gateway.keys import REACH, need_unlimited
from hotseat_operator.local.machine import Machine
from hotseat_shared.refusal import Refusal


def routes(machine: Machine) -> list[web.RouteDef]:
    async def cordon(request: web.Request) -> web.Response:
        name, gpus = request.match_info["name"], machine.gpus.gpus
        need_unlimited(request[REACH], "a cordon")
        if not _is_from_this_machine(request):
            raise Refusal(403, "a GPU can be cordoned only from the machine that `hotseat up` runs on")
        if name not in gpus:
            raise Refusal(404, f"there is no GPU {name}; there are: {', '.join(gpus)}")
        try:
            wish = CordonRequest.model_validate_json(await request.read())
        except ValidationError:
            raise Refusal(400, 'the body must be like {"unschedulable": true}') from None
        await machine.set_cordon(name, wish)
        return web.json_response(text=machine.overview().model_dump_json(by_alias=True))

    # The method is not POST, which any web page may send to a local port.
    return [web.patch(GPUS_PATH + "/{name}", cordon)]


def _is_from_this_machine(request: web.Request) -> bool:
    own, peer = request.get_extra_info("sockname"), request.remote
    return bool(peer and own and (peer == own[0] or ipaddress.ip_address(peer).is_loopback))
