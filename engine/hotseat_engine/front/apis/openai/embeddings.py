"""OpenAI's /v1/embeddings, with vLLM's additions: its body, its parser and its encoder."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

import msgspec
import numpy as np
from numpy.typing import NDArray
from pydantic import Field, field_validator, model_validator

from hotseat_engine.front.apis.openai.other_fields import check_other_fields
from hotseat_engine.front.prepare import Prepared
from hotseat_engine.front.requests.pooling import PoolingRequest, Truncation
from hotseat_engine.front.requests.validation import Many, ModelRequest, invalid

# The event loop encodes about this many numbers at a time, which takes a millisecond or two.
_NUMBERS_AT_ONCE = {"float": 2**14, "base64": 2**16}
# These of vLLM's fields would change the answer.
_UNSUPPORTED = frozenset({"messages", "chat_template_kwargs", "padding"})
_encoder = msgspec.json.Encoder()


class PoolingBody(ModelRequest):
    """The fields that the routes of embedders and of rerankers share."""

    # -1 means the model's length.
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = None
    truncation_side: Literal["left", "right"] = "right"
    # Other servers' spelling of `truncate_prompt_tokens: -1`.
    truncate: bool = False
    prompt_name: str | None = None

    @field_validator("truncate_prompt_tokens")
    @classmethod
    def _not_zero(cls, tokens: int | None) -> int | None:
        if tokens == 0:
            raise ValueError("it must be a count of tokens, or -1 for the model's length")
        return tokens

    @model_validator(mode="after")
    def _check_other_fields(self) -> Self:
        check_other_fields(self.extra, {}, dict.fromkeys(_UNSUPPORTED, "leave it out"))
        return self

    def truncation(self, query_tokens: int = 0, document_tokens: int = 0) -> Truncation | None:
        tokens = self.truncate_prompt_tokens or 0
        if not (tokens or self.truncate or query_tokens or document_tokens):
            return None
        left = self.truncation_side == "left"
        return Truncation(max(tokens, 0) or None, left, query_tokens or None, document_tokens or None)


class EmbeddingRequest(PoolingBody):
    input: str | Many[str] | Many[int] | Many[Many[int]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Field(ge=1)] | None = None
    add_special_tokens: bool = True
    # By default the model's own files say. `use_activation` is vLLM's later name.
    normalize: bool | None = None
    use_activation: bool | None = None
    embed_dtype: Literal["float32"] = "float32"
    endianness: Literal["native", "little"] = "native"


def parse_embedding(body: EmbeddingRequest) -> PoolingRequest:
    given: Any = body.input
    if given == []:
        raise invalid("input", "the list is empty")
    return PoolingRequest(
        "input",
        [given] if isinstance(given, str) or isinstance(given[0], int) else given,
        truncation=body.truncation(),
        prompt_name=body.prompt_name,
        add_special_tokens=body.add_special_tokens,
    )


class _Embedding(msgspec.Struct, gc=False, tag_field="object", tag="embedding"):
    index: int
    # msgspec writes bytes in base64.
    embedding: list[float] | memoryview


class EmbeddingEncoder:
    """Writes one response as lines: its `head`, a line for each embedding, and then `LAST_LINE`."""

    def __init__(self, body: EmbeddingRequest, count: int, prepared: Prepared) -> None:
        """`count` is the number of inputs. It refuses what the model cannot give."""
        spec = prepared.setup.spec
        assert spec.pooler is not None and prepared.text is not None
        self.width, normalized = spec.pooler.width(spec.hidden_size), spec.pooler.normalizes
        if body.dimensions and body.dimensions > self.width:
            raise invalid("dimensions", f"this model's embeddings have only {self.width}")
        for name in ("normalize", "use_activation"):
            if normalized and getattr(body, name) is False:
                raise invalid(
                    name, "this model always normalizes its embeddings; leave it out", "unsupported"
                )
        self._dimensions = body.dimensions or prepared.text.dimensions or self.width
        # As OpenAI does, a request's `dimensions` keeps a length of 1. A model's own default only cuts.
        wanted = body.normalize or body.use_activation or (normalized and body.dimensions)
        self._normalizes = bool(wanted) and not (normalized and self._dimensions == self.width)
        self._format = body.encoding_format
        self._count = count

    def head(self, model: str, tokens: int) -> bytes:
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return _encoder.encode({"object": "list", "model": model, "usage": usage})[:-1] + b',"data":[\n'

    def lines(self, rows: NDArray[np.float32], first: int) -> Iterator[bytes]:
        """The lines of the inputs from `first` on, a few at a time."""
        step = _NUMBERS_AT_ONCE[self._format] // self._dimensions + 1
        for start in range(0, len(rows), step):
            part = rows[start : start + step, : self._dimensions]
            if self._normalizes:
                part = part / np.maximum(np.linalg.norm(part, axis=1, keepdims=True), 1e-12)
            vectors = part.tolist() if self._format == "float" else [row.data for row in part]
            items = [_Embedding(index, vector) for index, vector in enumerate(vectors, first + start)]
            lines = _encoder.encode_lines(items).replace(b"\n", b",\n")
            yield lines[:-2] + b"\n" if items[-1].index + 1 == self._count else lines
