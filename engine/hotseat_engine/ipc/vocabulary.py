"""llguidance's view of a model's tokens, which the front writes to a file and its children read."""

import os

import msgspec
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from hotseat_shared.linux.memory_file import memory_file


class Vocabulary(msgspec.Struct, frozen=True):
    # The tokenizer, as the `tokenizers` library serializes it.
    tokenizer: str
    # The width of the model's logits.
    size: int
    end_tokens: list[int]


def write_vocabulary(vocabulary: Vocabulary) -> int:
    descriptor = memory_file("hotseat-vocabulary")
    with os.fdopen(descriptor, "wb", closefd=False) as file:
        file.write(msgspec.msgpack.encode(vocabulary))
    return descriptor


def read_vocabulary(descriptor: int) -> LLTokenizer:
    """Raises `ValueError` if llguidance cannot use it. It holds the GIL for up to a second."""
    content = os.pread(descriptor, os.fstat(descriptor).st_size, 0)
    vocabulary = msgspec.msgpack.decode(content, type=Vocabulary)
    if not vocabulary.end_tokens:
        raise ValueError("the model has no end token")
    return LLTokenizer(vocabulary.tokenizer, n_vocab=vocabulary.size, eos_token=vocabulary.end_tokens)


def compiled(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    """Compiles a grammar, without holding the GIL. A failure shows in the matcher's `get_error`."""
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    # The first mask is much the slowest, and shows a grammar that matches nothing.
    matcher.compute_bitmask()
    return matcher
