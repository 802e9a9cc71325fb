"""The keys that the gateway asks of its clients, and the caller that each one stands for.

Keys with one name are one account, which owns files, batches and usage. Read `accounts/key_lines.py` next.
"""

import codecs
import contextlib
import logging
from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from hotseat_operator.gateway.accounts.key_lines import UNLIMITED, Key, RateLimits, digest_of, names_of
from hotseat_shared.http.refusal import Refusal

log = logging.getLogger(__name__)


class _Everywhere(Container[str]):
    def __contains__(self, namespace: object) -> bool:
        return True


EVERYWHERE = _Everywhere()


@dataclass(frozen=True)
class Caller:
    """Who has sent a request, and what they may do."""

    # The account's name. It is printable text, and no secret.
    name: str
    # The namespaces whose models it may use.
    reach: Container[str] = EVERYWHERE
    rates: RateLimits = UNLIMITED

    @property
    def limited(self) -> bool:
        """A caller with any limit sees only its own usage, and cannot change the server."""
        return self.reach is not EVERYWHERE or self.rates != UNLIMITED

    def need_unlimited(self, what: str) -> None:
        if self.limited:
            cause = "is not limited to namespaces, and has no rpm, tpm or concurrency"
            raise Refusal(403, f"{what} needs a key that {cause}", code="limited_api_key")


# The one caller of a gateway without keys.
ANONYMOUS = Caller("anonymous")
CALLER = web.RequestKey("caller", Caller)
# A function that returns the keys that are valid now. If it returns none, every request is refused.
Keys = Callable[[], Sequence[Key]]
# It matches no request, and counts as limited, so /metrics stays closed while a line is malformed.
_MALFORMED = Key(b"", frozenset())


class FolderKeys:
    """The keys in a mounted Secret, in which each line of each file is a key.

    The folder is read for every request, so a change applies at once. A fault in it is logged once.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, bytes] | None = None
        self._keys: list[Key] = []
        self._logged: set[str] = set()

    def __call__(self) -> list[Key]:
        if (files := self._read()) != self._files:
            self._files, self._keys = files, self._parse(files)
        return self._keys

    def _read(self) -> dict[str, bytes]:
        files = {}
        with contextlib.suppress(OSError):
            for file in self._folder.iterdir():
                # kubelet keeps folders of its own there, and may replace a file at any moment.
                with contextlib.suppress(OSError):
                    files[file.name] = file.read_bytes()
        return files

    def _parse(self, files: Mapping[str, bytes]) -> list[Key]:
        keys, faults = {}, set()
        for name, content in files.items():
            for number, line in enumerate(map(bytes.strip, _as_utf_8(content).splitlines()), 1):
                if line and not line.startswith(b"#"):
                    place = f"line {number} of {name}"
                    try:
                        keys[place] = Key.parse(line)
                    except ValueError as error:
                        keys[place] = _MALFORMED
                        faults.add(f"{place} {error}, so its key is refused")
        names = names_of(keys.values())
        for place, key in keys.items():
            if key.digest not in names:
                faults.add(f"{place} has a key to which another line gives another name, so it is refused")
        if not keys:
            faults.add(f"{self._folder} holds no key, so every request is refused")
        for fault in sorted(faults - self._logged):
            log.warning("%s. Check the Secret.", fault)
        self._logged = faults
        return list(keys.values())


def _as_utf_8(content: bytes) -> bytes:
    """Editors on Windows may save a file with a byte order mark, or in UTF-16."""
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", errors="replace").encode()
    return content.removeprefix(codecs.BOM_UTF8)


class Callers:
    """Finds the caller behind a key or a name, by the keys that are valid at that moment."""

    def __init__(self, keys: Keys | None) -> None:
        """Without `keys`, everybody is `ANONYMOUS`."""
        self._keys = keys
        self._known: Sequence[Key] = ()
        self._by_digest: dict[bytes, Caller] = {}
        self._by_name: dict[str, Caller] = {}

    def named(self, name: str) -> Caller | None:
        """The account, which reaches all that any of its keys reaches. None if it has no key any more."""
        if self._keys is None:
            return ANONYMOUS if name == ANONYMOUS.name else None
        self._refresh(self._keys)
        return self._by_name.get(name)

    def presenting(self, headers: Mapping[str, str]) -> Caller | None:
        """The caller whose key is in the headers, as OpenAI's or as Anthropic's clients send it."""
        if self._keys is None:
            return ANONYMOUS
        self._refresh(self._keys)
        scheme, _, bearer = headers.get("Authorization", "").partition(" ")
        for token in (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            # Only digests are compared, so the timing reveals nothing of a key.
            digest = digest_of(token.strip().encode(errors="surrogateescape"))
            if token and (caller := self._by_digest.get(digest)):
                return caller
        return None

    def hide_models(self) -> bool:
        """Whether some client must not learn of all the models."""
        if self._keys is None:
            return False
        self._refresh(self._keys)
        return not self._known or any(key.namespaces is not None for key in self._known)

    def any_limited(self) -> bool:
        if self._keys is None:
            return False
        self._refresh(self._keys)
        return any(key.limited for key in self._known)

    def _refresh(self, keys: Keys) -> None:
        if (current := list(keys())) != self._known:
            self._known = current
            self._by_digest, self._by_name = _callers_of(current)


def _callers_of(keys: Sequence[Key]) -> tuple[dict[bytes, Caller], dict[str, Caller]]:
    """The callers by their keys' digests, and by name. A line without a limit never lifts another's."""
    names = names_of(keys)
    namespaces: defaultdict[bytes, frozenset[str]] = defaultdict(frozenset)
    rates: defaultdict[str, RateLimits] = defaultdict(RateLimits)
    for key in keys:
        if key.digest and (name := names.get(key.digest)):
            namespaces[key.digest] |= key.namespaces or frozenset()
            rates[name] = rates[name].within(key.rates)
    by_digest, reaches = {}, defaultdict(list)
    for digest, own in namespaces.items():
        by_digest[digest] = Caller(names[digest], own or EVERYWHERE, rates[names[digest]])
        reaches[names[digest]].append(own)
    return by_digest, {
        name: Caller(name, frozenset().union(*sets) if all(sets) else EVERYWHERE, rates[name])
        for name, sets in reaches.items()
    }


def requiring(callers: Callers) -> Middleware:
    """Checks the key before any handler runs. So no stranger's body is read, and a new route is closed."""

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path == "/health":
            return await handler(request)
        # The metrics name every model, so they are open to all only while every key reaches every model.
        guarded = request.path != "/metrics" or callers.hide_models()
        if caller := callers.presenting(request.headers):
            request[CALLER] = caller
            if request.path == "/metrics" and caller.reach is not EVERYWHERE:
                caller.need_unlimited("/metrics")
        elif guarded:
            raise Refusal(401, "the API key is missing or wrong", code="invalid_api_key")
        return await handler(request)

    return check
