"""The routes that `hotseat up` adds to its gateway, for `cordon`, `apply`, `delete` and `logs`."""

import ipaddress
import socket

from aiohttp import web
from pydantic import ValidationError

from hotseat_operator.api.documents import MOST_BYTES
from hotseat_operator.api.gpu_health import CordonRequest
from hotseat_operator.api.manifests import parse_manifests
from hotseat_operator.api.model_deployment import ModelDeployment
from hotseat_operator.api.views.changes import LOGS_PATH, MODELS_PATH, Change, Changes, Outcome
from hotseat_operator.api.views.overview import GPUS_PATH
from hotseat_operator.gateway.keys import CALLER
from hotseat_operator.local.machine import Machine
from hotseat_shared.http.refusal import Refusal

_MOST_NAMED = 20


def routes(machine: Machine, host: str) -> list[web.RouteDef]:
    """`host` is what the gateway listens on."""
    own_names = {"localhost", socket.gethostname().lower(), host.lower()}

    def authorize(request: web.Request, what: str) -> None:
        _need_the_owner(request, what)
        _need_our_name(request, what, own_names)

    def named(request: web.Request) -> ModelDeployment:
        name, namespace = request.query.get("name", ""), request.query.get("namespace")
        if model := machine.find(name, namespace):
            return model
        keys = sorted(machine.directory.models)
        listed = ", ".join(keys[:_MOST_NAMED]) + (", …" if len(keys) > _MOST_NAMED else "")
        where = f" in namespace {namespace}" if namespace else ""
        cause = f"model {name[:253]} is not found{where}; there are: {listed or 'none'}"
        raise Refusal(404, cause, code="model_not_found")

    async def cordon(request: web.Request) -> web.Response:
        name, gpus = request.match_info["name"], machine.gpus.gpus
        _need_the_owner(request, "a cordon")
        if name not in gpus:
            raise Refusal(404, f"there is no GPU {name}; there are: {', '.join(gpus)}")
        try:
            wish = CordonRequest.model_validate_json(await request.read())
        except ValidationError:
            raise Refusal(400, 'the body must be like {"unschedulable": true}') from None
        await machine.set_cordon(name, wish)
        return web.json_response(text=machine.overview().model_dump_json(by_alias=True))

    async def apply(request: web.Request) -> web.Response:
        authorize(request, "a change of models")
        manifests = parse_manifests(await request.clone(client_max_size=MOST_BYTES).read(), "the body")
        if manifests.errors:
            raise Refusal(400, "; ".join(manifests.errors[:_MOST_NAMED]))
        return _answer([(model, machine.apply(model)) for model in manifests.models])

    async def delete(request: web.Request) -> web.Response:
        authorize(request, "a change of models")
        model = named(request)
        machine.delete(model.key)
        return _answer([(model, "deleted")])

    async def logs(request: web.Request) -> web.StreamResponse:
        authorize(request, "a model's log")
        log = machine.log_of(named(request).key)
        response = web.StreamResponse(headers={"Content-Type": "text/plain; charset=utf-8"})
        await response.prepare(request)
        async for lines in log.read(follow=request.query.get("follow") == "true"):
            await response.write(lines.encode(errors="replace"))
        return response

    return [
        web.patch(GPUS_PATH + "/{name}", cordon),
        web.patch(MODELS_PATH, apply),
        web.delete(MODELS_PATH, delete),
        web.get(LOGS_PATH, logs, allow_head=False),
    ]


def _answer(outcomes: list[tuple[ModelDeployment, Outcome]]) -> web.Response:
    changes = [
        Change(namespace=model.metadata.namespace, name=model.metadata.name, outcome=outcome)
        for model, outcome in outcomes
    ]
    return web.json_response(Changes(changes=changes).dump())


def _need_the_owner(request: web.Request, what: str) -> None:
    """A browser sends `Origin` with every PATCH and DELETE, and with every read that CORS could allow."""
    request[CALLER].need_unlimited(what)
    own, peer = request.get_extra_info("sockname"), request.remote
    if not (peer and own and (peer == own[0] or ipaddress.ip_address(peer).is_loopback)):
        raise Refusal(403, f"{what} can be asked for only from the machine that `hotseat up` runs on")
    if "Origin" in request.headers:
        raise Refusal(403, f"{what} cannot be asked for by a web page; use the `hotseat` command")


def _need_our_name(request: web.Request, what: str, own_names: set[str]) -> None:
    """A page whose name has been pointed at this machine (DNS rebinding) sends no origin with a GET."""
    name = ""
    try:
        name = request.url.host or ""
        ipaddress.ip_address(name)
    except ValueError:
        if name not in own_names:
            advice = f"give --url with an IP address or one of: {', '.join(sorted(own_names))}"
            raise Refusal(403, f"{what} cannot be asked for under another host's name; {advice}") from None
