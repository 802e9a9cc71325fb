"""/v1/embeddings on a real front and gateway, whose worker is a script."""

import asyncio
import contextlib
import gc
import json
import time

import aiohttp
import numpy as np
import openai
import pytest

from hotseat_engine.contract import Adapter, Adapters
from hotseat_engine.front.http import pooling
from hotseat_engine.ipc.messages import Pooled
from tests.engine.front.http.scripted import doors, prepared_model, rows_for
from tests.pooling_models import HIDDEN, write_embedder
from tests.processes import total

PATH = "/v1/embeddings"
# Their embeddings take several writes.
MANY = ["x" * (index % 50) for index in range(3000)]


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    with prepared_model(write_embedder(tmp_path_factory.mktemp("embedder"))) as prepared:
        yield prepared


@pytest.fixture
async def both(prepared, tmp_path):
    async with doors(prepared, tmp_path) as both:
        yield both


def expected(texts):
    return rows_for(np.array([len(text) + 2 for text in texts]), HIDDEN)


def vectors(answer):
    assert [each["index"] for each in answer["data"]] == list(range(len(answer["data"])))
    return np.array([each["embedding"] for each in answer["data"]], np.float32)


async def get(port, path):
    async with aiohttp.request("GET", f"http://127.0.0.1:{port}{path}") as answer:
        return await answer.text()


async def test_openais_client_gets_the_same_numbers_in_each_format(prepared, tmp_path):
    async with doors(prepared, tmp_path, "--api-key=secret") as both:
        assert (await both.post(PATH, input="a"))[0] == 401
        for port in (both.engine, both.gateway):
            http, url = openai.DefaultAsyncHttpxClient(verify=False), f"http://127.0.0.1:{port}/v1"
            async with openai.AsyncOpenAI(base_url=url, api_key="secret", http_client=http) as client:
                for options in ({}, {"encoding_format": "float"}):
                    answer = await client.embeddings.create(model="m", input=["", "abc"], **options)
                    assert [each.embedding for each in answer.data] == expected(["", "abc"]).tolist()
                    assert (answer.object, answer.model, answer.data[1].object) == ("list", "m", "embedding")
                    assert answer.usage.prompt_tokens == answer.usage.total_tokens == 7


async def test_input_is_a_text_or_token_ids_or_a_list_of_either(both):
    for given, lengths in [("ab", [4]), (["ab", "c"], [4, 3]), ([5, 6, 7], [3]), ([[5], [6, 7]], [1, 2])]:
        _, answer = await both.post(PATH, input=given)
        assert np.array_equal(vectors(answer), rows_for(np.array(lengths), HIDDEN))
    assert np.frombuffer(both.pools[-1].texts.tokens, np.int32).tolist() == [5, 6, 7]


async def test_fewer_dimensions_keep_the_first_and_a_length_of_one(both):
    _, answer = await both.post(PATH, input=["abc"], dimensions=4)
    first = expected(["abc"])[:, :4]
    assert np.allclose(vectors(answer), first / np.linalg.norm(first))


async def test_a_wrong_request_is_named_and_reaches_no_worker(both):
    cases = [
        ({"input": ["ok", "x" * 511]}, "input.1: it has 513 tokens"),
        ({"input": [[1] * 513]}, "maximum context length is 512"),
        ({"input": "x" * 2**20}, "input.0: it has at least"),
        ({"input": [[1], [100_000]]}, "input.1: it has a token id outside"),
        ({"input": [-1]}, "input.0: it has a token id outside"),
        ({"input": [[1], []]}, "input.1: it is empty"),
        ({"input": []}, "input: the list is empty"),
        ({"input": ["a", 1]}, "input"),
        ({"input": [True]}, "input"),
        ({}, "input"),
        ({"input": "a", "dimensions": HIDDEN + 1}, f"only {HIDDEN}"),
        ({"input": "a", "dimensions": 0}, "dimensions"),
        ({"input": "a", "encoding_format": "int8"}, "encoding_format"),
        ({"input": "a", "embed_dtype": "float16"}, "embed_dtype"),
        ({"input": "a", "normalize": False}, "always normalizes"),
        ({"input": "a", "prompt_name": "query"}, "no prompt named query"),
        ({"input": "a", "truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ({"input": "a", "truncate_prompt_tokens": 2}, "no room for text"),
        ({"input": "a", "chat_template": "{{ messages }}"}, "not supported"),
    ]
    for body, cause in cases:
        error = await both.refusal(PATH, **body)
        assert cause in error["message"]
        assert error["param"] in (*body, "input")
    assert not both.pools


async def test_truncation_is_asked_for_as_in_vllm(both):
    async def tokens(given, **fields):
        return (await both.post(PATH, input=given, **fields))[1]["usage"]["prompt_tokens"]

    assert await tokens("x" * 600, truncate_prompt_tokens=-1) == 512
    assert await tokens("x" * 600, truncate_prompt_tokens=8192) == 512
    assert await tokens("x" * 600, truncate=True) == 512
    assert await tokens(["x" * 600, "x"], truncate_prompt_tokens=10) == 13
    assert await tokens([5, 6, 7], truncate_prompt_tokens=2, truncation_side="left") == 2
    assert np.frombuffer(both.pools[-1].texts.tokens, np.int32).tolist() == [6, 7]


async def test_a_wrong_route_names_the_right_one(both, tiny_model, tmp_path):
    for path, body in [
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}),
        ("/v1/completions", {"prompt": "a"}),
        ("/v2/rerank", {"query": "a", "documents": ["b"]}),
        ("/score", {"text_1": "a", "text_2": "b"}),
    ]:
        assert (await both.refusal(path, **body))["message"].endswith(f"use {PATH}")
    assert (await both.post("/tokenize", prompt="a"))[1]["count"] == 3
    with prepared_model(tiny_model) as chat:
        async with doors(chat, tmp_path / "chat") as other:
            assert "use /v1/chat/completions" in (await other.refusal(PATH, input="a"))["message"]


async def test_an_adapter_that_the_operator_lists_fails_and_says_why(both, prepared):
    await both.replica.adapters.start(prepared.setups)
    both.replica.adapters.obey(Adapters((Adapter("tuned", "/adapters/tuned"),)))
    await both.replica.until(lambda: not both.replica.adapters.is_loading("tuned"))
    status, answer = await both.post(PATH, both.engine, model="tuned", input="a")
    assert status == 503
    assert "only one that generates takes adapters" in answer["error"]["message"]


async def test_the_gateway_refuses_a_wrong_route_without_waiting_for_a_replica(both):
    both.publish(task="rerank")
    status, answer = await both.post(PATH, input="a")
    assert (status, answer["error"]["code"]) == (400, "wrong_task")
    assert "use /v1/rerank" in answer["error"]["message"]
    _, answer = await both.post("/v1/completions", prompt="a")
    assert "--runner generate" in answer["error"]["message"]


async def test_the_task_the_routes_and_the_requests_are_shown(both):
    both.publish(both.engine, task="embed")
    await both.post(PATH, input=["a", "b"])
    for port in (both.engine, both.gateway):
        assert json.loads(await get(port, "/v1/models"))["data"][0]["task"] == "embed"
    spec = json.loads(await get(both.engine, "/openapi.json"))
    assert {PATH, "/v1/rerank", "/v2/rerank", "/rerank", "/v1/score", "/score"} <= spec["paths"].keys()
    assert "dimensions" in spec["components"]["schemas"]["EmbeddingRequest"]["properties"]
    assert total(await get(both.engine, "/metrics"), "vllm:prompt_tokens_total") == 6
    assert total(await get(both.gateway, "/metrics"), "hotseat_gateway_requests_total", code="200") == 1


@pytest.fixture
def frozen_heap():
    """A real front freezes its imports. Here a collection would scan all that earlier tests have left."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.mark.usefixtures("frozen_heap")
async def test_100000_texts_are_one_request_and_leave_the_event_loop_free(prepared, tmp_path):
    async def longest_turn():
        """In processor time, which other programs on the machine do not lengthen."""
        longest = 0
        while not asking.done():
            began = time.thread_time()
            await asyncio.sleep(0.001)
            longest = max(longest, time.thread_time() - began)
        return longest

    async def ask():
        async with aiohttp.request("POST", f"http://127.0.0.1:{both.gateway}{PATH}", data=body) as answer:
            return [part async for part in answer.content.iter_any()]

    texts = ["x" * (index % 7) for index in range(100_000)]
    body = json.dumps({"input": texts, "dimensions": 2}).encode()
    async with doors(prepared, tmp_path, "--max-open-requests=1") as both:
        asking = asyncio.create_task(ask())
        assert await longest_turn() < 0.25
    first = expected(texts)[:, :2]
    found = vectors(json.loads(b"".join(await asking)))
    assert np.allclose(found, first / np.linalg.norm(first, axis=1, keepdims=True))


async def test_a_client_that_leaves_ends_its_request(both):
    both.most_rows = 1
    asking = asyncio.create_task(both.post(PATH, input=["a", "b"]))
    await both.replica.until(lambda: bool(both.pools))
    asking.cancel()
    await both.replica.until(lambda: not both.replica.journal.entries)
    assert len(both.pools) == 1


async def test_an_error_before_the_last_result_keeps_its_status(both):
    both.most_rows = 2500
    asking = asyncio.create_task(both.post(PATH, input=MANY))
    await both.replica.until(lambda: bool(both.pools))
    while both.replica.journal.entries[0].done < both.most_rows:
        await asyncio.sleep(0)
    both.replica.journal.record_pooled([Pooled(0, 1, np.full(HIDDEN, np.nan, np.float32).tobytes(), 0)])
    status, answer = await asking
    assert status == 500
    assert "input 2500" in answer["error"]["message"]


@contextlib.asynccontextmanager
async def begun(both, monkeypatch, port=None):
    """A response that is sent as its rows come, and whose replica stops after 2,000 of them."""
    monkeypatch.setattr(pooling, "HELD_NUMBERS", 0)
    both.most_rows = 2000
    url = f"http://127.0.0.1:{port or both.gateway}{PATH}"
    async with aiohttp.request("POST", url, json={"input": MANY}) as answer:
        yield answer


def die(both):
    both.server.drain(15)
    for connection in both.server.server_state.connections:
        connection.transport.abort()


def drain(both):
    both.replica.give_up()


@pytest.mark.parametrize("lose", [die, drain])
async def test_another_replica_embeds_only_what_the_client_has_not_had(
    both, prepared, tmp_path, monkeypatch, lose
):
    async with doors(prepared, tmp_path / "other") as other:
        both.publish(both.engine, other.engine)
        async with begun(both, monkeypatch) as response:
            lose(both)
            answer = await response.json()
    assert np.array_equal(vectors(answer), expected(MANY))
    assert answer["usage"]["prompt_tokens"] == sum(len(text) + 2 for text in MANY)
    assert 1000 <= len(other.pools[0].texts.lengths) // 4 < len(MANY)


@pytest.mark.parametrize("lose", [die, drain])
async def test_a_request_that_has_had_no_answer_starts_again_elsewhere(both, prepared, tmp_path, lose):
    async with doors(prepared, tmp_path / "other") as other:
        both.publish(both.engine, other.engine)
        both.most_rows = 1
        asking = asyncio.create_task(both.post(PATH, input=["a", "bc"]))
        await both.replica.until(lambda: bool(both.pools))
        lose(both)
        assert np.array_equal(vectors((await asking)[1]), expected(["a", "bc"]))


async def test_a_response_is_never_finished_with_other_weights(both, tmp_path, monkeypatch):
    with prepared_model(write_embedder(tmp_path / "new", seed=1)) as changed:
        async with doors(changed, tmp_path / "other") as other, begun(both, monkeypatch) as response:
            both.publish(other.engine)
            die(both)
            with pytest.raises(aiohttp.ClientError):
                await response.read()
    assert not other.pools
    assert total(await get(both.gateway, "/metrics"), "hotseat_gateway_requests_total", code="409") == 1


async def test_an_engines_own_client_sees_a_failure_after_the_response_has_begun(both, monkeypatch):
    async with begun(both, monkeypatch, both.engine) as response:
        drain(both)
        with pytest.raises(aiohttp.ClientError):
            await response.read()
