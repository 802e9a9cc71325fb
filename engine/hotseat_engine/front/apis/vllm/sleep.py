"""vLLM's sleep routes. A parameter may be in the query, or in a JSON body under any content type."""

import json
from typing import Any, get_args

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from hotseat_engine.front.grants.sleep import TAGS, Mode
from hotseat_engine.front.grants.standalone import StandaloneGrants
from hotseat_engine.front.replica import Replica
from hotseat_shared.http.refusal import Refusal

_LARGEST_BODY = 4096
_LEVELS, _MODES, _TAGS = (1, 2), get_args(Mode), sorted(TAGS)
_SLEEP = {"level": {"type": "integer", "enum": _LEVELS}, "mode": {"type": "string", "enum": _MODES}}
_WAKE = {"tags": {"type": "array", "items": {"type": "string", "enum": _TAGS}}}


def sleep_routes(replica: Replica) -> APIRouter:
    """Only an engine that runs alone has these routes. An arbiter decides by itself who sleeps."""
    grants = replica.grants
    assert isinstance(grants, StandaloneGrants)
    router = APIRouter()

    @router.post("/sleep", response_class=Response, openapi_extra=_openapi(_SLEEP))
    async def sleep(request: Request) -> Response:
        """Frees the device's memory. The weights wait in host memory at level 1, and on disk at level 2."""
        given = await _parameters(request, _SLEEP)
        level = _one_value("level", given, _LEVELS, replica.options.sleep_level)
        mode = _one_value("mode", given, _MODES, "keep")
        controller = await grants.sleep_controller()
        await controller.sleep(int(level), mode)
        return Response()

    @router.post("/wake_up", response_class=Response, openapi_extra=_openapi(_WAKE))
    async def wake_up(request: Request) -> Response:
        """Brings back what the tags name, or everything. It waits for memory that others hold."""
        given = await _parameters(request, _WAKE)
        tags = {part for each in given["tags"] for part in str(each).split(",")}
        for tag in tags:
            _check("tags", tag, _TAGS)
        controller = await grants.sleep_controller()
        await controller.wake(frozenset(tags) or TAGS)
        return Response()

    @router.get("/is_sleeping")
    async def is_sleeping() -> Response:
        """True while any part sleeps. 503 if the worker is dead."""
        controller = await grants.sleep_controller()
        return JSONResponse({"is_sleeping": controller.is_sleeping()})

    return router


def _openapi(parameters: dict[str, Any]) -> dict[str, Any]:
    """Describes a route's parameters, which FastAPI cannot see because they are parsed by hand."""
    body = {"type": "object", "properties": parameters, "additionalProperties": False}
    return {
        "parameters": [{"name": name, "in": "query", "schema": each} for name, each in parameters.items()],
        "requestBody": {"required": False, "content": {"application/json": {"schema": body}}},
        "responses": {
            "400": {"description": "A parameter is wrong"},
            "503": {"description": "The memory did not come in time, or the model has failed"},
        },
    }


async def _parameters(request: Request, known: dict[str, Any]) -> dict[str, list[Any]]:
    """Collects every value of each parameter. An unknown name is refused, since it is probably misspelt."""
    given: dict[str, list[Any]] = {name: [] for name in known}
    for name, value in [*request.query_params.multi_items(), *(await _body(request)).items()]:
        if name not in known:
            shown = ascii(name)[1:-1][:100]
            raise Refusal(400, f"{shown} is not a parameter here; those are: {', '.join(known)}", param=shown)
        many = isinstance(value, list) and known[name]["type"] == "array"
        given[name] += value if many else [] if value in (None, "") else [value]
    return given


async def _body(request: Request) -> dict[str, Any]:
    body = b""
    async for part in request.stream():
        body += part
        if len(body) > _LARGEST_BODY:
            raise Refusal(413, f"the body is larger than {_LARGEST_BODY} bytes")
    try:
        fields = json.loads(body.strip() or "null")
    except (ValueError, RecursionError) as error:
        raise Refusal(400, f"the body is not JSON: {error}") from None
    if not isinstance(fields, dict | None):
        raise Refusal(400, "the body is not a JSON object")
    return fields or {}


def _one_value(name: str, given: dict[str, list[Any]], choices: Any, default: Any) -> Any:
    """The value of a parameter that takes only one. It may be repeated, but must not differ."""
    values = sorted({str(value) for value in given[name]}) or [str(default)]
    for value in values:
        _check(name, value, choices)
    if len(values) > 1:
        raise Refusal(400, f"{name} is given as both {values[0]} and {values[1]}", param=name)
    return values[0]


def _check(name: str, value: str, choices: Any) -> None:
    if value not in map(str, choices):
        raise Refusal(400, f"{name} must be {' or '.join(map(str, choices))}, not {value!a:.100}", param=name)
