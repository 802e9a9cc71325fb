"""Calls a running `hotseat up`."""

import contextlib
import json
from collections.abc import AsyncIterator
from typing import Any

import aiohttp

from hotseat_operator.api.gpu_health import CordonRequest
from hotseat_operator.api.model_deployment import ModelDeployment
from hotseat_operator.api.views.changes import LOGS_PATH, MODELS_PATH, Change, Changes
from hotseat_operator.api.views.overview import GPUS_PATH, STATUS_PATH, Overview
from hotseat_operator.cli.console import DEFAULT_PORT, fail
from hotseat_operator.cli.keys import KEY_VARIABLE, client_key

_SECONDS = 10


class NoAnswer(Exception):
    """The target did not answer. Asking again later may help."""


class Missing(Exception):
    """There is no model of that name."""


class UpClient:
    """Owns the connections to one `hotseat up`. A refused request ends the command, with the cause."""

    def __init__(self, url: str | None, key: str | None) -> None:
        url = url or f"127.0.0.1:{DEFAULT_PORT}"
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        self.title = f"hotseat up at {self.url}"
        headers = {"Authorization": f"Bearer {token}"} if (token := client_key(key)) else None
        self._session = aiohttp.ClientSession(headers=headers, timeout=aiohttp.ClientTimeout(total=_SECONDS))

    async def aclose(self) -> None:
        await self._session.close()

    async def overview(self) -> Overview:
        async with self.call("GET", STATUS_PATH) as answer:
            return Overview.model_validate_json(await answer.read())

    async def set_cordon(self, gpu: str, request: CordonRequest) -> None:
        async with self.call("PATCH", f"{GPUS_PATH}/{gpu}", json=request.dump()):
            pass

    async def apply(self, models: list[ModelDeployment]) -> list[Change]:
        """Either all are applied, or none is."""
        return await self._change("PATCH", json={"kind": "List", "items": [each.dump() for each in models]})

    async def delete(self, name: str, namespace: str | None) -> list[Change]:
        return await self._change("DELETE", params=_naming(name, namespace))

    async def get(self, path: str, query: dict[str, str]) -> bytes:
        """It waits longer, since the store may have to add up months."""
        async with self.call("GET", path, params=query, timeout=aiohttp.ClientTimeout(120)) as answer:
            return await answer.read()

    async def logs(self, name: str, namespace: str | None, follow: bool) -> AsyncIterator[bytes]:
        query = _naming(name, namespace) | {"follow": json.dumps(follow)}
        timeout = aiohttp.ClientTimeout(None if follow else _SECONDS, connect=_SECONDS)
        async with self.call("GET", LOGS_PATH, params=query, timeout=timeout) as answer:
            async for part in answer.content.iter_any():
                yield part

    @contextlib.asynccontextmanager
    async def call(self, method: str, path: str, **options: Any) -> AsyncIterator[aiohttp.ClientResponse]:
        """Yields a good answer. A `ValueError` in reading it means that it is from some other server."""
        try:
            async with self._session.request(method, self.url + path, **options) as answer:
                if answer.status == 401:
                    fail(f"{self.url} needs one of its keys; give it with --api-key or {KEY_VARIABLE}")
                if not answer.ok and path != STATUS_PATH:
                    self._explain(answer.status, await answer.json(content_type=None))
                answer.raise_for_status()
                yield answer
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            cluster = "" if path == MODELS_PATH else ", or a cluster with --kubeconfig or --context"
            raise NoAnswer(
                f"no `hotseat up` answers at {self.url} ({type(error).__name__}). "
                f"Name it with --url{cluster}."
            ) from None

    async def _change(self, method: str, **options: Any) -> list[Change]:
        async with self.call(method, MODELS_PATH, **options) as answer:
            return Changes.model_validate_json(await answer.read()).changes

    def _explain(self, status: int, body: object) -> None:
        match body:
            case {"error": {"code": "model_not_found", "message": str(message)}}:
                raise Missing(message)
            case {"error": {"message": str(message)}} if status in (404, 405):
                fail(f"{message}. Is {self.url} a `hotseat up`, and of this version?")
            case {"error": {"message": str(message)}}:
                fail(message)


def _naming(name: str, namespace: str | None) -> dict[str, str]:
    return {"name": name} | ({"namespace": namespace} if namespace else {})
