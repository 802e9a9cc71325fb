"""Tells that a text cannot fit a context, for about the cost of tokenizing one that can."""

from hotseat_engine.front.tokenizer import Tokenizer

_PIECE_CHARACTERS = 2**16
# A cut between two pieces may add a few tokens, so their sum must be this far over the context.
_MARGIN = 1.25
# Prose and code have fewer characters for each token. A text within this is tokenized once, and whole.
_LIKELY_CHARACTERS = 6


def far_over(text: str, max_tokens: int, tokenizer: Tokenizer) -> bool:
    """True only for a text that has more than `max_tokens`. One that is a little over may pass."""
    if len(text) > max_tokens * tokenizer.longest_token:
        return True
    if len(text) <= max(max_tokens * _LIKELY_CHARACTERS, _PIECE_CHARACTERS):
        return False
    tokens = 0
    for start in range(0, len(text), _PIECE_CHARACTERS):
        tokens += len(tokenizer.encode(text[start : start + _PIECE_CHARACTERS], special=False))
        if tokens > max_tokens * _MARGIN:
            return True
    return False
