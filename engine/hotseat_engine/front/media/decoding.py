"""Decodes an image's file into what a viewer shows: upright, in RGB, and on white where it is transparent."""

import contextlib
import io
import warnings
from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from hotseat_engine.config.media_flags import MAX_IMAGE_PIXELS
from hotseat_engine.front.media.urls import BadImage

# Pillow has dozens of other decoders, some of which run programs. None of them sees a client's bytes.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_BAND_PIXELS = 2**20
_TOO_LARGE = f"the image has more than {MAX_IMAGE_PIXELS:,} pixels; scale it down"

# Pillow warns of damaged metadata, and of sizes that are refused here. A client's file must not fill the log.
warnings.filterwarnings("ignore", module=r"PIL\.")
# glibc returns blocks of over 32Mi to the system when they are freed, and may keep smaller ones.
Image.core.set_block_size(64 * 2**20)  # type: ignore[attr-defined]


def size_of(data: bytes) -> tuple[int, int]:
    """The width and the height before any rotation. It reads only the header."""
    with _explained():
        return _opened(data).size


def decoded(data: bytes) -> Image.Image:
    """An animation gives its first frame."""
    with _explained():
        image = _opened(data)
        image.load()
        # Viewers ignore EXIF data that they cannot read.
        with contextlib.suppress(Exception):
            ImageOps.exif_transpose(image, in_place=True)
        if image.mode == "RGB" and not image.has_transparency_data:
            return image
        # Some conversions hold the GIL, and each makes a copy, so they take a band of rows at a time.
        shown, rows = Image.new("RGB", image.size, None), max(_BAND_PIXELS // image.width, 1)
        for top in range(0, image.height, rows):
            band = image.crop((0, top, image.width, min(top + rows, image.height)))
            shown.paste(_in_rgb(band), (0, top))
        return shown


def _opened(data: bytes) -> Image.Image:
    image = Image.open(io.BytesIO(data), formats=_FORMATS)
    if image.width * image.height > MAX_IMAGE_PIXELS:
        raise BadImage(_TOO_LARGE)
    return image


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "I;16":
        image = _in_8_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion of 16-bit grey clips at 255, which makes nearly all of a picture white."""
    levels = np.asarray(image)
    grey = (levels >> 8).astype(np.uint8)
    if (transparent := image.info.get("transparency")) is not None:
        grey[levels == transparent] = 255
    return Image.fromarray(grey)


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (BadImage, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise BadImage(_TOO_LARGE) from None
    except UnidentifiedImageError:
        raise BadImage("it is not a PNG, JPEG, WebP or GIF image, or its header is damaged") from None
    except Exception as error:
        # Pillow's decoders raise errors of many classes.
        raise BadImage(f"the image is damaged: {error}") from None
