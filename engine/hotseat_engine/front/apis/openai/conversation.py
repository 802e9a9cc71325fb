"""The messages and tools in the body of a chat request."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from hotseat_engine.front.requests.validation import Body, Many


class Named(Body):
    name: Annotated[str, Field(min_length=1, max_length=256)]


class Function(Named):
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class ToolName(Body):
    function: Named


class AllowedTools(Body):
    mode: Literal["auto", "required"]
    tools: Many[ToolName]


class ToolChoice(Body):
    type: Literal["function", "allowed_tools"] = "function"
    function: Named | None = None
    allowed_tools: AllowedTools | None = None


class Called(Named):
    # Whatever a client has made of a call's arguments is taken, so that they cannot end the conversation.
    arguments: Any = ""


class ToolCall(Body):
    id: str | None = None
    function: Called


class TextPart(Body):
    type: Literal["text"]
    text: str


def _is_thinking(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "thinking" and isinstance(part.get("thinking"), str)


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Many[TextPart] = ""
    tool_calls: Many[ToolCall] = []

    @model_validator(mode="after")
    def _no_legacy_call(self) -> Self:
        if self.extra.get("function_call") or self.extra.get("audio"):
            raise ValueError("function_call and audio are not supported; use tool_calls, and text")
        return self

    @model_validator(mode="before")
    @classmethod
    def _mistrals_thinking_parts(cls, fields: Any) -> Any:
        """They are an assistant's reasoning. In Magistral's system prompt, they show how to write that."""
        parts = fields.get("content") if isinstance(fields, dict) else None
        if not isinstance(parts, list) or not any(map(_is_thinking, parts)):
            return fields
        if fields.get("role") == "assistant":
            reasoning = "".join(part["thinking"] for part in parts if _is_thinking(part))
            return fields | {
                "content": [part for part in parts if not _is_thinking(part)],
                "reasoning": reasoning,
            }
        texts = [
            f"[THINK]{part['thinking']}[/THINK]" if _is_thinking(part) else TextPart.model_validate(part).text
            for part in parts
        ]
        return fields | {"content": "".join(texts)}

    @field_validator("content", mode="before")
    @classmethod
    def _only_text(cls, content: object) -> object:
        if not isinstance(content, list):
            return content
        parts: list[Any] = [
            {"type": "text", "text": part} if isinstance(part, str) else part for part in content
        ]
        for part in (part for part in parts if isinstance(part, dict)):
            if part.get("type") == "refusal":
                part.update(type="text", text=part.get("refusal"))
            elif part.get("type") != "text":
                raise ValueError(
                    f"this model takes only parts of type text, and not {part.get('type')!s:.40}"
                )
        return parts

    @property
    def text(self) -> str:
        return (
            self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)
        )


class Conversation(Body):
    messages: Annotated[Many[Message], Field(min_length=1, max_length=2**15)]
    tools: Annotated[Many[Tool], Field(max_length=2**12)] = []
    documents: Many[dict[str, Any]] = []
    reasoning_effort: Annotated[str, Field(max_length=32)] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template_kwargs: dict[str, Any] = {}

    @field_validator("chat_template_kwargs")
    @classmethod
    def _keep_the_models_template(cls, kwargs: dict[str, Any]) -> dict[str, Any]:
        if "chat_template" in kwargs:
            raise ValueError("a request cannot bring a chat_template of its own")
        return kwargs
