"""Writes events as one of Anthropic's messages, whole or as the events of its stream."""

from collections.abc import Iterator
from typing import Any

import msgspec

from hotseat_engine.front.apis.anthropic.protocol import InputSchemaTool, MessagesRequest
from hotseat_engine.front.apis.blocks import Block, Blocks, arguments_of, packed
from hotseat_engine.front.apis.interface import ResponseInfo
from hotseat_engine.front.outputs.events import Delta, Event, Usage
from hotseat_shared.http.events import typed_event

_Json = dict[str, Any]
# Anthropic's schema requires these fields, which tell of what only its own service does.
_NULL_IN_MESSAGE = dict.fromkeys(["container", "stop_details"])
_NULL_IN_USAGE = dict.fromkeys(["cache_creation", "inference_geo", "server_tool_use", "service_tier"])


class MessagesEncoder:
    """Owns the blocks of one message.

    Clients parse a call's input as it comes, and fail on what is not JSON. So the input is sent when it is
    whole, unless its tool asks for eager streaming. Whatever is held back gives empty deltas, which tell a
    client that the model is still at work.
    """

    def __init__(self, body: MessagesRequest, info: ResponseInfo) -> None:
        self._info = info
        self._max_tokens = body.max_tokens
        self._blocks = Blocks()
        # A client that does not want to see the thinking still sends it back, in the signature.
        self._omits_thinking = body.thinking is not None and body.thinking.display == "omitted"
        self._eager = {
            tool.name
            for tool in body.tools
            if isinstance(tool, InputSchemaTool) and tool.eager_input_streaming
        }

    def whole(self, choices: dict[int, list[Event]], usage: Usage) -> bytes:
        if not self._max_tokens:
            message = self._message(Usage(usage.prompt_tokens, usage.cached_tokens))
            return msgspec.json.encode(message | {"stop_reason": "max_tokens"})
        content = [self._content(block, done=True) for block in self._blocks.read(choices[0])]
        ending = {"content": content, **self._stop(usage), "usage": self._final_usage(usage)}
        return msgspec.json.encode(self._message(usage) | ending)

    def start(self, usage: Usage) -> bytes:
        return typed_event("message_start", {"message": self._message(usage)})

    def delta(self, delta: Delta, usage: Usage) -> bytes:
        events = []
        for change, block in self._blocks.push(delta.events):
            place = {"index": block.index}
            if change == "opened":
                content = self._content(block, done=False)
                events.append(typed_event("content_block_start", {**place, "content_block": content}))
                continue
            deltas = [self._piece(block)] if change == "grown" else self._held_back(block)
            events += (typed_event("content_block_delta", {**place, "delta": each}) for each in deltas)
            if change == "closed":
                events.append(typed_event("content_block_stop", place))
        return b"".join(events)

    def end(self, usage: Usage) -> bytes:
        ending = {"delta": self._stop(usage), "usage": self._final_usage(usage)}
        return typed_event("message_delta", ending) + typed_event("message_stop", {})

    def _content(self, block: Block, *, done: bool) -> _Json:
        if block.kind == "text":
            return {"type": "text", "text": block.text, "citations": None}
        if block.kind == "reasoning":
            thinking = "" if self._omits_thinking else block.text
            return {
                "type": "thinking",
                "thinking": thinking,
                "signature": self._signature(block) if done else "",
            }
        call_id = f"toolu_{self._info.call_id(0, block.index)}"
        call = {"id": call_id, "name": block.name, "input": arguments_of(block)}
        return {"type": "tool_use", **call, "caller": {"type": "direct"}}

    def _piece(self, block: Block) -> _Json:
        piece = block.pieces[-1]
        if block.kind == "text":
            return {"type": "text_delta", "text": piece}
        if block.kind == "reasoning":
            return {"type": "thinking_delta", "thinking": "" if self._omits_thinking else piece}
        return {"type": "input_json_delta", "partial_json": piece if block.name in self._eager else ""}

    def _held_back(self, block: Block) -> Iterator[_Json]:
        if block.kind == "reasoning":
            yield {"type": "signature_delta", "signature": self._signature(block)}
        elif block.kind == "call" and block.name not in self._eager:
            yield {
                "type": "input_json_delta",
                "partial_json": msgspec.json.encode(arguments_of(block)).decode(),
            }

    def _signature(self, block: Block) -> str:
        """It is never empty, since clients drop a block of thinking that has no signature."""
        return packed(block.text if self._omits_thinking else "")

    def _message(self, usage: Usage) -> _Json:
        return {
            "id": f"msg_{self._info.id}",
            "type": "message",
            "role": "assistant",
            "model": self._info.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            **_NULL_IN_MESSAGE,
            "usage": _usage(usage),
        }

    def _stop(self, usage: Usage) -> _Json:
        finish = self._blocks.finish
        if finish.reason == "tool_calls":
            reason = "tool_use"
        elif finish.reason == "length":
            reason = (
                "max_tokens"
                if usage.completion_tokens >= self._max_tokens
                else "model_context_window_exceeded"
            )
        else:
            reason = "stop_sequence" if isinstance(finish.stop, str) else "end_turn"
        stop = finish.stop if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": stop, **_NULL_IN_MESSAGE}

    def _final_usage(self, usage: Usage) -> _Json:
        return _usage(usage) | {
            "output_tokens_details": {"thinking_tokens": self._blocks.finish.reasoning_tokens}
        }


def _usage(usage: Usage) -> _Json:
    """In this API, the input tokens do not include those that came from the cache."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": None,
        **_NULL_IN_USAGE,
    }
