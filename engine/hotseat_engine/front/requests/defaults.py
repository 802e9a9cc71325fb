"""A model's own defaults for sampling, from its generation_config.json."""

import logging
from typing import Annotated

import msgspec
from pydantic import Field

from hotseat_engine.checkpoint.inspect import Checkpoint
from hotseat_engine.config.options import Options
from hotseat_engine.errors import Unservable
from hotseat_engine.front.requests.validation import Body, parse
from hotseat_shared.http.refusal import Refusal

log = logging.getLogger(__name__)

_Probability = Annotated[float, Field(ge=0, le=1)]


class Defaults(Body):
    """The parameters for which a model's generation_config.json has defaults."""

    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    top_p: _Probability = 1.0
    top_k: Annotated[int, Field(ge=-1)] = 0
    min_p: _Probability = 0.0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    max_tokens: Annotated[int, Field(ge=0)] | None = None


# Maps a key of generation_config.json to its field.
_NAMES = {name: name for name in Defaults.model_fields} | {"max_new_tokens": "max_tokens"}


def defaults_of(checkpoint: Checkpoint, options: Options) -> Defaults:
    own = checkpoint.generation_config if options.generation_config == "auto" else {}
    stated = {
        _NAMES[name]: value
        for name, value in (own | options.override_generation_config).items()
        if name in _NAMES
    }
    try:
        defaults = parse(Defaults, msgspec.json.encode(stated))
    except Refusal as error:
        advice = "Set it with --override-generation-config, or use none with --generation-config vllm."
        raise Unservable("InvalidModel", f"a default for sampling is wrong: {error}. {advice}") from None
    if stated:
        log.info("sampling defaults: %s", stated)
    return defaults
