"""Writes events as OpenAI's chat completions and text completions, whole or in chunks."""

from abc import ABC, abstractmethod
from typing import Any

import msgspec

from hotseat_engine.front.apis.interface import ResponseInfo
from hotseat_engine.front.apis.openai.protocol import ChatRequest, CommonFields, CompletionRequest
from hotseat_engine.front.outputs.events import (
    Delta,
    Event,
    Finish,
    Logprob,
    Reasoning,
    Text,
    ToolArguments,
    ToolCall,
    Usage,
)
from hotseat_engine.front.tokenizer import Tokenizer
from hotseat_shared.http import events as sse

_ROLE = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
_encode = msgspec.json.Encoder().encode


class _OpenAiEncoder(ABC):
    """The envelope, the usage and the finish reason, which both routes share. It has no state."""

    def __init__(self, body: CommonFields, info: ResponseInfo, prefix: str, kind: str) -> None:
        self._info = info
        self._options = body.stream_options
        self._envelope = {
            "id": f"{prefix}-{info.id}",
            "object": kind,
            "created": info.created,
            "model": info.model,
        }

    def whole(self, choices: dict[int, list[Event]], usage: Usage) -> bytes:
        encoded = [self._choice(index, events) for index, events in sorted(choices.items())]
        return _encode(self._envelope | {"choices": encoded, "usage": _usage(usage)})

    def start(self, usage: Usage) -> bytes:
        return b""

    def delta(self, delta: Delta, usage: Usage) -> bytes:
        return self._chunk(self._choice(delta.choice, delta.events), usage) if delta.events else b""

    def end(self, usage: Usage) -> bytes:
        done = sse.event(b"[DONE]")
        if not self._options.include_usage:
            return done
        return sse.event(_encode(self._envelope | {"choices": [], "usage": _usage(usage)})) + done

    @abstractmethod
    def _content(self, index: int, events: list[Event]) -> dict[str, Any]:
        """The fields of a choice that hold its text and its calls."""

    @abstractmethod
    def _logprobs(self, logprobs: list[Logprob]) -> dict[str, Any]: ...

    def _choice(self, index: int, events: list[Event]) -> dict[str, Any]:
        logprobs = [event for event in events if type(event) is Logprob]
        choice = {"index": index, **self._content(index, events)}
        choice["logprobs"] = self._logprobs(logprobs) if logprobs else None
        if type(last := events[-1]) is Finish:
            choice |= {"finish_reason": last.reason, "stop_reason": last.stop}
        else:
            choice["finish_reason"] = None
        return choice

    def _chunk(self, choice: dict[str, Any], usage: Usage) -> bytes:
        chunk: dict[str, Any] = self._envelope | {"choices": [choice]}
        if self._options.include_usage:
            chunk["usage"] = _usage(usage) if self._options.continuous_usage_stats else None
        return sse.event(_encode(chunk))


class ChatEncoder(_OpenAiEncoder):
    def __init__(self, body: ChatRequest, info: ResponseInfo) -> None:
        super().__init__(
            body, info, "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion"
        )
        self._stream = body.stream
        self._include_reasoning = body.include_reasoning

    def start(self, usage: Usage) -> bytes:
        """Opens all choices together and in order, which the official client counts on."""
        return b"".join(self._chunk({"index": index} | _ROLE, usage) for index in range(self._info.choices))

    def _content(self, index: int, events: list[Event]) -> dict[str, Any]:
        content = reasoning = ""
        calls: dict[int, dict[str, Any]] = {}
        for event in events:
            if type(event) is Text:
                content += event.text
            elif type(event) is Reasoning:
                reasoning += event.text
            elif type(event) is ToolCall:
                call = self._call(calls, event.index)
                call["function"]["name"] = event.name
                call |= {"id": f"call_{self._info.call_id(index, event.index)}", "type": "function"}
            elif type(event) is ToolArguments:
                self._call(calls, event.index)["function"]["arguments"] += event.text
        message: dict[str, Any] = {} if self._stream else {"role": "assistant", "refusal": None}
        message["content"] = content or (None if calls or reasoning else "")
        if reasoning and self._include_reasoning:
            # vLLM has used both names.
            message |= {"reasoning": reasoning, "reasoning_content": reasoning}
        if calls:
            message["tool_calls"] = list(calls.values())
        return {"delta" if self._stream else "message": message}

    def _call(self, calls: dict[int, dict[str, Any]], index: int) -> dict[str, Any]:
        """The call with this index, which is added if it is new."""
        numbered = {"index": index} if self._stream else {}
        return calls.setdefault(index, {**numbered, "function": {"arguments": ""}})

    def _logprobs(self, logprobs: list[Logprob]) -> dict[str, Any]:
        content = [described_logprob(event, self._info.tokenizer) for event in logprobs]
        return {"content": content, "refusal": None}


class CompletionEncoder(_OpenAiEncoder):
    def __init__(self, body: CompletionRequest, info: ResponseInfo) -> None:
        super().__init__(body, info, "cmpl", "text_completion")

    def _content(self, index: int, events: list[Event]) -> dict[str, Any]:
        return {"text": "".join([event.text for event in events if type(event) is Text])}

    def _logprobs(self, logprobs: list[Logprob]) -> dict[str, Any]:
        def alternatives(event: Logprob) -> dict[str, float] | None:
            if event.score is None:
                return None
            scored = (*event.score.best, (event.token, event.score.logprob))
            return {self._name(token): logprob for token, logprob in scored}

        return {
            "tokens": [self._name(event.token) for event in logprobs],
            "token_logprobs": [event.score and event.score.logprob for event in logprobs],
            "top_logprobs": list(map(alternatives, logprobs)),
            "text_offset": [event.offset for event in logprobs],
        }

    def _name(self, token: int) -> str:
        content = self._info.tokenizer.bytes_of(token)
        try:
            return content.decode()
        except UnicodeDecodeError:
            # This is OpenAI's spelling, in which different parts of characters are different keys.
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in content)


def described_logprob(event: Logprob, tokenizer: Tokenizer) -> dict[str, Any]:
    """A token's log probability with its alternatives, as chats and responses have it."""

    def described(token: int, logprob: float) -> dict[str, Any]:
        content = tokenizer.bytes_of(token)
        return {"token": content.decode(errors="replace"), "logprob": logprob, "bytes": list(content)}

    logprob, best = (event.score.logprob, event.score.best) if event.score else (0.0, [])
    return described(event.token, logprob) | {"top_logprobs": [described(*each) for each in best]}


def _usage(usage: Usage) -> dict[str, Any]:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
