"""The keys that the gateway asks of its clients, and the namespaces that each one reaches."""

import contextlib
import hashlib
import logging
import re
import secrets
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from hotseat_operator.api.fields import DNS_LABEL
from hotseat_shared.refusal import Refusal

log = logging.getLogger(__name__)


class _Everywhere(Container[str]):
    def __contains__(self, namespace: object) -> bool:
        return True


EVERYWHERE = _Everywhere()
# The namespaces that a request's key reaches.
REACH: web.RequestKey[Container[str]] = web.RequestKey("reach")
_LIMITED = re.compile(rb"(\S+)\s+namespaces=(.*)")
# A misspelt limit must not pass for a long key that has none.
_MEANT_AS_LIMITED = re.compile(rb"\snamespace|namespaces?\s*=|\s.*=", re.IGNORECASE)


@dataclass(frozen=True)
class Key:
    digest: bytes
    # None for all.
    namespaces: frozenset[str] | None

    @classmethod
    def parse(cls, line: bytes) -> "Key":
        """Of `KEY` or `KEY namespaces=a,b`. Its error quotes nothing of the line."""
        if not _MEANT_AS_LIMITED.search(line):
            return cls(hashlib.sha256(line).digest(), None)
        if limited := _LIMITED.fullmatch(line):
            namespaces = frozenset(each.strip() for each in limited[2].decode(errors="replace").split(","))
            if all(re.fullmatch(DNS_LABEL, each) for each in namespaces):
                return cls(hashlib.sha256(limited[1]).digest(), namespaces)
        raise ValueError("has a limit that is not like `KEY namespaces=team-a,team-b`")


# Gives the keys that are valid just now. If it gives none, nobody gets in.
Keys = Callable[[], Sequence[Key]]


class FolderKeys:
    """A mounted Secret: each line of each file is a key. It is read for every request, so it may change."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._told: set[str] = set()

    def __call__(self) -> list[Key]:
        keys, faults = [], set()
        for name, number, line in self._lines():
            try:
                keys.append(Key.parse(line))
            except ValueError as error:
                # It opens nothing, and still counts as a limited key.
                keys.append(Key(b"", frozenset()))
                faults.add(f"line {number} of {name} {error}, so its key is refused")
        if not keys:
            faults.add(f"{self._folder} holds no key, so every request is refused")
        for fault in sorted(faults - self._told):
            log.warning("%s. Check the Secret.", fault)
        self._told = faults
        return keys

    def _lines(self) -> list[tuple[str, int, bytes]]:
        found = []
        with contextlib.suppress(OSError):
            for file in self._folder.iterdir():
                # kubelet keeps folders of its own there, and may replace a file at any moment.
                with contextlib.suppress(OSError):
                    lines = enumerate(map(bytes.strip, file.read_bytes().splitlines()), 1)
                    found += [
                        (file.name, number, line)
                        for number, line in lines
                        if line and not line.startswith(b"#")
                    ]
        return found


def requiring(keys: Keys | None) -> Middleware:
    """It runs before any handler, so no body is read for a stranger, and a new route is closed by default."""

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        if keys is None:
            request[REACH] = EVERYWHERE
        elif request.path == "/metrics":
            _guard_metrics(request, keys())
        elif request.path != "/health":
            request[REACH] = _reach(request, keys())
        return await handler(request)

    return check


def need_unlimited(reach: Container[str], what: str) -> None:
    if reach is not EVERYWHERE:
        raise Refusal(403, f"{what} needs a key that is not limited to namespaces", code="limited_api_key")


def _guard_metrics(request: web.Request, keys: Sequence[Key]) -> None:
    """They name every model, so they are open only while every key may know of all."""
    if not keys or any(key.namespaces is not None for key in keys):
        need_unlimited(_reach(request, keys), "/metrics")


def _reach(request: web.Request, keys: Sequence[Key]) -> Container[str]:
    """Digests are compared, all of them, so that the time tells neither a key's length nor its place."""
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    given = hashlib.sha256(token.strip().encode(errors="surrogateescape")).digest()
    matches = [key.namespaces for key in keys if secrets.compare_digest(given, key.digest)]
    if scheme.lower() != "bearer" or not matches:
        raise Refusal(401, "the API key is missing or wrong", code="invalid_api_key")
    # A key that is listed both with a limit and without one keeps the limit.
    return {namespace for each in matches for namespace in each or ()} or EVERYWHERE
