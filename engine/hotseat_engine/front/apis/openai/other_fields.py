"""Judges the fields of a request that the engine does not honour, so that none changes an answer in silence.

A field that is known to change the answer is refused, and one that is known not to is ignored. An unknown
field is ignored too, as in vLLM, but the log names it once.
"""

import logging
from collections.abc import Container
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
        allowed_token_ids bad_words cache_salt chat_template ec_transfer_params guided_whitespace_pattern
        kv_transfer_params logits_processors logprob_token_ids mm_processor_kwargs prompt_embeds
        repetition_detection return_prompt_text return_token_ids return_tokens_as_token_ids structural_tag
        use_beam_search vllm_xargs watermarking
        """,
        _OFF,
    ),
    # Those of other servers and APIs.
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
_INSTEAD = {
    "functions": "use tools",
    "function_call": "use tool_choice",
    "moderation": "nothing here scores or blocks a text, so leave it out",
    "prompt_logprobs": "use echo and logprobs, in a completion",
    "repeat_penalty": "use repetition_penalty",
    "stop_sequences": "use stop",
    "system": "use a message whose role is system",
    **dict.fromkeys(("ebnf", "grammar", "json_schema", "regex"), "use structured_outputs"),
    **dict.fromkeys(("max_new_tokens", "max_output_tokens", "n_predict", "num_predict"), "use max_tokens"),
}
# These label a request, bear on its speed or price, or go with something that is refused anyway.
HARMLESS = frozenset(
    """
    best_of guided_decoding_backend media_io_kwargs metadata prediction priority prompt_cache_key
    prompt_cache_options prompt_cache_retention request_id return_mm_kwargs return_token_offsets
    routed_experts_prompt_start safety_identifier service_tier session_id spaces_between_special_tokens store
    stream_interval truncation_side user
    """.split()  # noqa: SIM905
)

# The unknown fields that the log has named. There is a limit, because clients choose the names.
_logged: set[str] = set()
_MOST_LOGGED = 64


def check_other_fields(fields: dict[str, Any], *, n: int, of_other_route: Container[str]) -> None:
    for name, value in fields.items():
        unsupported = name in UNSUPPORTED and value not in UNSUPPORTED[name]
        if unsupported or (name == "best_of" and value != n) or name in of_other_route:
            raise invalid(
                name, f"this is not supported here; {_INSTEAD.get(name, 'leave it out')}", "unsupported"
            )
    for name in {name[:80] for name in fields.keys() - UNSUPPORTED.keys() - HARMLESS - {RESUME_FIELD}}:
        if name not in _logged and len(_logged) < _MOST_LOGGED:
            _logged.add(name)
            log.warning("a request has the field %r, which is unknown here and has no effect", name)
