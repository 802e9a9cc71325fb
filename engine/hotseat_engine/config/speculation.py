"""What `--speculative-config` asks for, in vLLM's words."""

import json
from typing import Annotated, Any, Literal

import msgspec

Method = Literal["ngram", "draft_model", "mtp"]
_ALIASES = {"qwen3_next_mtp": "mtp", "qwen3_5_mtp": "mtp", "glm4_moe_mtp": "mtp", "[ngram]": "ngram"}
_Count = Annotated[int, msgspec.Meta(ge=1, le=32)]


class Speculation(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    method: Method
    # The most drafts that one step checks for one request.
    num_speculative_tokens: _Count
    # The drafter's checkpoint. None for `ngram`, and for an `mtp` whose weights are among the model's own.
    model: str | None = None
    revision: str = "main"
    # `ngram` looks for an earlier occurrence of the last n tokens, with the largest n in this range.
    prompt_lookup_max: _Count = 5
    prompt_lookup_min: _Count = 2


def speculation_from(given: dict[str, Any]) -> Speculation:
    """Checks the flag's JSON object. Raises a `ValueError` that says what to change."""
    fields = {name: value for name, value in given.items() if value is not None}
    if fields.get("model") in ("ngram", "[ngram]"):
        fields.setdefault("method", fields.pop("model"))
    method = fields.get("method", "draft_model" if "model" in fields else None)
    fields["method"] = method = _ALIASES.get(str(method), method)
    if method not in ("ngram", "draft_model", "mtp"):
        raise ValueError(f"method is {json.dumps(method)}; it must be ngram, draft_model or mtp")
    if unknown := sorted(fields.keys() - set(Speculation.__struct_fields__)):
        known = ", ".join(Speculation.__struct_fields__)
        raise ValueError(f"{unknown[0]} is not supported; leave it out. The keys are: {known}")
    if method == "mtp":
        fields.setdefault("num_speculative_tokens", 1)
    speculation = msgspec.convert(fields, Speculation)
    least, most = speculation.prompt_lookup_min, speculation.prompt_lookup_max
    if method == "draft_model" and not speculation.model:
        raise ValueError("draft_model needs a model: a small one with the same tokenizer")
    if method == "ngram" and speculation.model:
        raise ValueError("ngram takes its drafts from the request's own tokens; leave model out")
    if least > most and {"prompt_lookup_min", "prompt_lookup_max"} <= fields.keys():
        raise ValueError(f"prompt_lookup_min is {least}, which is more than prompt_lookup_max")
    # Where only one of the two is given, the other's default gives way.
    other = {"prompt_lookup_max": least} if "prompt_lookup_min" in fields else {"prompt_lookup_min": most}
    return msgspec.structs.replace(speculation, **other) if least > most else speculation
