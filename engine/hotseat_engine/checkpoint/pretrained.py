"""Takes from transformers a model's config, and its tokenizer with the chat template.

Neither runs a model's own Python code.
"""

import copy
import importlib.util
import json
import sys
from pathlib import Path
from typing import Any

import tokenizers
import transformers
from transformers.utils import chat_template_utils

# Importing `transformers.models` reads the source of every model, which takes a sixth of a front's start. It
# only offers names that `transformers` has already, so an empty package takes its place.
if not transformers.is_torch_available() and (_spec := importlib.util.find_spec("transformers.models")):
    sys.modules.setdefault(_spec.name, importlib.util.module_from_spec(_spec))


def config_of(fields: dict[str, Any]) -> Any:
    """The config for these fields of a config.json, with the defaults of its `model_type` filled in."""
    return transformers.AutoConfig.for_model(**copy.deepcopy(fields))


def tokenizer_in(folder: Path) -> Any:
    """The tokenizer as its tokenizer.json defines it, or else as transformers converts its older files."""
    if not (folder / "tokenizer.json").is_file():
        return of_named_class(folder)
    # The class that a model names would rebuild the pipeline by its own rules, and so give other tokens.
    tokenizer: Any = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    if tokenizer.eos_token is None:
        # An older model leaves the naming of its special tokens to that class.
        for role, token in of_named_class(folder).special_tokens_map.items():
            if (
                getattr(tokenizer, role) is None
                and tokenizer.backend_tokenizer.token_to_id(token) is not None
            ):
                setattr(tokenizer, role, token)
    return tokenizer


def of_named_class(folder: Path) -> Any:
    return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def templating(special: list[str], template: str | None) -> Any:
    """A tokenizer of nothing but Mistral's special tokens, by their ids, which runs a chat template."""
    words = tokenizers.models.WordLevel({name: token for token, name in enumerate(special)}, "<unk>")
    make: Any = transformers.PreTrainedTokenizerFast
    return make(
        tokenizer_object=tokenizers.Tokenizer(words),
        bos_token="<s>",
        eos_token="</s>",
        chat_template=template,
    )


def template_in(folder: Path) -> str | None:
    """The chat template of a model whose tokenizer transformers does not load."""
    if (file := folder / "chat_template.jinja").is_file():
        return file.read_text("utf-8")
    return _template_of(folder / "tokenizer_config.json")


def processor_template_in(folder: Path) -> str | None:
    """The chat template of a multimodal model's processor, which its tokenizer does not read."""
    return _template_of(folder / "chat_template.json") or _template_of(folder / "processor_config.json")


def _template_of(file: Path) -> str | None:
    template = json.loads(file.read_bytes()).get("chat_template") if file.is_file() else None
    return template if isinstance(template, str) else None


def sandbox_of(template: str) -> Any:
    """The Jinja environment of a chat template, which transformers compiles once and keeps."""
    compiled: Any = chat_template_utils._compile_jinja_template
    return compiled(template).environment
