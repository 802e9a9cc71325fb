"""The neutral request to a model that embeds or reranks. `request.py` is the one to a model that generates.

Its values are valid by themselves, but have not been checked against the model.
"""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Truncation:
    """What may be cut from an input. An overlong input is refused unless the request has one of these."""

    # The most tokens of a whole input, special tokens included. None means the model's length.
    tokens: int | None = None
    # True if an input loses its start, and not its end.
    left: bool = False
    # The most tokens of a pair's query, and of its document. Each of those keeps its start.
    query_tokens: int | None = None
    document_tokens: int | None = None


@dataclass(frozen=True)
class PoolingRequest:
    # The API's name for `inputs`, so that an error names what the client sent.
    param: str
    # Texts, or lists of token ids. For a reranker, these are the documents.
    inputs: Sequence[str] | Sequence[list[int]]
    # For a reranker: one query for all the documents, or one for each.
    queries: Sequence[str] = ()
    truncation: Truncation | None = None
    # The text that goes before each input, or the name of one of the model's. Without them, its default does.
    prompt: str | None = None
    prompt_name: str | None = None
    add_special_tokens: bool = True
