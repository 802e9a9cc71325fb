"""All that the engine takes from transformers: a model's config, and its tokenizer with the chat template.

Neither runs a model's own Python code.
"""

import copy
import importlib.util
import sys
from pathlib import Path
from typing import Any

import transformers

# Importing `transformers.models` reads the source of every model, which takes a sixth of a front's start. It
# only offers names that `transformers` has already, so an empty package takes its place.
if not transformers.is_torch_available() and (_spec := importlib.util.find_spec("transformers.models")):
    sys.modules.setdefault(_spec.name, importlib.util.module_from_spec(_spec))


def config_of(fields: dict[str, Any]) -> Any:
    """The config for these fields of a config.json, with the defaults of its `model_type` filled in."""
    return transformers.AutoConfig.for_model(**copy.deepcopy(fields))


def tokenizer_in(folder: Path) -> Any:
    return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
