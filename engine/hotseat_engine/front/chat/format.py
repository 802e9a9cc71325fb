"""How one model is told about a conversation and its tools, and how it replies."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

from hotseat_engine.front.chat.detection import (
    Calls,
    begins_with_line_break,
    calls_of,
    reasoning_of,
    speaks_harmony,
    thinking_switch_of,
)
from hotseat_engine.front.chat.harmony import in_harmony
from hotseat_engine.front.chat.history import Accepts, Message, fitted
from hotseat_engine.front.chat.images import ImageTemplate
from hotseat_engine.front.chat.probe import probe, shows_all
from hotseat_engine.front.outputs.parsers.harmony import STOPS, HarmonyCalls, HarmonyReply
from hotseat_engine.front.outputs.parsers.interface import ReplyFormat
from hotseat_engine.front.outputs.parsers.reasoning import ReasoningFormat
from hotseat_engine.front.outputs.parsers.reply import MarkedReply, unparsable
from hotseat_engine.front.requests.request import Chat, ImageMarker, ToolUse
from hotseat_engine.front.requests.validation import invalid
from hotseat_engine.front.tokenizer import Tokenizer
from hotseat_shared.http.refusal import Refusal


@dataclass(frozen=True)
class ChatFormat:
    """What is learned about a model's chat template at load. It renders chats, and says what may follow."""

    tokenizer: Tokenizer
    # What the template accepts in a chat that has tools, and in one that has none.
    with_tools: Accepts
    without_tools: Accepts
    # None for a model that replies in Harmony, which has a place of its own for calls and for reasoning.
    calls: Calls | None
    reasoning: tuple[ReasoningFormat, ...]
    thinking_switch: str | None
    line_break: bool
    # The template's variables, unless a request sets them.
    defaults: dict[str, Any]
    # None for a model that takes no images.
    images: ImageTemplate | None = None

    @classmethod
    def of(
        cls,
        tokenizer: Tokenizer,
        tool_parser: str | None,
        reasoning_parser: str | None,
        defaults: dict[str, Any] | None = None,
    ) -> Self:
        """The parsers and the defaults are the values of vLLM's flags."""
        with_tools, without_tools = probe(tokenizer, with_tools=True), probe(tokenizer, with_tools=False)
        harmony = speaks_harmony(tokenizer, tool_parser, reasoning_parser)
        calls = None if harmony else calls_of(tokenizer, with_tools, tool_parser)
        return cls(
            tokenizer,
            with_tools.without_calls() if calls and calls.unparsable else with_tools,
            without_tools,
            calls,
            () if harmony else reasoning_of(tokenizer, reasoning_parser),
            thinking_switch_of(tokenizer, without_tools),
            begins_with_line_break(tokenizer, without_tools),
            defaults or {},
        )

    def with_images(self, marker: ImageMarker) -> Self:
        return replace(self, images=ImageTemplate.of(self.tokenizer, marker, self.with_tools))

    @property
    def end_tokens(self) -> frozenset[int]:
        """The tokens that end a reply, whether or not the model's config names them."""
        stops = () if self.calls else map(self.tokenizer.marker_id, STOPS)
        return frozenset(token for token in (self.tokenizer.end_token, *stops) if token is not None)

    def render(self, chat: Chat) -> str:
        chat = replace(
            chat, template_kwargs=self._switched(self.defaults) | self._switched(chat.template_kwargs)
        )
        if not self.calls:
            chat = in_harmony(chat)
        if chat.documents and "documents" not in self.tokenizer.template_text:
            raise invalid("documents", "this model's chat template has no place for them")
        accepts = self.with_tools if chat.tools else self.without_tools
        try:
            return self._render(chat, accepts)
        except Refusal:
            # No probe can try every schema and argument. If the template fails on one, it gets them as text.
            if chat.tools or any("tool_calls" in message for message in chat.messages):
                with suppress(Refusal):
                    return self._render(chat, self.without_tools.without_calls())
            raise

    def reply_format(self, prompt: str, tool_use: ToolUse | None) -> ReplyFormat:
        """What may follow this rendered prompt."""
        if not self.calls:
            return HarmonyReply.after(prompt, tool_use)
        # A template with no place for tools teaches no format, so its model is told of one that has a parser.
        if tool_use and self.calls.unparsable and self.with_tools.tools:
            raise unparsable(self.calls.unparsable)
        # A template may end the prompt by opening the reasoning, or by closing it so that there is none.
        end = prompt.rstrip()
        return MarkedReply(
            reasoning=self.reasoning,
            opened=next((each for each in self.reasoning if end.endswith(each.opener + each.channel)), None),
            closed=any(end.endswith(each.closer) for each in self.reasoning),
            # A reply that continues a message's text follows no marker, and keeps its line break.
            line_break=self.line_break and end.endswith(">"),
            calls=self.calls.formats if tool_use else (),
            tool_use=tool_use,
            foreign=self.calls.foreign if tool_use else {},
        )

    def _render(self, chat: Chat, accepts: Accepts) -> str:
        messages, variables = self._fitted(chat, accepts)
        template = self.images if self.images and chat.images else self.tokenizer
        # A template that fails a probe's order of roles may still show this one.
        if (lenient := accepts.in_any_order()) != accepts:
            unmoved, _ = self._fitted(chat, lenient)
            if unmoved != messages and shows_all(self.tokenizer, unmoved, chat.tools, variables):
                with suppress(Refusal):
                    return template.render(unmoved, variables, chat.param)
        return template.render(messages, variables, chat.param)

    def _fitted(self, chat: Chat, accepts: Accepts) -> tuple[list[Message], dict[str, Any]]:
        messages, variables = fitted(
            chat.messages, chat.tools, accepts, self.calls.formats[0] if self.calls else HarmonyCalls()
        )
        if chat.documents:
            variables["documents"] = chat.documents
        return messages, variables | chat.template_kwargs

    def _switched(self, variables: dict[str, Any]) -> dict[str, Any]:
        """The variables, with `enable_thinking` under the template's own name for it too."""
        if self.thinking_switch and "enable_thinking" in variables:
            return {self.thinking_switch: variables["enable_thinking"]} | variables
        return variables
