"""Lists and reads the objects under a URL of S3, Google Cloud Storage or Azure. The one use of obstore."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import obstore
from obstore.exceptions import BaseError
from obstore.store import from_url

from hotseat_engine.errors import Unservable


class _Service(NamedTuple):
    # All of its variables begin with this.
    prefix: str
    credentials: str


_SERVICES = {
    "s3": _Service("AWS_", "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_REGION"),
    "gs": _Service("GOOGLE_", "GOOGLE_SERVICE_ACCOUNT_KEY"),
    "az": _Service("AZURE_", "AZURE_STORAGE_ACCOUNT_NAME and AZURE_STORAGE_ACCOUNT_KEY"),
}
_ENDPOINT = re.compile(r"AWS_ENDPOINT(_URL(_S3)?)?|GOOGLE_BASE_URL|AZURE_(STORAGE_)?ENDPOINT")
# These are in the errors of requests for a token, which the library makes if it is given no key.
_SIGN_IN = re.compile(r"token request|/latest/(api/token|meta-data)|POST https://sts\.")
# A slow link may take long over a range, so it is silence that ends a request.
_TIMEOUTS = {"timeout": timedelta(minutes=15), "read_timeout": timedelta(seconds=30)}
# Whoever asked tries again too, and shows the cause meanwhile.
_RETRIES = {"max_retries": 4, "retry_timeout": timedelta(seconds=60)}


@dataclass(frozen=True)
class StoredObject:
    key: str
    size: int
    # Its ETag, which changes when it is overwritten.
    version: str


class ObjectStore:
    """The objects under one URL. Its credentials and its endpoint come from the environment."""

    def __init__(self, url: str) -> None:
        scheme, _, rest = url.partition("://")
        bucket, *parts = rest.split("/")
        self.url, self._service = url, _SERVICES[scheme]
        self._prefix = "/".join(filter(None, parts))
        if not re.fullmatch(r"\w[\w.-]*", bucket, re.ASCII) or {".", ".."} & set(parts):
            raise Unservable("ModelNotFound", f"{url} is not a URL like {scheme}://bucket/prefix")
        endpoints = _endpoints(self._service.prefix)
        # It tells this place from one with the same URL on another server, or in another account.
        account = os.environ.get("AZURE_STORAGE_ACCOUNT_NAME", "") if scheme == "az" else ""
        self.place = " ".join([scheme, bucket, self._prefix, account, *endpoints])
        options: Any = _TIMEOUTS | (
            {"allow_http": True} if any(e.startswith("http:") for e in endpoints) else {}
        )
        retries: Any = _RETRIES
        with self._explained(configuring=True):
            self._store = from_url(f"{scheme}://{bucket}", client_options=options, retry_config=retries)

    def list(self, folder: str = "") -> tuple[dict[str, StoredObject], list[str]]:
        """Returns a folder's objects and its subfolders, each by its path below the URL."""
        prefix = "/".join(filter(None, (self._prefix, folder)))
        with self._explained():
            listing = obstore.list_with_delimiter(self._store, prefix or None)
        # A console makes an empty object for each folder, which has the folder's own path.
        objects = [_stored(meta["path"], meta) for meta in listing["objects"] if meta["path"] != prefix]
        skip = len(self._prefix) + bool(self._prefix)
        return {each.key[skip:]: each for each in objects}, [
            path[skip:] for path in listing["common_prefixes"]
        ]

    def read(self, stored: StoredObject, start: int, end: int) -> memoryview:
        """Reads a range of the object as it was listed, so that two versions of it are never mixed."""
        if start >= end:
            return memoryview(b"")
        with self._explained():
            answer = obstore.get(self._store, stored.key, options={"range": (start, end)})
            found, content = _stored(stored.key, answer.meta), memoryview(answer.bytes())
        if found != stored or len(content) != end - start:
            message = f"{stored.key} of model {self.url} was overwritten while it was read"
            raise Unservable("DownloadFailed", message, transient=True)
        return content

    @contextmanager
    def _explained(self, *, configuring: bool = False) -> Iterator[None]:
        try:
            yield
        except (BaseError, OSError, ValueError) as error:
            # The error's own text may hold a signature or a token, so it stays out of tracebacks too.
            raise self._explain(str(error), configuring=configuring) from None

    def _explain(self, said: str, *, configuring: bool) -> Unservable:
        advice = f"Check {self._service.credentials}, in sourceSecretRef's Secret or in the environment."
        status = int(found[1]) if (found := re.search(r"status code: (\d{3})", said)) else None
        code = f", {found[1]}" if (found := re.search(r"<Code>(\w+)</Code>", said)) else ""
        cause = " ".join(
            re.sub(r"\?\S+", "", said.partition("\n\nDebug source")[0].partition("<")[0]).split()
        )[:400]
        if configuring:
            return Unservable("InvalidArguments", f"cannot open {self.url}: {cause}. {advice}")
        if _SIGN_IN.search(cause):
            message = f"found no working credentials for model {self.url}: {cause}. {advice}"
            return Unservable("DownloadFailed", message, transient=True)
        if "redirect" in said.lower() and self._service.prefix == "AWS_":
            message = f"the bucket of model {self.url} is in another region. Set AWS_REGION to that."
            return Unservable("ModelNotFound", message)
        if status == 404:
            return Unservable(
                "ModelNotFound", f"model {self.url} was not found (HTTP 404{code}). Check the URL."
            )
        if status in (400, 401, 403):
            what = (
                f"access to model {self.url} is denied (HTTP {status}{code}), which needs to list and to read"
            )
            return Unservable("ModelNotFound", f"{what}. {advice}")
        return Unservable("DownloadFailed", f"could not get model {self.url}: {cause}", transient=True)


def _stored(key: str, meta: Any) -> StoredObject:
    """A listing and a download may differ in how they quote an ETag."""
    version = (meta["e_tag"] or "").removeprefix("W/").strip('"')
    return StoredObject(key, meta["size"], version or f"{meta['last_modified']:%Y%m%dT%H%M%S}")


def _endpoints(prefix: str) -> list[str]:
    """Tidies a service's variables, which obstore reads itself, and returns the endpoints among them.

    A Secret that was made from files, or with `echo`, has a line's end in each value.
    """
    endpoints = []
    for name, given in sorted(os.environ.items()):
        if not name.startswith(prefix):
            continue
        if not (value := given.strip("\ufeff\xa0 \t\r\n")):
            del os.environ[name]
        elif value != given:
            os.environ[name] = value
        if len(value) > 1 and value[0] == value[-1] and value[0] in "\"'":
            message = (
                f"{name} has quotes around its value, as `kubectl --from-env-file` leaves them. Remove them."
            )
            raise Unservable("InvalidArguments", message)
        if value and _ENDPOINT.fullmatch(name):
            if not _is_url(value):
                raise Unservable(
                    "InvalidArguments", f"{name} must be a URL like https://storage.example.com:9000"
                )
            endpoints.append(value.rstrip("/"))
        elif name.endswith(("_ID", "_TOKEN", "ACCESS_KEY", "_REGION", "_NAME")) and not re.fullmatch(
            "[!-~]*", value
        ):
            raise Unservable(
                "InvalidArguments", f"{name} has a blank or a character that does not belong in it"
            )
    return endpoints


def _is_url(text: str) -> bool:
    try:
        url = urlsplit(text)
        return bool(re.fullmatch("https?://[!#-;=?-~]+", text) and url.hostname and url.port != 0)
    except ValueError:
        return False
