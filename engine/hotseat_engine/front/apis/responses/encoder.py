"""Writes events as one of OpenAI's responses, whole or as the events of its stream."""

import time
from itertools import count
from typing import Any

import msgspec

from hotseat_engine.front.apis.blocks import Block, Blocks
from hotseat_engine.front.apis.interface import ResponseInfo
from hotseat_engine.front.apis.responses.items import CALLS, Item, Json, MessageOutput, ReasoningOutput
from hotseat_engine.front.apis.responses.protocol import AnyTool, FunctionTool, ResponsesRequest, TextFormat
from hotseat_engine.front.apis.responses.toolbox import ClientTool, is_hosted, toolbox_of
from hotseat_engine.front.outputs.events import Delta, Event, Usage
from hotseat_engine.front.requests.request import Function
from hotseat_engine.front.requests.validation import Body
from hotseat_shared.http.events import typed_event


class ResponsesEncoder:
    """Owns the items of one response, and the numbers of its events."""

    def __init__(self, body: ResponsesRequest, info: ResponseInfo) -> None:
        self._body = body
        self._info = info
        self._toolbox = toolbox_of(body)
        self._blocks = Blocks()
        self._items: list[Item] = []
        self._numbers = count()
        self._settings = _settings(body, info)

    def whole(self, choices: dict[int, list[Event]], usage: Usage) -> bytes:
        self._items = list(map(self._item, self._blocks.read(choices[0])))
        return msgspec.json.encode(self._finished(usage))

    def start(self, usage: Usage) -> bytes:
        begun = {"response": self._response("in_progress")}
        return self._event("created", begun) + self._event("in_progress", begun)

    def delta(self, delta: Delta, usage: Usage) -> bytes:
        events = []
        for change, block in self._blocks.push(delta.events):
            place = {"output_index": block.index}
            if change == "opened":
                self._items.append(item := self._item(block))
                events.append(self._event("output_item.added", place | {"item": item.json(done=False)}))
            item = self._items[-1]
            own = (
                item.grown() if change == "grown" else item.opened() if change == "opened" else item.closed()
            )
            events += (self._event(kind, {"item_id": item.id, **place, **fields}) for kind, fields in own)
            if change == "closed":
                events.append(self._event("output_item.done", place | {"item": item.json(done=True)}))
        return b"".join(events)

    def end(self, usage: Usage) -> bytes:
        response = self._finished(usage)
        return self._event(response["status"], {"response": response})

    def _item(self, block: Block) -> Item:
        if block.kind == "call":
            # gpt-oss may call a function that it was not shown, and the client is the one to tell it so.
            unknown = ClientTool(Function(block.name), "function_call", block.name)
            tool = self._toolbox.get(block.name, unknown)
            return CALLS[tool.item_type](block, self._info, tool)
        if block.kind == "reasoning":
            encrypted = "reasoning.encrypted_content" in self._body.include
            return ReasoningOutput(block, self._info, encrypted=encrypted)
        return MessageOutput(block, self._info)

    def _event(self, kind: str, fields: Json) -> bytes:
        return typed_event(f"response.{kind}", {"sequence_number": next(self._numbers), **fields})

    def _finished(self, usage: Usage) -> Json:
        finish = self._blocks.finish
        if finish.reason == "length":
            response = self._response("incomplete") | {"incomplete_details": {"reason": "max_output_tokens"}}
        else:
            response = self._response("completed") | {"completed_at": int(time.time())}
        response["output"] = [item.json(done=True) for item in self._items]
        response["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": finish.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        return response

    def _response(self, status: str) -> Json:
        return {
            "id": f"resp_{self._info.id}",
            "object": "response",
            "created_at": self._info.created,
            "status": status,
            "model": self._info.model,
            "output": [],
            **dict.fromkeys(("usage", "completed_at", "incomplete_details", "error")),
            **self._settings,
        }


def _settings(body: ResponsesRequest, info: ResponseInfo) -> Json:
    """A response repeats its request's settings, as they were applied."""
    stated = """
        instructions max_output_tokens metadata parallel_tool_calls presence_penalty frequency_penalty
        prompt_cache_key safety_identifier top_logprobs user
        """.split()  # noqa: SIM905
    return {
        **{name: getattr(body, name) for name in stated},
        **{
            name: getattr(body if name in body.model_fields_set else info.defaults, name)
            for name in ("temperature", "top_p")
        },
        "tools": [_tool(tool) for tool in body.tools if not is_hosted(tool)],
        "tool_choice": _as_sent(body.tool_choice),
        "text": {"format": _format(body.text.format)},
        "reasoning": {"effort": body.reasoning.effort, "summary": None},
        "previous_response_id": body.hotseat_stored.previous_response_id,
        "store": body.hotseat_stored.store,
        "background": False,
        "max_tool_calls": None,
        "service_tier": "default",
        "truncation": "disabled",
    }


def _format(format: TextFormat) -> Json:
    if format.type != "json_schema":
        return {"type": format.type}
    notes = {"name": format.name, "description": format.description, "strict": format.strict}
    return {"type": format.type, "schema": format.definition, **notes}


def _tool(tool: AnyTool) -> Any:
    always = {"description": None, "parameters": None, "strict": False}
    return always | _as_sent(tool) if isinstance(tool, FunctionTool) else _as_sent(tool)


def _as_sent(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_as_sent, value))
    if not isinstance(value, Body):
        return value
    return {name: _as_sent(each) for name, each in value if name in value.model_fields_set}
