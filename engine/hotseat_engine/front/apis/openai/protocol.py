"""OpenAI's request bodies, with vLLM's additions, as far as the engine honours them."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from hotseat_engine.front.apis.openai.conversation import Conversation, ToolChoice
from hotseat_engine.front.apis.openai.other_fields import check_other_fields
from hotseat_engine.front.requests.defaults import Defaults
from hotseat_engine.front.requests.request import MAX_CHOICES
from hotseat_engine.front.requests.validation import Body, Many, ModelRequest

MAX_LOGPROBS, _MAX_BIASES = 20, 2**14

_Stop = Annotated[str, Field(max_length=1024)]
StopStrings = Annotated[Many[_Stop], Field(max_length=64)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_FEW = Field(max_length=MAX_CHOICES)
_Schema = dict[str, Any] | str


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class NamedSchema(Body):
    definition: dict[str, Any] = Field(alias="schema", default={"type": "object"})


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(Body):
    json_schema: _Schema | None = Field(alias="json", default=None)
    json_object: bool = False
    regex: str | None = None
    choice: Annotated[Many[str], Field(min_length=1)] | None = None
    grammar: str | None = None


class GenerationFields(ModelRequest, Defaults):
    """The fields that every API takes, as its own or as vLLM's additions to it."""

    # The fields that this API refuses, each with what to do instead, and those that it takes with no effect.
    # `other_fields.py` has those that are the same in every API.
    refused: ClassVar[dict[str, str]]
    ignored: ClassVar[frozenset[str]] = frozenset()

    seed: int | None = None
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    logit_bias: dict[
        Annotated[str, Field(pattern=r"^-?[0-9]{1,18}$")], Annotated[float, Field(ge=-100, le=100)]
    ] = {}
    min_tokens: Annotated[int, Field(ge=0)] = 0
    stop: _Stop | StopStrings = []
    stop_token_ids: Annotated[Many[int], Field(max_length=1024)] = []
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    cache_salt: Annotated[str, Field(max_length=1024)] = ""
    stream: bool = False
    structured_outputs: StructuredOutputs | None = None
    guided_json: _Schema | None = None
    guided_regex: str | None = None
    guided_choice: Annotated[Many[str], Field(min_length=1)] | None = None
    guided_grammar: str | None = None

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _few_biases(cls, bias: object) -> object:
        if isinstance(bias, dict) and len(bias) > _MAX_BIASES:
            raise ValueError(f"it has more than {_MAX_BIASES} entries")
        return bias

    @model_validator(mode="after")
    def _check_other_fields(self) -> Self:
        honoured = {name: getattr(self, name) for name in self.model_fields_set - self.extra.keys()}
        others = {name: value for name, value in self.extra.items() if name not in self.ignored}
        check_other_fields(others, honoured, self.refused)
        return self


class CommonFields(GenerationFields):
    """The fields that a chat and a completion share."""

    n: Annotated[int, Field(ge=1, le=128)] = 1
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    echo: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    response_format: ResponseFormat | None = None


class ChatRequest(CommonFields, Conversation):
    refused = {"prompt": "leave it out"}

    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] = 0
    tool_choice: Literal["none", "auto", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True


class CompletionRequest(CommonFields):
    refused = dict.fromkeys(("messages", "tools", "top_logprobs"), "leave it out")

    prompt: str | Many[int] | Annotated[Many[str], _FEW] | Annotated[Many[Many[int]], _FEW]
    logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] | None = None
    add_special_tokens: bool = True

    @field_validator("logprobs", mode="before")
    @classmethod
    def _accept_a_boolean(cls, logprobs: object) -> object:
        return {True: 0, False: None}[logprobs] if isinstance(logprobs, bool) else logprobs
