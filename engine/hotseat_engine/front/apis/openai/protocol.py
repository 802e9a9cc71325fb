"""OpenAI's request bodies, with vLLM's additions, as far as the engine honours them."""

from abc import abstractmethod
from functools import cached_property
from typing import Annotated, Any, Literal, Self

import msgspec
from pydantic import Field, field_validator, model_validator

from hotseat_engine.contract import RESUME_FIELD, Resume
from hotseat_engine.front.apis.openai.conversation import Conversation, ToolChoice
from hotseat_engine.front.requests.validation import Body, Many, bad

MOST_CHOICES = 1024
_MOST_LOGPROBS, _MOST_BIASES = 20, 2**14
# Parameters that would change the answer, and that the engine lacks, with the values that change nothing.
_LACKING: dict[str, tuple[Any, ...]] = {
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "function_call": ("none",),
    # Here even zero means something.
    **dict.fromkeys(("prompt_logprobs", "thinking_token_budget", "truncate_prompt_tokens"), ()),
    **dict.fromkeys(("length_penalty", "typical_p", "repeat_penalty", "tfs_z", "num_beams"), (1,)),
    **dict.fromkeys(
        """
        allowed_token_ids audio bad_words cache_salt chat_template functions grammar guided_whitespace_pattern
        json_schema kv_transfer_params logits_processors logprob_token_ids mirostat mm_processor_kwargs
        no_repeat_ngram_size prompt_embeds regex repetition_detection return_prompt_text
        return_token_ids return_tokens_as_token_ids structural_tag suffix top_a
        use_beam_search vllm_xargs watermarking web_search_options
        """.split(),  # noqa: SIM905
        (False, "", [], {}),
    ),
}
_INSTEAD = {
    "functions": "use tools",
    "function_call": "use tool_choice",
    "prompt_logprobs": "use echo and logprobs, in a completion",
    **dict.fromkeys(("grammar", "json_schema", "regex"), "use structured_outputs"),
}

_Stop = Annotated[str, Field(max_length=1024)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Share = Annotated[float, Field(ge=0, le=1)]
_FEW = Field(max_length=MOST_CHOICES)
_Schema = dict[str, Any] | str


class ModelRequest(Body):
    model: str | None = None


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class Defaults(Body):
    """The parameters for which a model's generation_config.json has defaults."""

    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    top_p: _Share = 1.0
    top_k: Annotated[int, Field(ge=-1)] = 0
    min_p: _Share = 0.0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    max_tokens: Annotated[int, Field(ge=0)] | None = None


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


class GenerationRequest(ModelRequest, Defaults):
    n: Annotated[int, Field(ge=1, le=128)] = 1
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    seed: int | None = None
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    logit_bias: dict[
        Annotated[str, Field(pattern=r"^-?[0-9]{1,18}$")], Annotated[float, Field(ge=-100, le=100)]
    ] = {}
    min_tokens: Annotated[int, Field(ge=0)] = 0
    stop: _Stop | Annotated[Many[_Stop], Field(max_length=64)] = []
    stop_token_ids: Annotated[Many[int], Field(max_length=1024)] = []
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    echo: bool = False
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: _Schema | None = None
    guided_regex: str | None = None
    guided_choice: Annotated[Many[str], Field(min_length=1)] | None = None
    guided_grammar: str | None = None

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _few_biases(cls, bias: object) -> object:
        if isinstance(bias, dict) and len(bias) > _MOST_BIASES:
            raise ValueError(f"it has more than {_MOST_BIASES} entries")
        return bias

    @property
    def only_echoes(self) -> bool:
        return self.max_tokens == 0 and not self.max_completion_tokens

    @cached_property
    def resume(self) -> Resume | None:
        """Where the gateway's stream from an earlier replica broke off."""
        try:
            resume: Resume | None = msgspec.convert(
                self.extra.get(RESUME_FIELD), Resume | None, str_keys=True
            )
        except msgspec.ValidationError as error:
            raise bad(RESUME_FIELD, str(error)) from None
        return resume

    @property
    def stops(self) -> list[str]:
        return [stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop) if stop]

    @property
    @abstractmethod
    def alternatives(self) -> int | None:
        """How many of the likeliest tokens it wants with each log probability; None if it wants none."""

    def over(self, defaults: Defaults) -> Self:
        unset = defaults.model_fields_set - self.model_fields_set - {"max_tokens"}
        return self.model_copy(update={name: getattr(defaults, name) for name in unset})

    @model_validator(mode="after")
    def _refuse_what_is_lacking(self) -> Self:
        for name, value in self.extra.items():
            lacking = name in _LACKING and value not in _LACKING[name]
            if (
                lacking
                or (name == "best_of" and value != self.n)
                or name in _OF_OTHER_ROUTE[type(self).__name__]
            ):
                raise bad(
                    name, f"this is not supported here; {_INSTEAD.get(name, 'leave it out')}", "unsupported"
                )
        return self


class ChatRequest(GenerationRequest, Conversation):
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=_MOST_LOGPROBS)] = 0
    tool_choice: Literal["none", "auto", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True

    @property
    def alternatives(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise bad("top_logprobs", "it needs logprobs to be true")
        return self.top_logprobs if self.logprobs else None


class CompletionRequest(GenerationRequest):
    prompt: str | Many[int] | Annotated[Many[str], _FEW] | Annotated[Many[Many[int]], _FEW]
    logprobs: Annotated[int, Field(ge=0, le=_MOST_LOGPROBS)] | None = None
    add_special_tokens: bool = True

    @field_validator("logprobs", mode="before")
    @classmethod
    def _as_in_a_chat(cls, logprobs: object) -> object:
        return {True: 0, False: None}[logprobs] if isinstance(logprobs, bool) else logprobs

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    @property
    def prompts(self) -> list[str | list[int]]:
        prompt: Any = self.prompt
        return prompt if prompt and isinstance(prompt, list) and not isinstance(prompt[0], int) else [prompt]


_OF_OTHER_ROUTE = {"ChatRequest": ("prompt",), "CompletionRequest": ("messages", "tools", "top_logprobs")}


class TokenizeText(ModelRequest):
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChat(ModelRequest, Conversation):
    return_token_strs: bool = False


class DetokenizeRequest(ModelRequest):
    tokens: Annotated[Many[int], Field(max_length=2**19)]
