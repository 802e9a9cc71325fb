"""The messages and tools in the body of a chat request."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, Tag, field_validator, model_validator

from hotseat_engine.front.apis.transcript import Part, marked_text
from hotseat_engine.front.media.urls import ONLY_IMAGES
from hotseat_engine.front.requests.request import ImageUrl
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


class Located(Body):
    url: str


class ImagePart(Body):
    """As in vLLM, `detail` is ignored: the model's own processor decides the size."""

    type: Literal["image_url"]
    image_url: Located


def _kind_of(part: object) -> str:
    return "ImagePart" if isinstance(part, dict) and part.get("type") == "image_url" else "TextPart"


_Part = Annotated[
    Annotated[TextPart, Tag("TextPart")] | Annotated[ImagePart, Tag("ImagePart")], Discriminator(_kind_of)
]


def _in_standard_form(part: Any) -> Any:
    """Clients also send the shorter forms that vLLM takes."""
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if not isinstance(part, dict) or (kind := part.get("type")) == "text":
        return part
    if kind == "refusal":
        return {"type": "text", "text": part.get("refusal")}
    if kind in ("image_url", "input_image") or (kind is None and "image_url" in part):
        image = part.get("image_url")
        return {"type": "image_url", "image_url": {"url": image} if isinstance(image, str) else image}
    if re.search("video|audio", str(kind or list(part))):
        raise ValueError(ONLY_IMAGES)
    raise ValueError(f"a part's type must be text or image_url, and not {kind!s:.40}")


def _is_thinking(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "thinking" and isinstance(part.get("thinking"), str)


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Many[_Part] = ""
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
    def _standard_parts(cls, content: object) -> object:
        return list(map(_in_standard_form, content)) if isinstance(content, list) else content

    @property
    def text(self) -> str:
        if isinstance(self.content, str):
            return self.content
        return "\n".join(part.text for part in self.content if isinstance(part, TextPart))

    def marked_text(self, param: str, images: list[ImageUrl]) -> str:
        """The text with a mark for each image, which it adds to `images`. `param` names this message."""
        if isinstance(self.content, str):
            return self.content
        parts: list[Part] = [
            part.text
            if isinstance(part, TextPart)
            else ImageUrl(f"{param}.content.{index}.image_url", part.image_url.url)
            for index, part in enumerate(self.content)
        ]
        return marked_text(parts, images)


class TemplateFields(Body):
    chat_template_kwargs: dict[str, Any] = {}

    @field_validator("chat_template_kwargs")
    @classmethod
    def _keep_the_models_template(cls, kwargs: dict[str, Any]) -> dict[str, Any]:
        if "chat_template" in kwargs:
            raise ValueError("a request cannot bring a chat_template of its own")
        return kwargs


class Conversation(TemplateFields):
    messages: Annotated[Many[Message], Field(min_length=1, max_length=2**15)]
    tools: Annotated[Many[Tool], Field(max_length=2**12)] = []
    documents: Many[dict[str, Any]] = []
    reasoning_effort: Annotated[str, Field(max_length=32)] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False
