"""A reranker's routes on a real front and gateway. The scripted worker scores a longer pair higher."""

import math

import pytest

from hotseat_engine.front.inputs import texts
from tests.engine.front.http.scripted import doors, prepared_model
from tests.pooling_models import write_reranker

DOCUMENTS = ["four", "seventeen", "", "sixty"]


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    with prepared_model(write_reranker(tmp_path_factory.mktemp("reranker"))) as prepared:
        yield prepared


@pytest.fixture
async def both(prepared, tmp_path):
    async with doors(prepared, tmp_path) as both:
        yield both


def logit(query, document):
    return len(query) + len(document) + 3 - 10


def score(query, document):
    return pytest.approx(1 / (1 + math.exp(-logit(query, document))))


async def test_every_rerank_route_gives_the_best_documents_first(both):
    results = [
        {
            "index": index,
            "relevance_score": score("q", DOCUMENTS[index]),
            "document": {"text": DOCUMENTS[index]},
        }
        for index in (1, 3, 0, 2)
    ]
    for path in ("/v1/rerank", "/v2/rerank", "/rerank"):
        for port in (both.engine, both.gateway):
            for top_n, count in [(None, 4), (0, 4), (2, 2), (10**30, 4)]:
                _, answer = await both.post(
                    path, port, model="m", query="q", documents=DOCUMENTS, top_n=top_n
                )
                assert answer["results"] == results[:count]
                assert (answer["model"], answer["usage"]["total_tokens"]) == ("m", 34)


async def test_documents_may_be_objects_and_may_stay_out_of_the_answer(both):
    documents = ["a", {"text": "bcd", "title": "T", "id": 7}]
    _, answer = await both.post("/v1/rerank", query="q", documents=documents)
    assert [each["document"] for each in answer["results"]] == [documents[1], {"text": "a"}]
    fields = {"rank_fields": ["title", "text"], "return_documents": False, "top_n": 1}
    _, answer = await both.post("/v1/rerank", query="q", documents=documents, **fields)
    assert answer["results"] == [{"index": 1, "relevance_score": score("q", "title: T\ntext: bcd")}]


async def test_documents_keep_their_order_where_their_scores_round_to_one(both):
    _, answer = await both.post("/rerank", query="q", documents=["x" * 100, "x" * 200])
    assert [(each["index"], each["relevance_score"]) for each in answer["results"]] == [(1, 1), (0, 1)]


async def test_score_takes_one_query_or_one_for_each_document(both):
    for body, pairs in [
        ({"text_1": "q", "text_2": "d"}, [("q", "d")]),
        ({"queries": "q", "documents": ["a", "bcd"]}, [("q", "a"), ("q", "bcd")]),
        ({"queries": ["q"], "items": ["a", "bcd"]}, [("q", "a"), ("q", "bcd")]),
        ({"data_1": ["query", "q"], "data_2": ["a", "bc"]}, [("query", "a"), ("q", "bc")]),
    ]:
        for path in ("/v1/score", "/score"):
            _, answer = await both.post(path, **body)
            data = [{"object": "score", "index": i, "score": score(*pair)} for i, pair in enumerate(pairs)]
            assert (answer["object"], answer["data"]) == ("list", data)
    _, answer = await both.post("/score", text_1="q", text_2="d", use_activation=False)
    assert answer["data"][0]["score"] == logit("q", "d")


async def test_a_limit_on_documents_asks_for_truncation(both):
    async def tokens(**fields):
        _, answer = await both.post("/v2/rerank", query="query", documents=["x" * 600], **fields)
        return answer["usage"]["total_tokens"]

    assert await tokens(max_tokens_per_doc=10, max_tokens_per_query=2) == 15
    assert await tokens(max_tokens_per_doc=4096) == await tokens(truncate_prompt_tokens=-1) == 512


async def test_a_wrong_request_is_named_and_reaches_no_worker(both):
    cases = [
        ("/rerank", {"query": "q", "documents": ["a", "x" * 509]}, "documents.1: with its query, it has 513"),
        ("/rerank", {"query": "q", "documents": []}, "documents: the list is empty"),
        ("/rerank", {"query": "q", "documents": ["a", {"image": "b"}]}, "documents.1: it must be a string"),
        ("/rerank", {"query": "q", "documents": [{"text": 5}]}, "documents.0"),
        ("/rerank", {"query": "q", "documents": ["a"], "top_n": -1}, "top_n"),
        ("/rerank", {"documents": ["a"]}, "query"),
        ("/score", {"text_1": "q", "text_2": ["x" * 509]}, "text_2.0"),
        ("/score", {"text_1": ["a", "b"], "text_2": ["c", "d", "e"]}, "text_1: it has 2 texts"),
        ("/score", {"text_1": [], "text_2": []}, "text_2: the list is empty"),
        ("/score", {"text_1": "a", "documents": "b"}, "give queries and documents"),
        ("/v1/embeddings", {"input": "a"}, "use /v1/rerank"),
    ]
    for path, body, cause in cases:
        assert cause in (await both.refusal(path, **body))["message"]
    assert not both.pools


async def test_a_query_that_many_documents_multiply_is_bounded(both, monkeypatch):
    monkeypatch.setattr(texts, "MAX_TOKENS", 10_000)
    status, answer = await both.post("/rerank", query="q" * 500, documents=[""] * 100_000)
    assert status == 413
    assert "send it in parts" in answer["error"]["message"]
