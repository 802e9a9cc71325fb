"""The flags for images, in each of vLLM's spellings, and the limits that no flag sets."""

import argparse
import contextlib
import ipaddress
import json
import re
from typing import NamedTuple, Self

DEFAULT_MAX_IMAGES = 999
# The largest file, which still fits a request's body as base64, and the largest picture: 8192 by 8192.
MAX_IMAGE_BYTES = 20 * 2**20
MAX_IMAGE_PIXELS = 2**26
# The most bytes in the tiles of all open requests. A decoder narrower than `_WIDE` has a quarter of it.
OPEN_TILE_BYTES = 512 * 2**20
_WIDE = 1024
_MODALITIES = ("image", "video", "audio")


class TileRoom(NamedTuple):
    """The most bytes in the tiles of all open requests, and in those of the latest pictures."""

    open: int
    cached: int

    @classmethod
    def of(cls, hidden_size: int) -> Self:
        size = OPEN_TILE_BYTES if hidden_size >= _WIDE else OPEN_TILE_BYTES // 4
        return cls(size, size // 4)

    @property
    def host_bytes(self) -> int:
        """The open tiles in the front and in the worker, the cache, and the largest picture being decoded."""
        return 2 * self.open + self.cached + 16 * MAX_IMAGE_PIXELS


def add_media_flags(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument_group("images").add_argument
    flag(
        "--limit-mm-per-prompt",
        dest="max_images",
        type=_limits,
        default=DEFAULT_MAX_IMAGES,
        metavar="JSON",
        help='the most images in a request; {"image": 0} leaves the vision tower out',
    )
    flag("--limit-mm-per-prompt.image", dest="max_images", type=_count, help=argparse.SUPPRESS)
    flag("--language-model-only", dest="max_images", action="store_const", const=0, help="take no images")
    flag(
        "--allowed-media-domains",
        nargs="+",
        action="extend",
        type=_host,
        default=[],
        metavar="HOST",
        help="hosts from which images may be fetched (default: none, so only data: URLs work)",
    )


def _limits(text: str) -> int:
    """Reads `{"image": 2}`, `{"image": {"count": 2}}` or `image=2,video=0`, and returns the images' limit."""
    limits = None
    if re.fullmatch(r"\w+=\d+(, *\w+=\d+)*", text):
        limits = dict(re.findall(r"(\w+)=(\d+)", text))
    with contextlib.suppress(ValueError, RecursionError):
        limits = json.loads(text)
    if not isinstance(limits, dict):
        raise argparse.ArgumentTypeError(f"""{text!r} is not a JSON object, like '{{"image": 2}}'""")
    if unknown := limits.keys() - _MODALITIES:
        raise argparse.ArgumentTypeError(f"it has {min(unknown)}, and takes: {', '.join(_MODALITIES)}")
    images = limits.get("image", DEFAULT_MAX_IMAGES)
    return _count(str(images.get("count", DEFAULT_MAX_IMAGES) if isinstance(images, dict) else images))


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of images")
    return int(text)


def _host(text: str) -> str:
    """Returns the name as a parsed URL has it: in lower case and in ASCII, or an address without brackets."""
    with contextlib.suppress(ValueError):
        return str(ipaddress.ip_address(text.strip("[]")))
    if re.fullmatch(r"[\w-]+(\.[\w-]+)*\.?", text):
        with contextlib.suppress(UnicodeError):
            return text.lower().removesuffix(".").encode("idna").decode()
    raise argparse.ArgumentTypeError(
        f"{text!r} is not a host; name each one, like images.example.com, with no scheme, port or wildcard"
    )
