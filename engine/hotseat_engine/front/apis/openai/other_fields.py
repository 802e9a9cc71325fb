"""Judges the fields of a request that the engine does not honour, so that none changes an answer in silence.

A field that is known to change the answer is refused, and one that is known not to is ignored. An unknown
field is ignored too, as in vLLM, but the log names it once.
"""

import logging
from collections.abc import Mapping
from typing import Any

from hotseat_engine.contract import RESUME_FIELD
from hotseat_engine.front.requests.validation import invalid

log = logging.getLogger(__name__)


def _each(names: str, values: tuple[Any, ...]) -> dict[str, tuple[Any, ...]]:
    return dict.fromkeys(names.split(), values)


_OFF: tuple[Any, ...] = (False, "", [], {})
# Each of these would change the answer, unless it has one of the listed values.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    # OpenAI's. An empty object turns web search on.
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "function_call": ("none",),
    **_each("moderation web_search_options", (False,)),
    **_each("audio functions suffix", _OFF),
    # vLLM's.
    "length_penalty": (1,),
    "thinking_token_budget": (-1,),
    **_each("prompt_logprobs truncate_prompt_tokens", ()),
    **_each(
        """
        allowed_token_ids bad_words chat_template ec_transfer_params guided_whitespace_pattern
        kv_transfer_params logits_processors logprob_token_ids mm_processor_kwargs prompt_embeds
        repetition_detection return_prompt_text return_token_ids return_tokens_as_token_ids structural_tag
        use_beam_search vllm_xargs watermarking
        """,
        _OFF,
    ),
    # Those of other servers and APIs.
    "format": (*_OFF, "text"),
    "options": _OFF,
    **_each("num_beams repeat_penalty tfs_z typical_p", (1,)),
    **_each("n_predict num_predict top_n_sigma", (-1,)),
    **_each(
        """
        dry_multiplier dynatemp_range ebnf grammar json_schema lora_path max_new_tokens max_output_tokens
        mirostat no_repeat_ngram_size regex stop_regex stop_sequences system top_a xtc_probability
        """,
        _OFF,
    ),
}
_TOKEN_LIMITS = ("max_new_tokens", "max_output_tokens", "n_predict", "num_predict")
# Other servers' names for fields that are honoured here.
_SYNONYMS = {"repeat_penalty": "repetition_penalty", "stop_sequences": "stop"}
# These of Ollama's `options` say how to load a model.
_LOADING = {
    "low_vram",
    "main_gpu",
    "num_batch",
    "num_ctx",
    "num_gpu",
    "num_keep",
    "num_thread",
    "numa",
    "use_mlock",
    "use_mmap",
}
# Other servers' switches for reasoning, which `thinking_variables` honours.
_THINKING = ("enable_thinking", "reasoning", "think", "thinking")
_INSTEAD = {
    "functions": "use tools",
    "format": "use response_format",
    "function_call": "use tool_choice",
    "options": "use fields such as temperature and max_tokens",
    "moderation": "nothing here scores or blocks a text, so leave it out",
    "prompt_logprobs": "use echo and logprobs, in a completion",
    "repeat_penalty": "use repetition_penalty",
    "stop_sequences": "use stop",
    "system": "use a message whose role is system",
    **dict.fromkeys(("ebnf", "grammar", "json_schema", "regex"), "use structured_outputs"),
    **dict.fromkeys(_TOKEN_LIMITS, "use max_tokens"),
}
# These label a request, bear on its speed or price, or go with something that is refused anyway.
HARMLESS = frozenset(
    """
    best_of guided_decoding_backend media_io_kwargs metadata prediction prompt_cache_key
    prompt_cache_options prompt_cache_retention request_id return_mm_kwargs return_token_offsets
    routed_experts_prompt_start safety_identifier service_tier session_id spaces_between_special_tokens store
    stream_interval truncation_side user
    """.split()  # noqa: SIM905
)

# The unknown fields that the log has named. There is a limit, because clients choose the names.
_logged: set[str] = set()
_MOST_LOGGED = 64


def check_other_fields(fields: dict[str, Any], honoured: dict[str, Any], refused: Mapping[str, str]) -> None:
    """`honoured` has the request's fields that the engine does honour. `refused` has advice for others."""
    for name, value in fields.items():
        if name in ("n", "best_of"):
            unsupported = value != honoured.get("n", 1)
        else:
            unsupported = name in refused or (
                name in UNSUPPORTED and not _changes_nothing(name, value, honoured)
            )
        if unsupported:
            advice = refused.get(name) or _INSTEAD.get(name, "leave it out")
            raise invalid(name, f"this is not supported here; {advice}", "unsupported")
    for name in {
        name[:80] for name in fields.keys() - UNSUPPORTED.keys() - HARMLESS - {RESUME_FIELD, *_THINKING}
    }:
        if name not in _logged and len(_logged) < _MOST_LOGGED:
            _logged.add(name)
            log.warning("a request has the field %r, which is unknown here and has no effect", name)


def _changes_nothing(name: str, value: Any, honoured: dict[str, Any]) -> bool:
    """Whether the value is neutral, or asks for no more than an honoured field does."""
    if value is None or value in UNSUPPORTED.get(name, ()):
        return True
    if name == "options" and isinstance(value, dict):
        return all(key in _LOADING or _changes_nothing(key, each, honoured) for key, each in value.items())
    if name in _TOKEN_LIMITS:
        limit = honoured.get("max_completion_tokens") or honoured.get("max_tokens")
        return limit is not None and isinstance(value, int | float) and value >= limit
    if name == "format":
        return (
            value == "json" and "response_format" in honoured and honoured["response_format"].type != "text"
        )
    ours = honoured.get(_SYNONYMS.get(name, name))
    return value in (ours, [ours])


def thinking_variables(fields: dict[str, Any]) -> dict[str, Any]:
    """The template's variables for the switches of Qwen's, OpenRouter's, Ollama's and Anthropic's APIs."""
    variables: dict[str, Any] = {}
    for name in _THINKING:
        value = fields.get(name)
        settings = (
            value if isinstance(value, dict) else {"effort" if isinstance(value, str) else "enabled": value}
        )
        for key, setting in settings.items():
            if key == "enabled" and setting in (True, False):
                variables["enable_thinking"] = bool(setting)
            elif key == "type" and setting in ("enabled", "adaptive", "disabled"):
                variables["enable_thinking"] = setting != "disabled"
            elif key == "effort" and setting in ("none", "minimal", "low", "medium", "high", "xhigh", "max"):
                variables = {"reasoning_effort": setting, "enable_thinking": setting != "none"} | variables
            elif setting and key != "summary":
                message = f"this value of {key:.40} is not supported here; use reasoning_effort"
                raise invalid(name, message, "unsupported")
    return variables
