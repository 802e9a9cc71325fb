"""The rules about a request's tools that hold in every API."""

from collections.abc import Iterable, Mapping
from typing import Literal

from hotseat_engine.front.requests.request import Function, ToolUse
from hotseat_engine.front.requests.validation import invalid

Mode = Literal["none", "auto", "required"]

# The types of hosted tools that agents offer beside their own, without their user having asked for them.
_OPTIONAL = ("web_search", "web_fetch", "tool_search", "image_generation", "advisor")


def check_hosted_tools(types: Mapping[str, str], *, beside_functions: bool) -> None:
    """Refuses the tools that are not functions, unless the request can do without them.

    `types` has the type of each such tool, by its parameter.
    """
    for param, kind in types.items():
        if not (beside_functions and kind.startswith(_OPTIONAL)):
            message = (
                f"a tool of type {kind:.60} is built into a hosted service, and is not supported here; "
                "give the model a function that your program runs"
            )
            raise invalid(param, message, "unsupported")


def by_name(functions: Iterable[Function]) -> dict[str, Function]:
    named: dict[str, Function] = {}
    for function in functions:
        if named.setdefault(function.name, function) is not function:
            raise invalid("tools", f"two functions have the same name, {function.name}")
    return named


def tool_use_of(
    functions: Mapping[str, Function], mode: Mode, allowed: list[str] | None = None, *, single: bool
) -> ToolUse | None:
    """`allowed` has the names of the functions that `tool_choice` lists, if it lists any."""
    names = list(functions) if allowed is None else allowed
    if unknown := [name for name in names if name not in functions]:
        raise invalid("tool_choice", f"{unknown[0]} is not among the tools")
    if mode == "required" and not names:
        raise invalid("tool_choice", "a call is required, and there are no tools")
    if mode == "none" or not names:
        return None
    return ToolUse([functions[name] for name in names], mode == "required", single)
