"""Reads `data:` URLs, as leniently as browsers do, and refuses URLs that are neither those nor HTTP."""

import binascii
import re
from urllib.parse import unquote_to_bytes

from hotseat_engine.config.media_flags import MAX_IMAGE_BYTES
from hotseat_shared.sizes import format_size

ONLY_IMAGES = "video and sound are not supported; send text and images"
_DATA = re.compile(r"\s*data:([^,]{0,1024}),", re.IGNORECASE)
_REMOTE = re.compile(r"\s{0,64}https?://", re.IGNORECASE)
# Escapes are slow to decode. The largest image's base64 needs under half as many for its `+` and `/`.
_MAX_ESCAPES = 2**21
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


class BadImage(Exception):
    """Says why an image cannot be used. The loader adds which image that is."""


def is_remote(url: str) -> bool:
    return bool(_REMOTE.match(url))


def data_of(url: str) -> bytes:
    """The file in a `data:` URL. Its media type is often wrong, so the file's own bytes tell its format."""
    if not (header := _DATA.match(url)):
        raise BadImage(
            "it must be a data: URL, as in data:image/png;base64,iVBOR..., or an http or https URL. "
            "Local paths are never read"
        )
    kind, *parameters = (part.strip() for part in header[1].lower().split(";"))
    if kind.startswith(("video/", "audio/")):
        raise BadImage(ONLY_IMAGES)
    if url.count("%") > _MAX_ESCAPES:
        raise BadImage(f"the URL has more than {_MAX_ESCAPES} escapes with %; use plain base64")
    data = unquote_to_bytes(url[header.end() :])
    if "base64" in (kind, *parameters):
        digits = data.translate(_URL_SAFE, b" \t\r\n").rstrip(b"=")
        try:
            data = binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)
        except binascii.Error as error:
            raise BadImage(f"its base64 is not valid: {error}") from None
    check_bytes(len(data))
    return data


def check_bytes(size: int) -> None:
    if size > MAX_IMAGE_BYTES:
        raise BadImage(
            f"the image is larger than {format_size(MAX_IMAGE_BYTES)}; compress it, or scale it down"
        )
