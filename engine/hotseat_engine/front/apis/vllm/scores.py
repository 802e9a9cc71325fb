"""The routes of a reranker: rerank, in the shape that Cohere and Jina share, and vLLM's score."""

import secrets
import time
from abc import abstractmethod
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from hotseat_engine.front.apis.openai.embeddings import PoolingBody
from hotseat_engine.front.requests.pooling import PoolingRequest
from hotseat_engine.front.requests.validation import Many, invalid

# Zero sets no limit.
_Limit = Annotated[int, Field(ge=0)]
_Texts = str | Many[str]
_Document = str | dict[str, Any]
# vLLM has had several names for the two sides of a pair.
_SIDES = (("queries", "documents"), ("queries", "items"), ("text_1", "text_2"), ("data_1", "data_2"))


class _Result(msgspec.Struct, gc=False, omit_defaults=True):
    index: int
    relevance_score: float
    document: dict[str, Any] | None = None


class _Score(msgspec.Struct, gc=False, tag_field="object", tag="score"):
    index: int
    score: float


class PairsBody(PoolingBody):
    """A request to score pairs, which parses itself and writes its own response."""

    # It takes the place of the model's default prompt, such as the task that Qwen3-Reranker is told of.
    instruction: str | None = None
    max_tokens_per_query: _Limit = 0
    max_tokens_per_doc: _Limit = 0
    # False asks for the logits.
    use_activation: bool = True

    @abstractmethod
    def parse(self) -> PoolingRequest: ...

    @abstractmethod
    def _fields(self, scores: NDArray[np.float64], logits: NDArray[np.float32]) -> dict[str, Any]:
        """What the response has besides the model and the usage."""

    def response(self, model: str, tokens: int, logits: NDArray[np.float32], activation: str) -> bytes:
        scores = logits.astype(np.float64)
        if self.use_activation and activation != "identity":
            scores = np.exp(-np.logaddexp(0, -scores)) if activation == "sigmoid" else np.tanh(scores)
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return msgspec.json.encode({"model": model, "usage": usage} | self._fields(scores, logits))

    def _pairs(self, queries: list[str], param: str, documents: list[str]) -> PoolingRequest:
        if not documents:
            raise invalid(param, "the list is empty")
        if self.instruction is not None and self.prompt_name is not None:
            raise invalid("instruction", "give either this or prompt_name")
        truncation = self.truncation(self.max_tokens_per_query, self.max_tokens_per_doc)
        return PoolingRequest(param, documents, queries, truncation, self.instruction, self.prompt_name)


class RerankRequest(PairsBody):
    query: str
    documents: str | Many[_Document]
    top_n: _Limit = 0
    return_documents: bool = True
    # The fields that are read of a document that is an object.
    rank_fields: Annotated[Many[str], Field(min_length=1, max_length=64)] = ["text"]

    def parse(self) -> PoolingRequest:
        texts = [self._text_of(index, document) for index, document in enumerate(_listed(self.documents))]
        return self._pairs([self.query], "documents", texts)

    def _text_of(self, index: int, document: _Document) -> str:
        if isinstance(document, str):
            return document
        fields = {name: document[name] for name in self.rank_fields if document.get(name) is not None}
        if not fields or not all(isinstance(value, str) for value in fields.values()):
            names = " or ".join(self.rank_fields)
            raise invalid(f"documents.{index}", f"it must be a string, or have one in {names:.200}")
        if len(self.rank_fields) == 1:
            return str(*fields.values())
        return "\n".join(f"{name}: {value}" for name, value in fields.items())

    def _fields(self, scores: NDArray[np.float64], logits: NDArray[np.float32]) -> dict[str, Any]:
        # The logits still differ where a sigmoid has rounded to 1.
        best = np.argsort(-logits, kind="stable")[: min(self.top_n, len(logits)) or None]
        results = [_Result(*each) for each in zip(best.tolist(), scores[best].tolist(), strict=True)]
        documents = _listed(self.documents)
        for result in results if self.return_documents else ():
            document = documents[result.index]
            result.document = {"text": document} if isinstance(document, str) else document
        return {"id": f"rerank-{secrets.token_hex(16)}", "results": results}


class ScoreRequest(PairsBody):
    """One query and any number of documents, or as many of each."""

    queries: _Texts | None = None
    documents: _Texts | None = None
    items: _Texts | None = None
    text_1: _Texts | None = None
    text_2: _Texts | None = None
    data_1: _Texts | None = None
    data_2: _Texts | None = None

    def parse(self) -> PoolingRequest:
        given = self.model_fields_set & {name for names in _SIDES for name in names}
        if (names := next((names for names in _SIDES if set(names) == given), None)) is None:
            raise invalid(min(given, default="queries"), "give queries and documents, or text_1 and text_2")
        queries, documents = (_listed(getattr(self, name)) for name in names)
        if len(queries) not in (1, len(documents)):
            message = f"it has {len(queries)} texts; give one, or one for each of the {len(documents)}"
            raise invalid(names[0], f"{message} in {names[1]}")
        return self._pairs(queries, names[1], documents)

    def _fields(self, scores: NDArray[np.float64], logits: NDArray[np.float32]) -> dict[str, Any]:
        data = [_Score(*each) for each in enumerate(scores.tolist())]
        name = f"score-{secrets.token_hex(16)}"
        return {"id": name, "object": "list", "created": int(time.time()), "data": data}


def _listed(given: str | list[Any]) -> list[Any]:
    return [given] if isinstance(given, str) else given
