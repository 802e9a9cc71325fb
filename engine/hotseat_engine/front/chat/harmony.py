"""Puts a chat into the terms of gpt-oss's template, which has its own names and limits."""

from dataclasses import replace
from typing import Any

from hotseat_engine.front.chat.history import Message
from hotseat_engine.front.outputs.parsers.harmony import CHANNEL, END, MESSAGE, START
from hotseat_engine.front.outputs.parsers.lark import as_json
from hotseat_engine.front.requests.request import Chat, Function

# The model always reasons, and knows the efforts low, medium and high.
_NEAREST_EFFORT = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


def in_harmony(chat: Chat) -> Chat:
    variables = dict(chat.template_kwargs)
    effort = "none" if variables.get("enable_thinking") is False else variables.get("reasoning_effort")
    if isinstance(effort, str) and effort in _NEAREST_EFFORT:
        variables["reasoning_effort"] = _NEAREST_EFFORT[effort]
    messages, tools = list(map(_with_thinking, chat.messages)), list(map(_with_text_defaults, chat.tools))
    return replace(chat, messages=messages, tools=tools, template_kwargs=variables)


def _with_thinking(message: Message) -> Message:
    """The template shows the `thinking` before a call until there is a final answer, as the model expects.

    It refuses a preamble beside that, so the preamble follows the thinking as a message of its own.
    """
    thinking = message.get("thinking") or message.get("reasoning")
    message = {key: value for key, value in message.items() if key != "thinking"}
    if not (thinking and isinstance(thinking, str) and "tool_calls" in message):
        return message
    if preamble := message["content"]:
        thinking += f"{END}{START}assistant{CHANNEL}commentary{MESSAGE}{preamble}"
    return message | {"content": "", "thinking": thinking}


def _with_text_defaults(function: Function) -> Function:
    """The template fails on the default of an `enum` or a `oneOf` unless that is a string."""

    def fitted(schema: Any) -> Any:
        listed = isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))
        if listed and not isinstance(schema.get("default", ""), str):
            return schema | {"default": as_json(schema["default"])}
        return schema

    parameters = function.parameters or {}
    if not isinstance(properties := parameters.get("properties"), dict):
        return function
    properties = {name: fitted(schema) for name, schema in properties.items()}
    return replace(function, parameters=parameters | {"properties": properties})
