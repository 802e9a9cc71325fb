"""Remote images, from the test's own server. It is `127.0.0.1` when allowed, and `localhost` when not."""

import asyncio
import gzip

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from hotseat_engine.front.media import fetching, urls
from hotseat_engine.front.media.fetching import Fetcher
from hotseat_engine.front.media.urls import BadImage
from tests.processes import free_port


@pytest.fixture
async def host(monkeypatch):
    monkeypatch.setattr(urls, "MAX_IMAGE_BYTES", 2**16)
    monkeypatch.setattr(fetching, "MAX_BODY_BYTES", 2**17)

    async def answer(request):
        server.asked.append(request.host.partition(":")[0] + request.path)
        match request.match_info["kind"]:
            case "image":
                return web.Response(body=b"x" * int(request.query.get("size", 1)))
            case "packed":
                return web.Response(body=gzip.compress(bytes(2**20)), headers={"Content-Encoding": "gzip"})
            case "moved":
                return web.Response(status=302, headers={"Location": request.query.get("to", "moved")})
            case "trickle":
                response = web.StreamResponse()
                await response.prepare(request)
                while True:
                    await response.write(bytes(int(request.query["size"])))
                    await asyncio.sleep(0.01)
        raise web.HTTPNotFound

    app = web.Application()
    app.router.add_get("/{kind}", answer)
    async with TestServer(app, access_log=None) as server:
        server.asked, server.at = [], f"http://127.0.0.1:{server.port}"
        yield server


async def fetched(*addresses, allowed=("127.0.0.1",)):
    async with Fetcher(list(allowed)) as fetcher:
        return [await fetcher.fetch(address) for address in addresses]


async def test_an_allowed_host_is_asked_and_may_redirect_to_another_that_is_allowed(host):
    assert await fetched(f"{host.at}/image", f"{host.at}/moved?to=image") == [b"x", b"x"]
    other = f"{host.at}/moved?to=http://LOCALHOST:{host.port}/image"
    assert await fetched(other, allowed=["127.0.0.1", "localhost"]) == [b"x"]


async def test_no_other_host_is_ever_asked(host, tmp_path):
    other = f"localhost:{host.port}/image"
    for address in (f"http://{other}", f"http://127.0.0.1@{other}", f"{host.at}/moved?to=//{other}"):
        with pytest.raises(BadImage, match="localhost, which is not in --allowed-media-domains"):
            await fetched(address)
    with pytest.raises(BadImage, match="not in --allowed-media-domains"):
        await fetched(f"{host.at}/image", allowed=[])
    with pytest.raises(BadImage, match="redirects to no http or https host"):
        await fetched(f"{host.at}/moved?to={(tmp_path / 'a.png').as_uri()}")
    assert host.asked == ["127.0.0.1/moved"] * 2


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("absent?signature=sesame", "127.0.0.1 answered 404"),
        ("moved", "more than 5 times"),
        ("moved?to=http://[", "not valid"),
        ("image?size=65537", "larger than 64Ki"),
        ("trickle?size=40000", "larger than 64Ki"),
        ("packed", "larger than 64Ki"),
    ],
)
async def test_a_download_that_goes_wrong_says_why(host, path, words):
    with pytest.raises(BadImage, match=words) as refused:
        await fetched(f"{host.at}/{path}")
    assert "sesame" not in str(refused.value)


async def test_time_and_a_requests_bytes_are_bounded_and_a_closed_port_is_named(host, monkeypatch):
    with pytest.raises(BadImage, match="remote images are larger than 128Ki"):
        await fetched(*[f"{host.at}/image?size=60000"] * 3)
    with pytest.raises(BadImage, match=r"cannot connect to 127\.0\.0\.1"):
        await fetched(f"http://127.0.0.1:{free_port()}/image")
    monkeypatch.setattr(fetching, "SECONDS", 0.1)
    with pytest.raises(BadImage, match="did not arrive within"):
        await fetched(f"{host.at}/trickle?size=1")
