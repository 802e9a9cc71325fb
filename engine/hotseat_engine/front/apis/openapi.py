"""The request bodies' part of the OpenAPI spec. FastAPI never sees them, since the routes parse their own."""

from typing import Any

from pydantic.json_schema import models_json_schema

from hotseat_engine.front.apis.openai import protocol
from hotseat_engine.front.requests.validation import Body

_REFERENCE = "#/components/schemas/{model}"
_SHAPES = (
    protocol.ChatRequest,
    protocol.CompletionRequest,
    protocol.TokenizeText,
    protocol.TokenizeChat,
    protocol.DetokenizeRequest,
)


def takes(*bodies: type[Body]) -> dict[str, Any]:
    """For a route's `openapi_extra`."""
    choices = [{"$ref": _REFERENCE.format(model=body.__name__)} for body in bodies]
    schema = {"anyOf": choices} if choices[1:] else choices[0]
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def with_bodies(spec: dict[str, Any]) -> dict[str, Any]:
    _, schemas = models_json_schema([(shape, "validation") for shape in _SHAPES], ref_template=_REFERENCE)
    spec.setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
    return spec
