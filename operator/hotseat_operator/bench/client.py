"""A streaming client for any OpenAI server, which notes when each chunk of an answer arrives."""

import contextlib
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import msgspec

Messages = list[dict[str, Any]]
_QUERY = "What is this about?"


class Failure(Exception):
    """A request that got no whole answer. The message is for the user."""


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0
    # None leaves top_p to the server, which may use the model's default.
    top_p: float | None = None


GREEDY = Sampling()


@dataclass(frozen=True)
class Streamed:
    # Seconds from sending the request to each chunk that held a token. There is at least one.
    arrivals: list[float]
    # Seconds from sending the request to the chunk that finished the answer.
    ended: float
    # These are the server's own counts, or None if it sends none.
    prompt_tokens: int | None
    output_tokens: int | None


class _Delta(msgspec.Struct):
    content: str | None = None
    # Servers disagree on the name of the field for a model's reasoning.
    reasoning: str | None = None
    reasoning_content: str | None = None


class _Choice(msgspec.Struct):
    delta: _Delta | None = None
    text: str | None = None
    finish_reason: str | None = None

    @property
    def has_text(self) -> bool:
        return bool(self.text or (self.delta and any(msgspec.structs.astuple(self.delta))))


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    total_tokens: int | None = None
    completion_tokens: int | None = None


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


class _Card(msgspec.Struct):
    id: str
    # If a server sends this field, it is the same for all names of one model.
    root: str | None = None
    task: str | None = None


class _Pooled(msgspec.Struct):
    usage: _Usage = msgspec.field(default_factory=_Usage)


class _Listing(msgspec.Struct):
    data: list[_Card] | None


class Client:
    """Sends requests to one server, and turns every error into a `Failure`. `connected` makes one."""

    def __init__(self, session: aiohttp.ClientSession, base: str) -> None:
        self._session = session
        self._base = base
        self._tasks: dict[str, str | None] = {}

    async def models(self) -> list[str]:
        """Lists the server's models, with only the first name of a model that has several.

        Those that generate text come first. From then on, the others are asked to embed or to rerank.
        """
        names: dict[str, str] = {}
        async with self._request("GET", "/models") as answer:
            for card in msgspec.json.decode(await answer.read(), type=_Listing).data or []:
                names.setdefault(card.root or card.id, card.id)
                self._tasks |= {card.root or card.id: card.task, card.id: card.task}
        return sorted(names.values(), key=self._pools)

    async def named(self, names: list[str]) -> list[str]:
        """Learns what these models are for. A server that does not say is taken to generate text."""
        with contextlib.suppress(Failure):
            await self.models()
        return names

    async def stream(
        self,
        model: str,
        prompt: str | Messages,
        *,
        max_tokens: int,
        chat: bool,
        ignore_eos: bool = False,
        sampling: Sampling = GREEDY,
    ) -> Streamed:
        """Sends a request, and reads its answer to the end."""
        if self._pools(model):
            return await self._pool(model, prompt)
        body: dict[str, Any] = {"model": model, "max_tokens": max_tokens, "stream": True}
        body["temperature"] = sampling.temperature
        body |= {} if sampling.top_p is None else {"top_p": sampling.top_p}
        body["stream_options"] = {"include_usage": True}
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        body |= {"messages": messages} if chat else {"prompt": prompt}
        body |= {"ignore_eos": True} if ignore_eos else {}
        began = time.perf_counter()
        async with self._request("POST", "/chat/completions" if chat else "/completions", body) as answer:
            return await _read(answer, began)

    def _pools(self, model: str) -> bool:
        return self._tasks.get(model) in ("embed", "rerank")

    async def _pool(self, model: str, text: str | Messages) -> Streamed:
        """Has a text embedded, or ranked as a query's one document. The whole answer counts as one chunk."""
        if not isinstance(text, str):
            raise Failure("it takes a prompt, and no messages")
        fields: dict[str, Any]
        path, fields = "/embeddings", {"input": text, "encoding_format": "base64"}
        if self._tasks[model] == "rerank":
            path, fields = "/rerank", {"query": _QUERY, "documents": [text]}
        began = time.perf_counter()
        async with self._request("POST", path, {"model": model} | fields) as answer:
            usage = msgspec.json.decode(await answer.read(), type=_Pooled).usage
        ended = time.perf_counter() - began
        return Streamed([ended], ended, usage.prompt_tokens or usage.total_tokens, 0)

    @contextlib.asynccontextmanager
    async def _request(
        self, method: str, path: str, body: dict[str, Any] | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        url = self._base + path
        try:
            async with self._session.request(method, url, json=body) as answer:
                if answer.status != 200:
                    advice = " Check --api-key." if answer.status in (401, 403) else ""
                    said = _complaint(await answer.read()).rstrip(".")
                    raise Failure(f"{url} answered {answer.status}: {said}.{advice}")
                yield answer
        except TimeoutError:
            seconds = self._session.timeout.total
            raise Failure(f"{url} took more than {seconds:g} s. Raise --timeout.") from None
        except aiohttp.ClientConnectorError as error:
            raise Failure(f"cannot reach {url}: {error.strerror}. Is the server running?") from error
        except aiohttp.ClientError as error:
            raise Failure(f"{url} broke off: {str(error) or type(error).__name__}") from error
        except msgspec.DecodeError as error:
            raise Failure(f"{url} does not answer as an OpenAI server does: {error}") from error


@contextlib.asynccontextmanager
async def connected(url: str, *, api_key: str | None, timeout: float) -> AsyncIterator[Client]:
    """Opens a client. `url` may end in /v1 or not, and `timeout` limits the whole of each request."""
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise Failure(f"{url!r} is not a server's URL; write it like http://127.0.0.1:8080")
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers={"Authorization": f"Bearer {api_key.strip()}"} if api_key else None,
        timeout=aiohttp.ClientTimeout(total=timeout),
    ) as session:
        yield Client(session, url.rstrip("/").removesuffix("/v1") + "/v1")


async def _read(answer: aiohttp.ClientResponse, began: float) -> Streamed:
    arrivals: list[float] = []
    usage, ended = _Usage(), None
    async for line in answer.content:
        now, data = time.perf_counter() - began, line.removeprefix(b"data:").strip()
        if not line.startswith(b"data:") or data in (b"", b"[DONE]"):
            continue
        chunk = msgspec.json.decode(data, type=_Chunk)
        if chunk.error:
            raise Failure(f"the stream ended with an error: {_complaint(data)}")
        for choice in chunk.choices or []:
            ended = now if choice.finish_reason else ended
            # A chunk with only a role does not count, because it may come before any work is done. For an
            # answer with no text, the last chunk counts as its token.
            if choice.has_text or (ended is not None and not arrivals):
                arrivals.append(now)
        usage = chunk.usage or usage
    if ended is None:
        raise Failure(f"the stream from {answer.url} ended before its answer did")
    return Streamed(arrivals, ended, usage.prompt_tokens, usage.completion_tokens or None)


def _complaint(body: bytes) -> str:
    """The message in an error's body, or else how the body begins."""
    with contextlib.suppress(ValueError, TypeError, KeyError):
        error = msgspec.json.decode(body)["error"]
        return str(error["message"] if isinstance(error, dict) else error)[:500]
    return " ".join(body.decode(errors="replace").split())[:200] or "no reason given"
