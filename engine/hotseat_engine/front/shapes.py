"""OpenAI's request bodies, as far as the engine honours them."""

from functools import cached_property
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from hotseat_engine.contract import RESUME_FIELD, Resume
from hotseat_engine.front.refusal import Refusal

# Parameters that the engine lacks, with the values that change nothing. Any other value is refused.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "logprobs": (),
    "top_logprobs": (0,),
    "prompt_logprobs": (),
    "logit_bias": ({},),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "min_p": (0,),
    "min_tokens": (0,),
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "structured_outputs": (),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    "continue_final_message": (False,),
    "include_stop_str_in_output": (False,),
    "skip_special_tokens": (True,),
}


_Stop = Annotated[str, Field(max_length=1024)]


class Body(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)


class ModelRequest(Body):
    model: str | None = None


class StreamOptions(Body):
    include_usage: bool | None = None


class GenerationRequest(ModelRequest):
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=64)] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    @cached_property
    def resume(self) -> Resume | None:
        """Where the gateway's stream from an earlier replica broke off."""
        try:
            resume: Resume | None = msgspec.convert((self.model_extra or {}).get(RESUME_FIELD), Resume | None)
        except msgspec.ValidationError as error:
            raise Refusal(400, f"{RESUME_FIELD}: {error}", param=RESUME_FIELD) from None
        return resume

    @property
    def stops(self) -> list[str]:
        return [stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop or []) if stop]

    @model_validator(mode="after")
    def _refuse_what_is_lacking(self) -> "GenerationRequest":
        for name, value in (self.model_extra or {}).items():
            if name in _NEUTRAL and value is not None and value is not False and value not in _NEUTRAL[name]:
                raise Refusal(400, f"{name} is not supported; leave it out", param=name, code="unsupported")
        return self


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: object) -> object:
        if not isinstance(content, list):
            return content
        for part in content:
            if (
                not isinstance(part, dict)
                or part.get("type") != "text"
                or not isinstance(part.get("text"), str)
            ):
                raise ValueError('this model takes only text parts, like {"type": "text", "text": "..."}')
        return "\n".join(part["text"] for part in content)

    def for_template(self) -> dict[str, Any]:
        role = "system" if self.role == "developer" else self.role
        return self.model_dump(exclude_none=True) | {"role": role, "content": self.content or ""}


class Conversation(Body):
    messages: Annotated[list[Message], Field(min_length=1)]
    add_generation_prompt: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    @field_validator("chat_template_kwargs")
    @classmethod
    def _keep_the_models_template(cls, settings: dict[str, Any] | None) -> dict[str, Any] | None:
        if settings and "chat_template" in settings:
            raise ValueError("a request cannot bring a chat_template of its own")
        return settings


class ChatRequest(GenerationRequest, Conversation):
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None


class CompletionRequest(GenerationRequest):
    prompt: str | list[int]

    @field_validator("prompt", mode="before")
    @classmethod
    def _single(cls, prompt: object) -> object:
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
            if len(prompt) > 1:
                raise ValueError("send one prompt in each request")
            return prompt[0]
        return prompt


B = TypeVar("B", bound=Body)


def parse(shape: type[B], body: bytes) -> B:
    try:
        return shape.model_validate_json(body)
    except ValidationError as error:
        first = error.errors()[0]
        # A union's members appear in the location too, under their types' names.
        path = [
            str(part)
            for part in first["loc"]
            if part not in ("str", "constrained-str") and "[" not in str(part)
        ]
        cause = first["msg"].removeprefix("Value error, ")
        raise Refusal(400, f"{'.'.join(path) or 'body'}: {cause}", param=path[0] if path else None) from None
