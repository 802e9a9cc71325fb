"""Real embedders and rerankers, served over HTTP, give what sentence-transformers gives."""

import json

import numpy as np
import pytest
import torch

from tests.pooling_models import E5, GRANITE_EMBEDDING, MINILM, MS_MARCO
from tests.processes import engine_alone

pytestmark = pytest.mark.long

FLAGS = ("--device=cpu:1Gi", "--dtype=float32")
# The last is longer than any of these models but Granite takes, and than Granite's sliding window.
TEXTS = ["", " Berlin is the capital of Germany. ", "naïve 東京 🙂", "Many people live in a big city. " * 70]


@pytest.mark.parametrize("name", [MINILM, E5, GRANITE_EMBEDDING])
def test_embeddings_are_those_of_sentence_transformers(name, tmp_path):
    from sentence_transformers import SentenceTransformer

    reference = SentenceTransformer(name, device="cpu", model_kwargs={"dtype": torch.float32})
    with engine_alone(tmp_path, name, *FLAGS) as engine:
        answer = engine.api.embeddings.create(
            model="m", input=TEXTS, extra_body={"truncate_prompt_tokens": -1}
        )
    found = np.array([each.embedding for each in answer.data])
    np.testing.assert_allclose(found, reference.encode(TEXTS, batch_size=1), atol=1e-4)


def test_rerank_scores_and_their_order_are_those_of_sentence_transformers(tmp_path):
    from sentence_transformers import CrossEncoder

    query = "What is the capital of Germany?"
    with engine_alone(tmp_path, MS_MARCO, *FLAGS) as engine:
        _, answer = engine.http(
            "/v1/rerank", {"query": query, "documents": TEXTS, "truncate_prompt_tokens": -1}
        )
    found = [(each["index"], each["relevance_score"]) for each in json.loads(answer)["results"]]
    ranked = CrossEncoder(MS_MARCO, device="cpu").rank(query, TEXTS, batch_size=1)
    assert found == [(each["corpus_id"], pytest.approx(each["score"], abs=1e-4)) for each in ranked]
