"""Fetches a request's remote images, from the allowed hosts alone, within limits of size and time."""

import asyncio
from typing import Self

import aiohttp
from yarl import URL

from hotseat_engine.front.media.urls import BadImage, check_bytes
from hotseat_shared.http.limits import MAX_BODY_BYTES
from hotseat_shared.sizes import format_size

SECONDS = 10.0
_MAX_REDIRECTS = 5
_REDIRECTS = frozenset({301, 302, 303, 307, 308})
_CONNECTIONS = 8
# Some hosts, Wikimedia's among them, refuse a library's default name.
_HEADERS = {"User-Agent": "hotseat-engine", "Accept": "image/png,image/jpeg,image/webp,image/gif,*/*;q=0.1"}


def allowed_url(address: str, allowed: list[str]) -> URL:
    try:
        url = URL(address.strip())
    except ValueError:
        raise BadImage("the URL is not valid") from None
    _check(url, allowed, "it names")
    return url


class Fetcher:
    """Owns the connections of one request, inside an `async with`, and counts the bytes of all its images.

    An error names the host and never the whole URL, which may be signed.
    """

    def __init__(self, allowed: list[str]) -> None:
        self._allowed = allowed
        self._bytes = 0
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=_CONNECTIONS), headers=_HEADERS, trust_env=True
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def fetch(self, address: str) -> bytes:
        try:
            async with asyncio.timeout(SECONDS):
                return await self._follow(allowed_url(address, self._allowed))
        except TimeoutError:
            raise BadImage(f"the image did not arrive within {SECONDS:g} seconds") from None
        except aiohttp.ClientConnectorError as error:
            raise BadImage(f"cannot connect to {error.host}: {error.os_error}") from None
        except ValueError:
            raise BadImage("the URL, or one to which it redirects, is not valid") from None
        except aiohttp.ClientError as error:
            raise BadImage(f"the image's download failed: {type(error).__name__}") from None

    async def _follow(self, url: URL) -> bytes:
        for _ in range(_MAX_REDIRECTS + 1):
            async with self._session.get(url, allow_redirects=False) as response:
                if response.status not in _REDIRECTS or "Location" not in response.headers:
                    return await self._read(response)
                url = url.join(URL(response.headers["Location"], encoded=True))
            _check(url, self._allowed, "it redirects to")
        raise BadImage(f"it redirects more than {_MAX_REDIRECTS} times")

    async def _read(self, response: aiohttp.ClientResponse) -> bytes:
        if response.status != 200:
            raise BadImage(f"{response.url.host} answered {response.status} for the image")
        check_bytes(response.content_length or 0)
        data = bytearray()
        async for part in response.content.iter_any():
            data += part
            self._bytes += len(part)
            check_bytes(len(data))
            if self._bytes > MAX_BODY_BYTES:
                raise BadImage(f"the request's remote images are larger than {format_size(MAX_BODY_BYTES)}")
        return bytes(data)


def _check(url: URL, allowed: list[str], relation: str) -> None:
    """It judges the very object that aiohttp connects by, so the two cannot read a URL differently."""
    if url.scheme not in ("http", "https") or not url.raw_host:
        raise BadImage(f"{relation} no http or https host")
    if (host := url.raw_host.lower().removesuffix(".")) not in allowed:
        raise BadImage(
            f"{relation} the host {host[:253]}, which is not in --allowed-media-domains; "
            "send the image as a data: URL"
        )
