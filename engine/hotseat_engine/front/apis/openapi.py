"""Adds the request bodies to the OpenAPI spec. FastAPI never sees them, since the routes parse their own."""

from collections.abc import Iterable
from typing import Any

from pydantic.json_schema import models_json_schema

from hotseat_engine.front.requests.validation import Body

_REFERENCE = "#/components/schemas/{model}"


def takes(*bodies: type[Body]) -> dict[str, Any]:
    """The `openapi_extra` of a route that takes any of these bodies."""
    choices = [{"$ref": _REFERENCE.format(model=body.__name__)} for body in bodies]
    schema = {"anyOf": choices} if choices[1:] else choices[0]
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def with_bodies(spec: dict[str, Any], bodies: Iterable[type[Body]]) -> dict[str, Any]:
    """Adds the schemas to which `takes` refers."""
    _, schemas = models_json_schema([(body, "validation") for body in bodies], ref_template=_REFERENCE)
    spec.setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
    return spec
