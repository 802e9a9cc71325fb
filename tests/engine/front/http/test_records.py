"""What a real front and its gateway tell of a request: in receipts, log lines and spans."""

import asyncio
import logging

import aiohttp
import pytest

from hotseat_engine.ipc.messages import Generate, Token
from hotseat_shared.tracing import parse_endpoint
from tests.collector import collecting
from tests.engine.front.http.scripted import doors, prepared_model
from tests.engine.front.http.test_embeddings import MANY, begun, die, drain
from tests.pooling_models import write_embedder

TRACE, PARENT = "4b" * 16, "0f" * 8
PHASES = [f"{phase}Seconds" for phase in ("gpuWait", "queue", "prefill", "decode", "paused")]


@pytest.fixture(scope="module")
def chat(tiny_model):
    with prepared_model(tiny_model) as prepared:
        yield prepared


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    with prepared_model(write_embedder(tmp_path_factory.mktemp("embedder"))) as prepared:
        yield prepared


@pytest.fixture
def logged(caplog):
    """Waits for the gateway's line, and gives its fields and those of the engines' lines."""
    caplog.set_level(logging.INFO)

    async def fields():
        while not (ours := [line.fields for line in caplog.records if line.name.endswith("gateway.record")]):
            await asyncio.sleep(0.01)
        return ours[0], [line.fields for line in caplog.records if line.name.endswith("http.records")]

    return fields


async def post(both, path, body, **headers):
    url = f"http://127.0.0.1:{both.gateway}{path}"
    async with aiohttp.request("POST", url, json=body, headers=headers) as answer:
        return await answer.text(), answer.headers


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/responses", "/v1/messages"])
async def test_the_gateway_learns_a_requests_tokens_and_times_in_any_api(
    chat, tmp_path, logged, path, stream
):
    said = [{"role": "user", "content": "abc"}]
    body = {"input": said, "store": False} if path == "/v1/responses" else {"messages": said, "max_tokens": 5}
    async with doors(chat, tmp_path) as both:
        text, headers = await post(both, path, body | {"model": "m", "stream": stream})
        count = (await both.post("/tokenize", messages=said))[1]["count"]
    gateway, (engine, _) = await logged()
    for line in (gateway, engine):
        assert (line["promptTokens"], line["outputTokens"]) == (count, 1)
        assert 0 < sum(line[phase] for phase in PHASES) <= line["seconds"] + 0.005
    assert "receipt" not in f"{text}{headers}".lower()


async def test_a_stream_that_ends_with_an_error_has_that_status_and_its_tokens(chat, tmp_path, logged):
    async with doors(chat, tmp_path) as both:

        def fail_after_a_token(message):
            if isinstance(message, Generate):
                tokens = [Token(message.request_id, 64, None, 0), Token(message.request_id, None, "error", 0)]
                asyncio.get_running_loop().call_soon(both.replica.journal.record, tokens)

        both.replica.journal.connect(fail_after_a_token)
        text, _ = await post(both, "/v1/completions", {"prompt": "a", "stream": True})
    gateway, _ = await logged()
    assert ("NaN" in text, gateway["status"], gateway["outputTokens"]) == (True, 500, 1)


@pytest.mark.parametrize("lose", [die, drain])
async def test_embeddings_that_two_replicas_have_shared_count_once(
    embedder, tmp_path, monkeypatch, logged, lose
):
    async with doors(embedder, tmp_path) as both, doors(embedder, tmp_path / "other") as other:
        both.publish(both.engine, other.engine)
        async with begun(both, monkeypatch) as response:
            lose(both)
            await response.read()
    assert (await logged())[0]["promptTokens"] == sum(len(text) + 2 for text in MANY)


async def test_an_engines_spans_join_the_callers_trace_through_a_gateway_that_does_not_trace(chat, tmp_path):
    with collecting() as (endpoint, spans):
        async with doors(chat, tmp_path, f"--otlp-traces-endpoint={endpoint}") as both:
            for parent in (f"00-{TRACE}-{PARENT}-01", f"00-{'aa' * 16}-{PARENT}-00", "nonsense é"):
                await post(both, "/v1/completions", {"prompt": "private"}, traceparent=parent)
        both.replica.tracer.close()
    joined, fresh = (span for span in spans if span.name == "llm_request")
    assert (joined.service, joined.trace, joined.parent, fresh.parent) == (
        "hotseat-engine",
        TRACE,
        PARENT,
        "",
    )
    assert joined.attributes["gen_ai.usage.output_tokens"] == 1
    assert {"prefill", "decode"} <= {span.name for span in spans if span.parent == joined.id}
    assert "private" not in str(spans)


def test_an_endpoint_is_a_collectors_address_or_a_whole_url():
    assert {parse_endpoint(f"http://c:4318{path}") for path in ("", "/", "/v1/traces")} == {
        "http://c:4318/v1/traces"
    }
    for text in ("grpc://c:4317", "c:4318", "http://", "http://c:port"):
        with pytest.raises(ValueError, match="OTLP over HTTP"):
            parse_endpoint(text)
