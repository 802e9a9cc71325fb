"""The gateway's keys, its small routes, and requests of bad shapes, before a replica that echoes."""

import asyncio
import contextlib
import json
import logging

import aiohttp
import openai
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from hotseat_operator.api.model_deployment import ReplicaStatus
from hotseat_operator.gateway.accounts.key_lines import Key
from hotseat_operator.gateway.directory import Directory
from hotseat_operator.gateway.keys import FolderKeys
from hotseat_operator.gateway.server import gateway
from tests.operator.resources import model
from tests.processes import free_port


def keyed(*lines):
    return lambda: list(map(Key.parse, lines))


async def echo(request):
    body, key = await request.read(), request.headers.get("Authorization")
    if b"own key" in body:
        raise web.HTTPUnauthorized
    return web.json_response({"path": request.path, "body": body.decode(errors="replace"), "key": key})


@contextlib.asynccontextmanager
async def serving(keys=None, others=()):
    app, directory, port = web.Application(), Directory(), free_port()
    app.router.add_post("/{path:.*}", echo)
    async with TestServer(app, access_log=None) as engine:
        replica = ReplicaStatus(pod="m-0", gpus=[], state="Awake", url=f"http://127.0.0.1:{engine.port}")
        served = model(servedNames=["org/m"])
        directory.put(
            served.model_copy(update={"status": served.status.model_copy(update={"replicas": [replica]})})
        )
        for other in others:
            directory.put(model(other))
        async with gateway(directory, "127.0.0.1", port, keys=keys):
            yield port


async def call(port, path, body=None, key=None):
    headers = {"Authorization": key} if key else {}
    async with aiohttp.request(
        "GET" if body is None else "POST", f"http://127.0.0.1:{port}{path}", json=body, headers=headers
    ) as answer:
        return answer.status, await answer.text()


async def raw(port, request):
    """The status of the answer to these bytes."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with contextlib.closing(writer):
        writer.write(request)
        return int((await reader.readline()).split()[1])


async def test_only_health_and_metrics_are_open_and_no_engine_sees_a_key():
    async with serving(keyed(b"one", b"two")) as port:
        assert [(await call(port, path))[0] for path in ("/health", "/metrics")] == [200, 200]
        for key in (None, "Bearer", "Bearer on", "Bearer onetwo", "Basic one", "one"):
            for path, body in [("/v1/models", None), ("/tokenize", {}), ("/nowhere", None)]:
                status, text = await call(port, path, body, key)
                assert (status, json.loads(text)["error"]["code"]) == (401, "invalid_api_key")
        for key in ("Bearer one", "bearer two"):
            assert json.loads((await call(port, "/v1/completions", {}, key))[1])["key"] is None
        status, text = await call(port, "/v1/completions", {"prompt": "own key"}, "Bearer one")
        assert (status, "an --api-key of its own" in text) == (403, True)
        assert (
            await raw(port, b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n") == 401
        )


async def test_a_gateway_without_keys_passes_the_clients_key_on_to_the_engine():
    async with serving() as port:
        assert json.loads((await call(port, "/v1/completions", {}, "Bearer its"))[1])["key"] == "Bearer its"


async def test_a_secret_may_change_and_an_empty_or_missing_one_admits_nobody(tmp_path, caplog):
    folder = tmp_path / "keys"

    async def admitted():
        keys = ("", "old", "new", "other", "# ours")
        return [key for key in keys if (await call(port, "/v1/models", key=f"Bearer {key}"))[0] != 401]

    async with serving(FolderKeys(folder)) as port:
        assert await admitted() == []
        (folder / "..data").mkdir(parents=True)
        (folder / "team").symlink_to("..data/team")
        for content, keys in [("old", ["old"]), ("# ours\nnew\r\n\nother\n", ["new", "other"]), (" \n", [])]:
            (folder / "..data" / "team").write_text(content)
            assert await admitted() == keys
    assert caplog.text.count("holds no key") == 2


async def test_a_malformed_line_with_a_key_in_it_is_not_logged(caplog):
    caplog.set_level(logging.DEBUG)
    async with serving(keyed(b"sesame")) as port:
        assert await raw(port, b"GET /v1/models HTTP/1.1\r\nAuthorization : Bearer sesame\r\n\r\n") == 400
    assert "sesame" not in caplog.text


@pytest.mark.parametrize("path", ["/tokenize", "/detokenize"])
async def test_tokenizing_is_relayed_and_needs_a_model_only_where_there_are_several(path):
    async with serving() as port:
        seen = json.loads((await call(port, path, {"prompt": "a", "stream": True}))[1])
    assert (seen["path"], json.loads(seen["body"])) == (
        path,
        {"prompt": "a", "stream": True, "model": "org/m"},
    )
    async with serving(others=["n"]) as port:
        assert [(await call(port, path, body))[0] for body in ({}, {"model": "m"})] == [400, 200]


async def test_one_model_is_found_by_any_of_its_names():
    async with (
        serving() as port,
        openai.AsyncOpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="a") as api,
    ):
        for name in ("m", "org/m", "default/m"):
            assert (await api.models.retrieve(name)).id == name
            assert (await call(port, f"/v1/models/{name}"))[0] == 200
        with pytest.raises(openai.NotFoundError, match="known models: org/m"):
            await api.models.retrieve("other")


def posting(body, head=b""):
    return b"POST /v1/completions HTTP/1.1\r\nHost: a\r\n%bContent-Length: %d\r\n\r\n%b" % (
        head,
        len(body),
        body,
    )


def getting(target, head=b""):
    return b"GET %b HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer k\r\n%b\r\n" % (target, head)


BODIES = [b"", b"null", b"[]", b"\xff", b'{"\xff": 1}', b'{"model": "\xff"}', b'{"model": "\\ud800"}']
BODIES += [b'{"\\ud800": 1}', b'{"model": 1e999}', b'{"model": {}}', b'{"a": "\xff"}', b'{"a": NaN}']
BODIES += [
    b'{"%b": %b}' % (name, b"[" * depth + b"]" * depth) for name in (b"a", b"model") for depth in (900, 10**5)
]
HEADS = [b"Authorization: Bearer \xff\r\n", b"Authorization: \x7f\r\n", b"Authorization: a\tb\r\n"]
HEADS += [b"Content-Encoding: %b\r\n" % coding for coding in (b"gzip", b"deflate", b"br", b"zstd")]
HEADS += [
    b"Content-Type: a; charset=b\r\n",
    b"Expect: \xff\r\n",
    b"Upgrade: websocket\r\nConnection: upgrade\r\n",
]
TARGETS = [b"/\xff", b"/%ff", b"/v1/models/\xff", b"/v1/models/%00", b"/v1/models/%ed%a0%80", b"//", b"*"]
TARGETS += [b"/metrics?name[]=\xff", b"/v1/models/" + b"a" * 9000, b"http://127.0.0.1:x/", b"http://[/"]
ACCEPTS = [b"text/plain;version=x", b"application/openmetrics-text;version=;escaping=\xff", b";;=,"]
ACCEPTS += [b"application/openmetrics-text; version=1.0.0; escaping", b"text/plain;version=1.0.0;escaping=x"]


@pytest.mark.parametrize("keys", [None, keyed(b"k")], ids=["open", "keyed"])
async def test_no_request_gets_a_5xx(keys):
    key = b"Authorization: Bearer k\r\n" if keys else b""
    requests = [posting(body, key) for body in BODIES] + [
        posting(b'{"a": "bcdefghijk"}', head + key) for head in HEADS
    ]
    requests += [getting(target) for target in TARGETS]
    requests += [getting(b"/metrics", b"Accept: %b\r\n" % accept) for accept in ACCEPTS]
    requests += [
        b"POST /tokenize HTTP/1.1\r\nHost: a\r\n%bTransfer-Encoding: chunked\r\n\r\n1\r\n{\r\nzz\r\n" % key
    ]
    async with serving(keys) as port:
        assert [request[:200] for request in requests if await raw(port, request) >= 500] == []
