"""Reads a line of keys: `KEY`, and then any of `name=`, `namespaces=`, `rpm=`, `tpm=` and `concurrency=`.

A line without settings is a key as a whole, with any blanks in it. No error quotes a line, which is a secret.
"""

import hashlib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import astuple, dataclass

from hotseat_operator.api.fields import DNS_LABEL

MAX_NAME_LENGTH = 128
_RATES = ("rpm", "tpm", "concurrency")
_SETTINGS = ("name", "namespaces", *_RATES)
_FORM = "`KEY name=ann namespaces=team-a,team-b rpm=60 tpm=100000 concurrency=4`"
# This finds a misspelt setting too, which would otherwise be read as part of a key that has no limit.
_HAS_SETTINGS = re.compile(rb"\snamespace|namespaces?\s*=|\s.*=", re.IGNORECASE)
# A value is in quotes, or is a word, or is a list whose commas may have blanks around them.
_SETTING = re.compile(r"""\s+(\w+)=(?:"([^"]*)"|'([^']*)'|(\s*[^\s,=]+(?:\s*,\s*[^\s,=]+)*|\S+))(?!\S)""")
_COMMENT = re.compile(r"\s+#[^=]*")
_COUNT = re.compile(r"\d{1,15}|\d{1,3}([,_]\d{3}){1,4}", re.ASCII)


@dataclass(frozen=True)
class RateLimits:
    """An account's requests a minute, tokens a minute, and open requests. None is no limit."""

    rpm: int | None = None
    tpm: int | None = None
    concurrency: int | None = None

    def within(self, other: "RateLimits") -> "RateLimits":
        """The lower of each limit."""
        pairs = zip(astuple(self), astuple(other), strict=True)
        return RateLimits(*(min(filter(None, pair), default=None) for pair in pairs))


UNLIMITED = RateLimits()


@dataclass(frozen=True)
class Key:
    digest: bytes
    # None if the key reaches every namespace.
    namespaces: frozenset[str] | None = None
    name: str | None = None
    rates: RateLimits = UNLIMITED

    @classmethod
    def parse(cls, line: bytes) -> "Key":
        """The message of its ValueError goes on a sentence that begins with the line's place."""
        # A line that was pasted from a web page may have no-break spaces.
        spaced = line.replace("\xa0".encode(), b" ")
        if not _HAS_SETTINGS.search(spaced):
            return cls(digest_of(line))
        token = spaced.split()[0]
        if token.partition(b"=")[0].decode(errors="replace") in _SETTINGS and b"=" in token:
            raise ValueError(f"begins with a setting, and not with its key as in {_FORM}")
        settings = _settings(spaced.lstrip()[len(token) :].decode(errors="surrogateescape"))
        return cls(
            digest_of(token),
            _namespaces(settings["namespaces"]) if "namespaces" in settings else None,
            _name(settings["name"]) if "name" in settings else None,
            RateLimits(**{rate: _count(rate, settings[rate]) for rate in _RATES if rate in settings}),
        )

    @property
    def limited(self) -> bool:
        return self.namespaces is not None or self.rates != UNLIMITED


def digest_of(token: bytes) -> bytes:
    return hashlib.sha256(token).digest()


def names_of(keys: Iterable[Key]) -> dict[bytes, str]:
    """Each key's name, by its digest. It leaves out a key to which two lines give different names."""
    given: defaultdict[bytes, set[str]] = defaultdict(set)
    for key in keys:
        given[key.digest].update([key.name] if key.name else [])
    return {
        digest: min(names or [_default_name(digest)]) for digest, names in given.items() if len(names) < 2
    }


def _default_name(digest: bytes) -> str:
    """Stored files and usage belong to this name, so it must stay the same in every release."""
    return "key-" + hashlib.sha256(b"hotseat key name\0" + digest).hexdigest()[:12]


def _settings(text: str) -> dict[str, str]:
    settings: dict[str, str] = {}
    while (found := _SETTING.match(text)) and found[1] in _SETTINGS:
        if found[1] in settings:
            raise ValueError(f"has {found[1]}= twice")
        settings[found[1]] = (found[2] or found[3] or found[4] or "").strip()
        text = text[found.end() :]
    if not settings or (text and not _COMMENT.fullmatch(text)):
        raise ValueError(f"has a setting that is not like those in {_FORM}")
    return settings


def _namespaces(text: str) -> frozenset[str]:
    namespaces = frozenset(namespace.strip() for namespace in text.split(","))
    if not all(re.fullmatch(DNS_LABEL, namespace) for namespace in namespaces):
        raise ValueError("has a limit that is not like `KEY namespaces=team-a,team-b`")
    return namespaces


def _name(text: str) -> str:
    name = unicodedata.normalize("NFC", text)
    if not (0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()):
        raise ValueError(f"has a name= that is not 1 to {MAX_NAME_LENGTH} printable characters in UTF-8")
    if re.search(rf"[,;]$|[,;\s]({'|'.join(_SETTINGS)})=", name):
        raise ValueError(f"has settings that are not parted by blanks alone, as in {_FORM}")
    return name


def _count(rate: str, text: str) -> int:
    if not _COUNT.fullmatch(text) or not (count := int(text.replace(",", ""))):
        raise ValueError(f"has a value of {rate}= that is not a whole number above 0")
    return count
