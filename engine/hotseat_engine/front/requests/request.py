"""The neutral request: what a client wants from a model, whichever API it used.

An API's parser makes one. Its values are valid by themselves, but have not been checked against the model.
Fields named `param` hold the API's own name for something, so that an error names what the client sent.
"""

import re
import secrets
from dataclasses import dataclass, field
from typing import Any, Literal

from hotseat_engine.contract import Resume

# The most choices that one request may have, over all of its prompts.
MAX_CHOICES = 1024

# No client can spell these, and none reaches a model. In the text of a message that has images, a mark stands
# for each image, with its number, and a break between two parts of text.
_NONCE = secrets.token_hex(8)
IMAGE_MARK = re.compile(rf"{_NONCE}\[(\d+)\]")
PART_BREAK = f"{_NONCE}|"


def image_mark(number: int) -> str:
    return f"{_NONCE}[{number}]"


@dataclass(frozen=True)
class ImageUrl:
    param: str
    url: str = field(repr=False)


@dataclass(frozen=True)
class ImageMarker:
    """How a model's chat template shows an image."""

    # The token that the image's own tokens replace, and all that the template writes for an image.
    placeholder: str
    written: str


@dataclass(frozen=True)
class Function:
    """A tool that the model may call."""

    name: str
    description: str | None = None
    # A JSON schema of its arguments.
    parameters: dict[str, Any] | None = None
    # Whether a grammar holds the arguments to that schema even when the call is optional.
    strict: bool = False


@dataclass(frozen=True)
class ToolUse:
    """The calls that a reply may contain."""

    functions: list[Function]
    # Whether the reply must be a call, and whether it ends after its first call.
    required: bool
    single: bool


@dataclass(frozen=True)
class Chat:
    """A conversation, which the model's chat template turns into one prompt."""

    param: str
    # In the form that Hugging Face chat templates take. Each one's content is a text.
    messages: list[dict[str, Any]]
    # The functions that the prompt describes. `ToolUse` may allow only some of them.
    tools: list[Function] = field(default_factory=list)
    documents: list[dict[str, Any]] = field(default_factory=list)
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    add_special_tokens: bool = False
    # The images, by the numbers in their marks.
    images: list[ImageUrl] = field(default_factory=list)


@dataclass(frozen=True)
class RawPrompts:
    """Texts or token ids, each of which the model continues as it stands."""

    param: str
    prompts: list[str | list[int]]
    add_special_tokens: bool = True


@dataclass(frozen=True)
class StructuredOutput:
    """The form that the answer must have."""

    param: str
    kind: Literal["json_schema", "regex", "choice", "grammar"]
    # A schema as a dict, a list of choices, or the text of a regular expression or a grammar.
    value: Any


@dataclass(frozen=True)
class Sampling:
    """How tokens are picked."""

    # For these five, None means the model's default.
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None

    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    seed: int | None = None


@dataclass(frozen=True)
class Stopping:
    """When a choice ends."""

    # Zero asks for the echo of the prompt alone.
    max_tokens: int | None = None
    max_tokens_param: str = "max_tokens"
    # The API's default for `max_tokens`. None means the model's default, or else the rest of the context.
    default_max_tokens: int | None = None
    min_tokens: int = 0
    strings: list[str] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    ignore_eos: bool = False


@dataclass(frozen=True)
class OutputOptions:
    """What the client is told about the tokens."""

    # How many alternatives go with each token's log probability. None asks for no log probabilities.
    logprobs: int | None = None
    # Whether each choice begins with its prompt's text, and with the prompt's log probabilities if any.
    echo_prompt: bool = False
    # Text with which each choice begins, such as the assistant's message that it continues.
    echo_text: str | None = None
    include_stop: bool = False
    skip_special_tokens: bool = True


@dataclass(frozen=True)
class GenerationRequest:
    # None means the server's first served name.
    model: str | None
    prompt: Chat | RawPrompts
    # The number of choices for each prompt.
    n: int = 1
    sampling: Sampling = field(default_factory=Sampling)
    stopping: Stopping = field(default_factory=Stopping)
    output: OutputOptions = field(default_factory=OutputOptions)
    tool_use: ToolUse | None = None
    structured_output: StructuredOutput | None = None
    # Only requests with the same salt share cached prefixes.
    cache_salt: str = ""
    stream: bool = False
    # Set by a gateway whose stream from an earlier replica broke off: the tokens that its client has had.
    resume: Resume | None = None
