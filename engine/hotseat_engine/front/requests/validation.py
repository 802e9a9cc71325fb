"""Reads a request's body, and refuses a wrong one by the name of its parameter."""

from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from hotseat_shared.refusal import Refusal

T = TypeVar("T")
# A list that stops at its first fault. A megabyte of them would otherwise take a gigabyte to describe.
Many = Annotated[list[T], Field(fail_fast=True)]
# Each of these becomes a Python object of fifty times its size.
_MOST_BRACKETS = 2**19


class Body(BaseModel):
    """Null means "not set". As in vLLM, an unknown field is passed over."""

    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _as_meant(cls, data: Any) -> Any:
        """JSON does not tell 2.0 from 2."""
        if not isinstance(data, dict):
            return data
        return {
            name: int(value) if isinstance(value, float) and value.is_integer() else value
            for name, value in data.items()
            if value is not None
        }

    @property
    def extra(self) -> dict[str, Any]:
        return self.model_extra or {}


B = TypeVar("B", bound=Body)


def parse(shape: type[B], body: bytes) -> B:
    if body.count(b"{") + body.count(b"[") > _MOST_BRACKETS:
        raise Refusal(413, f"the request has more than {_MOST_BRACKETS} brackets")
    try:
        return shape.model_validate_json(body)
    except ValidationError as error:
        # Of a union's members, the one that got furthest is the one that was meant.
        faults = error.errors()
        fault = max((each for each in faults if each["loc"][:1] == faults[0]["loc"][:1]), key=_depth)
        path = [str(part) for part in fault["loc"] if not _names_a_type(part)]
        cause = fault["msg"].removeprefix("Value error, ")
        raise Refusal(400, f"{'.'.join(path) or 'body'}: {cause}", param=path[0] if path else None) from None


def bad(param: str, message: str, code: str | None = None) -> Refusal:
    return Refusal(400, f"{param}: {message}", param=param.partition(".")[0], code=code)


def _depth(fault: Any) -> tuple[bool, int]:
    return not fault["type"].endswith("_type"), len(fault["loc"])


def _names_a_type(part: str | int) -> bool:
    return isinstance(part, str) and (part in ("str", "constrained-str") or "[" in part or part[:1].isupper())
