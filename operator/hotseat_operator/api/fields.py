"""Field types whose checks are written once, for pydantic and for the API server's CEL."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, GetCoreSchemaHandler, model_validator
from pydantic import GetJsonSchemaHandler as JsonHandler
from pydantic.alias_generators import to_camel
from pydantic_core import CoreSchema, core_schema

from hotseat_shared.sizes import SIZE_PATTERN, parse_size

GROUP = "hotseat.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"

DNS_LABEL = r"^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$"
DNS_NAME = r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$"
SERVICE_NAME = r"^[a-z]([-a-z0-9]{0,61}[a-z0-9])?$"
_DURATION_PART = r"([0-9]{1,6}(?:\.[0-9]{1,9})?)(ms|s|m|h)"
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}


class ApiModel(BaseModel):
    """The base of the API's types.

    Like Kubernetes, it uses camelCase, refuses unknown fields, coerces nothing, and reads null as "not set".
    """

    model_config = ConfigDict(
        alias_generator=to_camel, extra="forbid", strict=True, frozen=True, use_attribute_docstrings=True
    )

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return (
            {key: value for key, value in data.items() if value is not None}
            if isinstance(data, dict)
            else data
        )

    def dump(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)


class Observed(ApiModel):
    """The base of what Hotseat itself writes. It ignores unknown fields, which a later version may add."""

    model_config = ConfigDict(extra="ignore", strict=False, validate_by_name=True)


@dataclass(frozen=True)
class Rule:
    """One check on a value, written twice: as `holds` for Python, and as `cel` for the API server."""

    message: str
    cel: str
    holds: Callable[[Any], object]

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.no_info_after_validator_function(self._check, handler(source))

    def __get_pydantic_json_schema__(self, schema: CoreSchema, handler: JsonHandler) -> dict[str, Any]:
        described = handler(schema)
        rules = [*described.get("x-kubernetes-validations", []), {"rule": self.cel, "message": self.message}]
        return described | {"x-kubernetes-validations": rules}

    def _check(self, value: Any) -> Any:
        if not self.holds(value):
            raise ValueError(self.message)
        return value


def matching(pattern: str, message: str) -> Rule:
    return Rule(message, f"self.matches(r'{pattern}')", re.compile(pattern, re.ASCII).fullmatch)


def seconds(duration: str) -> float:
    return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_DURATION_PART, duration))


_DURATION_ADVICE = "must be a duration above zero, like 500ms, 5s, 30m or 1h30m"
_DURATION = rf"^({_DURATION_PART})+$"


def _no_bare_number(value: Any) -> Any:
    if isinstance(value, int | float):
        raise ValueError(_DURATION_ADVICE)
    return value


Duration = Annotated[
    str,
    Field(max_length=32),
    BeforeValidator(_no_bare_number),
    Rule(
        _DURATION_ADVICE,
        f"self.matches(r'{_DURATION}') && duration(self) > duration('0s')",
        lambda text: re.fullmatch(_DURATION, text) and seconds(text) > 0,
    ),
]

_SIZE_ADVICE = "must be a size, like 900Mi or 20Gi"


def _size_as_text(value: Any) -> Any:
    if isinstance(value, float):
        raise ValueError(_SIZE_ADVICE)
    return str(value) if type(value) is int else value


Size = Annotated[
    str,
    Field(max_length=32, json_schema_extra={"x-kubernetes-int-or-string": True, "pattern": SIZE_PATTERN}),
    BeforeValidator(_size_as_text),
    Rule(_SIZE_ADVICE, "type(self) == string || self >= 0", re.compile(SIZE_PATTERN).fullmatch),
]


def size(text: str | None) -> int | None:
    return None if text is None else parse_size(text)
