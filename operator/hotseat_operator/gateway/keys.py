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
# This finds a misspelt limit, which would otherwise be read as part of a key that has no limit.
_MEANT_AS_LIMITED = re.compile(rb"\snamespace|namespaces?\s*=|\s.*=", re.IGNORECASE)


@dataclass(frozen=True)
class Key:
    digest: bytes
    # None if the key reaches every namespace.
    namespaces: frozenset[str] | None

    @classmethod
    def parse(cls, line: bytes) -> "Key":
        """Reads `KEY` or `KEY namespaces=a,b`. Its error quotes nothing of the line, which is a secret."""
        if not _MEANT_AS_LIMITED.search(line):
            return cls(hashlib.sha256(line).digest(), None)
        if limited := _LIMITED.fullmatch(line):
            namespaces = frozenset(each.strip() for each in limited[2].decode(errors="replace").split(","))
            if all(re.fullmatch(DNS_LABEL, each) for each in namespaces):
                return cls(hashlib.sha256(limited[1]).digest(), namespaces)
        raise ValueError("has a limit that is not like `KEY namespaces=team-a,team-b`")


# A function that returns the keys that are valid now. If it returns none, every request is refused.
Keys = Callable[[], Sequence[Key]]


class FolderKeys:
    """The keys in a mounted Secret, in which each line of each file is a key.

    The folder is read for every request, so a change applies at once. A fault in it is logged once.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._logged: set[str] = set()

    def __call__(self) -> list[Key]:
        keys, faults = [], set()
        for name, number, line in self._lines():
            try:
                keys.append(Key.parse(line))
            except ValueError as error:
                # A malformed key matches no request. It counts as limited, so /metrics stays closed.
                keys.append(Key(b"", frozenset()))
                faults.add(f"line {number} of {name} {error}, so its key is refused")
        if not keys:
            faults.add(f"{self._folder} holds no key, so every request is refused")
        for fault in sorted(faults - self._logged):
            log.warning("%s. Check the Secret.", fault)
        self._logged = faults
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
    """Checks the key before any handler runs. So no stranger's body is read, and a new route is closed."""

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
    """The metrics name every model, so they are open to all only while no key is limited."""
    if not keys or any(key.namespaces is not None for key in keys):
        need_unlimited(_reach(request, keys), "/metrics")


def _reach(request: web.Request, keys: Sequence[Key]) -> Container[str]:
    """Compares every key's digest, so that the timing reveals neither a key's length nor its place."""
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    given = hashlib.sha256(token.strip().encode(errors="surrogateescape")).digest()
    matches = [key.namespaces for key in keys if secrets.compare_digest(given, key.digest)]
    if scheme.lower() != "bearer" or not matches:
        raise Refusal(401, "the API key is missing or wrong", code="invalid_api_key")
    # A key that is listed both with a limit and without one keeps the limit.
    return {namespace for limit in matches for namespace in limit or ()} or EVERYWHERE
