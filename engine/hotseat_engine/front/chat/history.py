"""Rewrites a conversation into one that a given chat template accepts, and shows in full.

A conversation that the template accepts as it stands keeps its prompt. Otherwise the part that the template
would refuse or drop is moved into the text of a message that it does show.
"""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, Self

from pydantic_core import from_json

from hotseat_engine.front.outputs.parsers.interface import CallWriter
from hotseat_engine.front.outputs.parsers.lark import as_json
from hotseat_engine.front.requests.request import Function

Message = dict[str, Any]


@dataclass(frozen=True)
class Accepts:
    """What a chat template accepts and shows. The defaults need only a user and an assistant in turn."""

    # Whether content must be a list of parts, as in some processors' templates.
    content_as_parts: bool = False
    # Roles in any order, and an assistant's message with no text.
    any_order: bool = False
    empty_replies: bool = False
    # A system message at the start; one there while the last message is a result; and one anywhere else.
    system: bool = False
    system_before_results: bool = False
    late_system: bool = False
    # The variable `tools`; a tool with no description there; and, for Phi, a system message's `tools`.
    tools: bool = False
    undescribed_tools: bool = False
    system_tools: bool = False
    # An assistant's `tool_calls`; their arguments as JSON text, not as an object; and several in a message.
    calls: bool = False
    arguments_as_text: bool = False
    parallel_calls: bool = False
    # Ids other than Mistral's, which are nine letters and digits.
    any_ids: bool = False
    # The role `tool`; such a message that answers no call; and a user who speaks after a call or result.
    results: bool = False
    stray_results: bool = False
    interruptions: bool = False
    # Whether earlier reasoning is shown only as a part of the content, as in Mistral's templates.
    thinking_parts: bool = False

    def without_calls(self) -> Self:
        """The same, but calls and their results are written into the messages' text."""
        return replace(self, calls=False, results=False, stray_results=False)

    def in_any_order(self) -> Self:
        """The same, but every message stays where it is, and keeps its role."""
        return replace(
            self,
            any_order=True,
            empty_replies=True,
            system=True,
            system_before_results=True,
            late_system=True,
            interruptions=True,
        )


def fitted(
    messages: list[Message], tools: list[Function], accepts: Accepts, format: CallWriter
) -> tuple[list[Message], dict[str, Any]]:
    """The messages and the variables for the template. `format` writes the calls that it would not show."""
    if tools and not accepts.tools:
        messages = _with_notice(messages, tools, accepts, format)
    messages = list(_exchanges_fitted(messages, accepts, format))
    messages = _system_fitted(messages, accepts)
    messages = list(_turns_fitted(messages, accepts))
    if accepts.content_as_parts:
        messages = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]
    if accepts.thinking_parts:
        messages = list(map(_with_thinking_part, messages))
    if not accepts.undescribed_tools:
        tools = [replace(each, description=each.description or "") for each in tools]
    return messages, {"tools": list(map(_as_tool, tools))} if tools and accepts.tools else {}


def _with_thinking_part(message: Message) -> Message:
    content, reasoning = message["content"], message.get("reasoning")
    if message["role"] != "assistant" or not reasoning or not isinstance(reasoning, str):
        return message
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return message | {"content": [{"type": "thinking", "thinking": reasoning}, *parts]}


def _as_tool(function: Function) -> dict[str, Any]:
    """The function in the form that Hugging Face chat templates take."""
    fields = {"name": function.name, "description": function.description, "parameters": function.parameters}
    stated = {name: value for name, value in fields.items() if value is not None}
    return {"type": "function", "function": stated}


def _with_notice(
    messages: list[Message], tools: list[Function], accepts: Accepts, format: CallWriter
) -> list[Message]:
    functions = [_as_tool(tool)["function"] for tool in tools]
    example = format.written([("NAME", {"PARAMETER": "VALUE"})])
    if accepts.system_tools:
        text = f"You can call functions. To call one, answer like this:\n{example}"
        notice = {"role": "system", "content": text, "tools": as_json(functions)}
    else:
        listing = "\n".join(map(as_json, functions))
        text = f"You can call these functions:\n{listing}\n\nTo call one, answer like this:\n{example}"
        notice = {"role": "system", "content": text}
    return (
        [_joined([messages[0], notice]), *messages[1:]]
        if messages[0]["role"] == "system"
        else [notice, *messages]
    )


def _exchanges_fitted(messages: list[Message], accepts: Accepts, format: CallWriter) -> Iterator[Message]:
    """An exchange is a message together with the results that follow it."""
    exchanges: list[tuple[Message | None, list[Message]]] = [(None, [])]
    for message in messages:
        if message["role"] == "tool":
            exchanges[-1][1].append(message)
        else:
            exchanges.append((message, []))
    for number, (head, results) in enumerate(exchanges):
        stray = results
        if head and head.get("tool_calls"):
            answered, stray = _paired(head["tool_calls"], results, number)
            yield from _calls_fitted(head, answered, accepts, format)
        elif head:
            yield head
        yield from _results_fitted(stray, accepts, native=accepts.stray_results and accepts.any_order)


# A call, with its result if it has one.
_Answered = tuple[dict[str, Any], list[Message]]


def _paired(
    calls: list[dict[str, Any]], results: list[Message], number: int
) -> tuple[list[_Answered], list[Message]]:
    """Gives each call the result with its id, or else the next that is left over. Also returns the rest."""
    positions = {call["id"]: at for at, call in reversed(list(enumerate(calls))) if call["id"]}
    by_position: dict[int, Message] = {}
    others = []
    for result in results:
        at = positions.get(str(result.get("tool_call_id")))
        if at is None or by_position.setdefault(at, result) is not result:
            others.append(result)
    left_over, answered = iter(others), []
    for at, call in enumerate(calls):
        result = by_position.get(at) or next(left_over, {})
        call_id = call["id"] or str(result.get("tool_call_id") or f"call_{number}_{at}")
        named = {"name": call["function"]["name"]} | result | {"tool_call_id": call_id}
        answered.append((call | {"id": call_id}, [named] if result else []))
    return answered, list(left_over)


def _calls_fitted(
    head: Message, answered: list[_Answered], accepts: Accepts, format: CallWriter
) -> Iterator[Message]:
    head = {key: value for key, value in head.items() if key != "tool_calls"}
    together = accepts.parallel_calls or not accepts.calls
    for group in [answered] if together else [[pair] for pair in answered]:
        if accepts.calls:
            yield head | {"tool_calls": [_call_fitted(call, accepts) for call, _ in group]}
        else:
            calls = [(call["function"]["name"], _arguments_of(call)) for call, _ in group]
            yield head | {"content": head["content"] + format.written(calls)}
        yield from _results_fitted(
            [each for _, results in group for each in results], accepts, native=accepts.results
        )
        head = {"role": head["role"], "content": ""}


def _call_fitted(call: dict[str, Any], accepts: Accepts) -> dict[str, Any]:
    arguments = _arguments_of(call)
    function = call["function"] | {
        "arguments": as_json(arguments) if accepts.arguments_as_text else arguments
    }
    return call | {"id": _id_fitted(call["id"], accepts), "function": function}


def _arguments_of(call: dict[str, Any]) -> dict[str, Any]:
    """As much of an object as the arguments have, since an answer may have been cut off or garbled."""
    arguments = call["function"]["arguments"]
    try:
        # Some clients encode them twice.
        while isinstance(arguments, str):
            # pydantic's parser also bounds the depth, which a template's recursion could not take.
            arguments = from_json(arguments, allow_partial="trailing-strings", allow_inf_nan=False)
    except ValueError:
        return {}
    return arguments if isinstance(arguments, dict) else {}


def _id_fitted(call_id: str, accepts: Accepts) -> str:
    """A short id is a hash of the client's, so that the prompt's prefix stays the same from turn to turn."""
    if accepts.any_ids or re.fullmatch("[A-Za-z0-9]{9}", call_id):
        return call_id
    return hashlib.blake2b(call_id.encode()).hexdigest()[:9]


def _results_fitted(results: list[Message], accepts: Accepts, *, native: bool) -> Iterator[Message]:
    if native:
        for result in results:
            yield result | {"tool_call_id": _id_fitted(str(result.get("tool_call_id", "")), accepts)}
    elif results:
        texts = (f"<tool_response>\n{result['content']}\n</tool_response>" for result in results)
        yield {"role": "user", "content": "\n".join(texts)}


def _system_fitted(messages: list[Message], accepts: Accepts) -> list[Message]:
    leading = next((at for at, each in enumerate(messages) if each["role"] != "system"), len(messages))
    system, rest = messages[:leading], messages[leading:]
    if not accepts.late_system:
        system = [_joined(system)] if system else []
        rest = [each | {"role": "user"} if each["role"] == "system" else each for each in rest]
    shown = accepts.system_before_results if messages[-1]["role"] == "tool" else accepts.system
    if not system or (shown and (rest or accepts.any_order)):
        return [*system, *rest]
    # A template that shows it only before a user's last message has it in that message.
    users = [at for at, each in enumerate(rest) if each["role"] == "user"]
    at = users[-1] if accepts.system and users else 0
    replaced = rest[at : at + 1] if at in users else []
    return [*rest[:at], _joined([*system, *replaced]) | {"role": "user"}, *rest[at + len(replaced) :]]


def _turns_fitted(messages: list[Message], accepts: Accepts) -> Iterator[Message]:
    """Joins the messages of one turn, and adds an empty turn where the template misses one."""
    if not accepts.any_order:
        runs = [(role, list(run)) for role, run in groupby(messages, lambda each: each["role"])]
        messages = [each for role, run in runs for each in (run if role == "tool" else [_joined(run)])]
    previous: Message = {"role": "system"}
    empty = {"role": "assistant", "content": "" if accepts.empty_replies else " "}
    for message in messages:
        role = message["role"]
        if role == "assistant" and previous["role"] == "system" and not accepts.any_order:
            yield {"role": "user", "content": ""}
        if (
            role == "user"
            and (previous["role"] == "tool" or "tool_calls" in previous)
            and not accepts.interruptions
        ):
            yield empty
        silent = role == "assistant" and not message["content"] and "tool_calls" not in message
        yield message | empty if silent else message
        previous = message


def _joined(messages: list[Message]) -> Message:
    joined = {key: value for message in messages for key, value in message.items()}
    joined["content"] = "\n\n".join(message["content"] for message in messages if message["content"])
    if "tool_calls" in joined:
        joined["tool_calls"] = [call for message in messages for call in message.get("tool_calls", [])]
    return joined
