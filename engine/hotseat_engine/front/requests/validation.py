"""Reads a JSON body of any API, and refuses a wrong one by the name of its parameter."""

from collections.abc import Sequence
from typing import Annotated, Any, TypeVar

import msgspec
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from hotseat_engine.contract import RESUME_FIELD, Resume
from hotseat_shared.http.bodies import json_object
from hotseat_shared.http.refusal import Refusal

T = TypeVar("T")
# A list whose validation stops at the first error. Describing a megabyte of errors would take a gigabyte.
Many = Annotated[list[T], Field(fail_fast=True)]
# No API has an object with nearly this many fields, and pydantic holds the GIL while it copies them.
_MAX_FIELDS = 1024
_NAMES_SHOWN = 20


class Body(BaseModel):
    """A JSON object in a request. Null means "not set". As in vLLM, an unknown field is ignored."""

    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _normalize(cls, data: Any) -> Any:
        """Drops nulls, and makes whole floats integers, because JSON does not tell 2.0 from 2."""
        if not isinstance(data, dict):
            return data
        if len(data) > _MAX_FIELDS:
            raise ValueError(f"it has more than {_MAX_FIELDS} fields")
        return {
            name: int(value) if isinstance(value, float) and value.is_integer() else value
            for name, value in data.items()
            if value is not None
        }

    @property
    def extra(self) -> dict[str, Any]:
        return self.model_extra or {}


class ModelRequest(Body):
    model: str | None = None
    # As in vLLM, the lower goes first.
    priority: Annotated[int, Field(ge=-(2**63), lt=2**63)] = 0


B = TypeVar("B", bound=Body)


def parse(shape: type[B], body: bytes) -> B:
    return validate(shape, json_object(body))


def validate(shape: type[B], fields: dict[str, Any]) -> B:
    try:
        return shape.model_validate(fields)
    except ValidationError as error:
        # A union gives an error for each member. The client meant the member that got furthest.
        faults = error.errors()
        fault = max((each for each in faults if each["loc"][:1] == faults[0]["loc"][:1]), key=_depth)
        path = [str(part) for part in fault["loc"] if not _names_a_type(part)]
        cause = fault["msg"].removeprefix("Value error, ")
        raise Refusal(400, f"{'.'.join(path) or 'body'}: {cause}", param=path[0] if path else None) from None


def invalid(param: str, message: str, code: str | None = None) -> Refusal:
    """A 400 that names the parameter. `param` may be a dotted path into it."""
    return Refusal(400, f"{param}: {message}", param=param.partition(".")[0], code=code)


def resume_of(body: Body) -> Resume | None:
    """The point from which a gateway wants the stream resumed. It adds this field to a body of any API."""
    try:
        resume: Resume | None = msgspec.convert(body.extra.get(RESUME_FIELD), Resume | None, str_keys=True)
    except msgspec.ValidationError as error:
        raise invalid(RESUME_FIELD, str(error)) from None
    return resume


def served_name(asked: str | None, names: Sequence[str]) -> str:
    """The model name that the response states. A name that this engine does not serve gets a 404."""
    if asked and asked not in names:
        more = f" and {len(names) - _NAMES_SHOWN} more" * (len(names) > _NAMES_SHOWN)
        message = (
            f"model {asked[:253]} does not exist; this server has: {', '.join(names[:_NAMES_SHOWN])}{more}"
        )
        raise Refusal(404, message, param="model", code="model_not_found")
    return asked or names[0]


def _depth(fault: Any) -> tuple[bool, int]:
    return not fault["type"].endswith("_type"), len(fault["loc"])


def _names_a_type(part: str | int) -> bool:
    return isinstance(part, str) and (part in ("str", "constrained-str") or "[" in part or part[:1].isupper())
