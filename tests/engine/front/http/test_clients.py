"""What a client gets from an engine, it gets from the gateway too."""

import asyncio
import contextlib
import gzip
import http.client
import json
import time
import zlib
from types import SimpleNamespace

import openai
import pytest

from hotseat_engine.contract import Problem
from tests.engine.front.http.scripted import doors, prepared_model

ASK = json.dumps({"model": "m", "prompt": "é"}, ensure_ascii=False).encode()
PAGE = "https://chat.example"
PREFLIGHT = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-own"}


@pytest.fixture(scope="module")
def prepared(tiny_model):
    with prepared_model(tiny_model) as prepared:
        yield prepared


@pytest.fixture
def opened(prepared, tmp_path):
    return lambda *flags: doors(prepared, tmp_path, *flags)


async def at_both(both, method, path, body=None, headers=()):
    """The two answers, which must have the same status. This client reads only after it has sent all."""

    def call(port):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as client:
            client.request(method, path, body, dict(headers) | {"Connection": "close"})
            answer = client.getresponse()
            return SimpleNamespace(status=answer.status, headers=answer.headers, text=answer.read().decode())

    answers = [await asyncio.to_thread(call, port) for port in (both.engine, both.gateway)]
    assert answers[0].status == answers[1].status, (path, headers, answers)
    return answers


def coded(name):
    return {"Content-Encoding": name}


async def test_a_body_means_the_same_in_every_encoding(opened):
    cases = [
        (gzip.compress(ASK), coded("gzip")),
        (gzip.compress(ASK + b" " * 2**20), coded("X-Gzip, identity")),
        (zlib.compress(ASK), coded("deflate")),
        (zlib.compress(ASK, wbits=-15), coded("deflate")),
        ([bytes([byte]) for byte in gzip.compress(ASK)], coded("gzip")),
        (ASK, coded("utf-8")),
        (ASK, {"Content-Type": "text/plain", "Cookie": "a" * 20_000}),
        (ASK[:-1] + b', "user": Infinity}', {}),
        *((ASK.decode().encode(charset), {}) for charset in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")),
    ]
    async with opened() as both:
        for body, headers in cases:
            for answer in await at_both(both, "POST", "/v1/completions", body, headers):
                assert json.loads(answer.text)["usage"]["prompt_tokens"] == 2, (headers, answer)


async def test_a_body_that_cannot_be_read_gets_the_same_error(opened):
    cases = [
        (ASK, coded("br"), 415),
        (ASK, coded("zstd"), 415),
        (gzip.compress(gzip.compress(ASK)), coded("gzip, gzip"), 415),
        (ASK, coded("gzip"), 400),
        (gzip.compress(ASK)[:-4], coded("gzip"), 400),
        (gzip.compress(ASK) + b"more", coded("gzip"), 400),
        (gzip.compress(b" " * 33 * 2**20, 1), coded("gzip"), 413),
        (b" " * 33 * 2**20, {}, 413),
        (b'{"prompt": [%b1]}' % (b"1," * 2**21), {}, 413),
        (b'{"a": [%b1]}' % (b"{}," * 2**19), {}, 413),
        (ASK, {"Expect": "more"}, 417),
        (ASK.decode().encode("utf-16")[:-1], {}, 400),
        *((body, {}, 400) for body in (b"", b"[]", b"{", b'{"prompt": "\xe9"}', ASK + b",")),
    ]
    async with opened() as both:
        for body, headers, status in cases:
            engine, gateway = await at_both(both, "POST", "/v1/completions", body, headers)
            assert engine.status == status, (headers, engine)
            assert json.loads(engine.text)["error"]["message"]
            assert engine.text == gateway.text or b"\xe9" in body


async def test_a_stray_slash_changes_nothing(opened):
    async with opened() as both:
        for path in ("/v1/completions/", "//v1/completions", "/v1//completions//?a=/", "/tokenize/"):
            for answer in await at_both(both, "POST", path, ASK):
                assert (answer.status, "X-Request-Id" in answer.headers) == (200, True), path
        for path, name in [
            ("/v1//models/", None),
            ("//v1/models/m/", "m"),
            ("/v1/models//models/m/", "/models/m/"),
        ]:
            for answer in await at_both(both, "GET", path):
                assert (answer.status, json.loads(answer.text).get("id")) == (200, name), path
        for method, path, status in [
            ("HEAD", "/v1/models", 200),
            ("GET", "/tokenize/", 405),
            ("POST", "/a/", 404),
        ]:
            engine, gateway = await at_both(both, method, path)
            assert (engine.status, engine.text, "Date" in engine.headers) == (status, gateway.text, True)


async def test_a_key_is_read_alike_and_no_slash_gets_around_it(opened):
    async with opened("--api-key=sesame") as both:
        for key, status in [
            ("bearer sesame", 200),
            ("Bearer  sesame", 200),
            ("sesame", 401),
            ("Bearer \xff", 401),
        ]:
            engine, _ = await at_both(both, "POST", "/v1/completions", ASK, {"Authorization": key})
            assert engine.status == status, key
        for path in ("//v1/models", "/v1/models/", "/health/../v1/models", "/nowhere"):
            assert (await at_both(both, "GET", path))[0].status == 401
        two_keys = {"Authorization": "Bearer sesame\n other"}
        for answer in await at_both(both, "GET", "/v1/models", headers={"A b": "Bearer sesame"} | two_keys):
            assert (answer.status, "sesame" in answer.text) == (400, False)


async def test_no_web_page_is_allowed_by_default(opened):
    async with opened() as both:
        for method, status in [("OPTIONS", 405), ("POST", 200)]:
            for answer in await at_both(both, method, "/v1/completions", ASK, {"Origin": PAGE} | PREFLIGHT):
                assert (answer.status, answer.headers["Access-Control-Allow-Origin"]) == (status, None)


@pytest.mark.parametrize(("typed", "allowed"), [("https://Chat.example:443/", PAGE), ("*", "*")])
async def test_an_allowed_page_needs_no_key_for_its_preflight_and_reads_every_answer(opened, typed, allowed):
    page, stream = {"Origin": PAGE}, ASK[:-1] + b', "stream": true}'
    async with opened("--api-key=k", f'--allowed-origins=["{typed}"]') as both:
        for answer in await at_both(both, "OPTIONS", "/v1/completions", None, page | PREFLIGHT):
            assert (answer.status, answer.headers["Access-Control-Allow-Origin"]) == (200, allowed)
            assert answer.headers["Access-Control-Allow-Headers"] == "authorization,x-own"
        for body, key, status in [(ASK, "k", 200), (stream, "k", 200), (ASK, "no", 401), (b"{}", "k", 400)]:
            for answer in await at_both(
                both, "POST", "/v1/completions", body, page | {"Authorization": f"Bearer {key}"}
            ):
                assert (answer.status, answer.headers.get_all("Access-Control-Allow-Origin")) == (
                    status,
                    [allowed],
                )
                assert "x-should-retry" in answer.headers["Access-Control-Expose-Headers"]
        cordon = page | {"Access-Control-Request-Method": "PATCH"}
        assert (await at_both(both, "OPTIONS", "/gpus/0", None, cordon))[0].status == 400


async def test_a_page_of_another_origin_is_not_allowed(opened):
    async with opened(f'--allowed-origins=["{PAGE}"]') as both:
        for origin in ("https://chat.example.evil", "http://chat.example", "null"):
            for method, status in [("OPTIONS", 400), ("POST", 200)]:
                for answer in await at_both(
                    both, method, "/v1/completions", ASK, {"Origin": origin} | PREFLIGHT
                ):
                    assert (answer.status, answer.headers["Access-Control-Allow-Origin"]) == (status, None)
                    assert "Origin" in answer.headers["Vary"]


@pytest.mark.parametrize(("transient", "advice"), [(False, "false"), (True, None)])
async def test_a_client_is_told_not_to_retry_only_if_the_failure_will_last(opened, transient, advice):
    async with opened() as both:
        both.replica.prepared, both.replica._prepare_error = (
            None,
            Problem("Broken", "it is broken", transient),
        )
        for body in (ASK, ASK[:-1] + b', "stream": true}'):
            for answer in await at_both(both, "POST", "/v1/completions", body):
                assert (answer.status, answer.headers["x-should-retry"]) == (503, advice)


async def test_openais_client_gives_up_at_once_on_a_model_that_cannot_run(opened):
    async with opened() as both:
        both.replica.prepared, both.replica._prepare_error = None, Problem("InvalidModel", "it is broken")
        async with openai.AsyncOpenAI(base_url=f"http://127.0.0.1:{both.gateway}/v1", api_key="k") as api:
            with pytest.raises(openai.InternalServerError) as failure:
                await api.completions.create(model="m", prompt="a")
    assert failure.value.request.headers["x-stainless-retry-count"] == "0"


async def test_neither_server_sets_a_timer_while_it_is_idle(opened, monkeypatch):
    loop, timers = asyncio.get_running_loop(), []
    call_at = loop.call_at
    async with opened() as both:
        await at_both(both, "POST", "/v1/completions", ASK)
        monkeypatch.setattr(
            loop, "call_at", lambda *args, **more: timers.append(args) or call_at(*args, **more)
        )
        await asyncio.to_thread(time.sleep, 0.6)
        assert timers == []
