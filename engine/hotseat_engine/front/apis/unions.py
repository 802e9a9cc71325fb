"""Validates an object of a request as the member of a union that its `type` names."""

from types import UnionType
from typing import Any, get_args

from pydantic import ValidatorFunctionWrapHandler, WrapValidator

from hotseat_engine.front.requests.validation import Body


class OtherType(Body):
    """An object of a type that has no class. The parser decides whether it is left out or refused."""

    type: str


def by_type(union: UnionType) -> WrapValidator:
    """The annotation of `union`, which includes `OtherType`.

    Each member lists its types in a `Literal`. One that has a default takes the objects with no type.
    """
    members: dict[str | None, type[Body]] = {}
    for member in get_args(union):
        field = member.model_fields["type"]
        members |= dict.fromkeys(get_args(field.annotation), member)
        if not field.is_required():
            members[None] = member

    def validate(value: Any, _: ValidatorFunctionWrapHandler) -> Body:
        if not isinstance(value, dict):
            raise ValueError("it must be an object")
        kind = value.get("type")
        member = members.get(kind, OtherType) if isinstance(kind, str | None) else OtherType
        return member.model_validate(value)

    return WrapValidator(validate)
