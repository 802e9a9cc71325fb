"""How a pooling model wants its texts, as its own files say. The front follows this as it makes tokens."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class TextSettings:
    # The most tokens in an input, unless --max-model-len says otherwise.
    max_length: int
    # Named texts to put before an input, such as `query: `, and the one for a request that names none.
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    # If False, the prompt's tokens are attended to, and are left out of the pool.
    include_prompt: bool = True
    # True if texts must be put in lower case, whatever the tokenizer does.
    lowercase: bool = False
    # True if the tokenizer's chat template makes the text, and no special tokens are added to that. A prompt
    # is then a `system` message, a text a `user` message, and a pair a `query` and a `document` message.
    templated: bool = False
    # The template for that, if it is not the tokenizer's own, and the variables that it is given.
    template: str | None = None
    template_variables: dict[str, object] = field(default_factory=dict)
    # True if the template takes a message's content as a list of parts, and not as a string.
    structured: bool = False
    # The length that embeddings are cut to when a request asks for none.
    dimensions: int | None = None
