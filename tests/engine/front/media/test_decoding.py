"""Pictures and data URLs as people have them."""

import base64
import struct
import zlib
from urllib.parse import quote

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from transformers.image_transforms import convert_to_rgb

from hotseat_engine.config.media_flags import MAX_IMAGE_BYTES
from hotseat_engine.front.media.decoding import decoded, size_of
from hotseat_engine.front.media.urls import BadImage, data_of
from tests.engine.front.media.pictures import file_of

# pytest undoes the product's own filter.
pytestmark = pytest.mark.filterwarnings(
    "ignore:::PIL.TiffImagePlugin", "ignore:::PIL.JpegImagePlugin", "ignore:::PIL.Image"
)

RED, GREEN, BLUE, WHITE = (255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 255)
Turn = Image.Transpose


def quarters(*colours, dtype=np.uint8):
    return np.array(colours, dtype).reshape(2, 2, -1).repeat(16, 0).repeat(32, 1).squeeze()


FLAG = Image.fromarray(quarters(RED, GREEN, BLUE, WHITE))
# Its last quarter is black, and transparent.
CUT_OUT = Image.fromarray(quarters((*RED, 255), (*GREEN, 255), (*BLUE, 255), (0, 0, 0, 0)))
GREYS = Image.fromarray(quarters(0, 85, 170, 255))


def with_palette():
    image = Image.fromarray(quarters(0, 1, 2, 3)).convert("P")
    image.putpalette([*RED, *GREEN, *BLUE, 0, 0, 0])
    return image


def shows(file, expected):
    image = decoded(file)
    assert (image.mode, image.size) == ("RGB", expected.size)
    # Lossy formats blur the edges between the quarters.
    difference = np.asarray(image, int) - np.asarray(expected.convert("RGB"), int)
    return np.abs(difference[8::16, 16::32]).max() <= 6


SAME_AS_THE_FLAG = {
    "PNG": (FLAG, "PNG", {}),
    "JPEG": (FLAG, "JPEG", {"quality": 95}),
    "progressive JPEG": (FLAG, "JPEG", {"quality": 95, "progressive": True}),
    "CMYK JPEG": (FLAG.convert("CMYK"), "JPEG", {"quality": 95}),
    "a phone's JPEG with a second picture": (
        FLAG,
        "MPO",
        {"save_all": True, "append_images": [FLAG.rotate(180)]},
    ),
    "JPEG with unreadable EXIF": (FLAG, "JPEG", {"quality": 95, "exif": b"Exif\0\0II*\0\xff\xff\0\0"}),
    "PNG with unreadable EXIF": (FLAG, "PNG", {"exif": b"Exif\0\0not a TIFF header"}),
    "WebP": (FLAG, "WEBP", {"quality": 95}),
    "GIF": (FLAG, "GIF", {}),
    "PNG with alpha": (CUT_OUT, "PNG", {}),
    "WebP with alpha": (CUT_OUT, "WEBP", {"lossless": True}),
    "PNG with a transparent colour": (CUT_OUT.convert("RGB"), "PNG", {"transparency": (0, 0, 0)}),
    "PNG with a palette": (with_palette(), "PNG", {"transparency": 3}),
    "GIF with a transparent colour": (with_palette(), "GIF", {"transparency": 3}),
    **{
        f"animated {format}": (FLAG, format, {"save_all": True, "append_images": [FLAG.rotate(180)]})
        for format in ("GIF", "PNG", "WEBP")
    },
}


@pytest.mark.parametrize("name", SAME_AS_THE_FLAG)
def test_a_picture_looks_the_same_in_every_form(name):
    image, format, options = SAME_AS_THE_FLAG[name]
    assert shows(file_of(image, format, **options), FLAG)


def test_a_picture_of_several_bands_is_put_on_white_just_as_transformers_does():
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (1100, 1000, 4), np.uint8))
    expected = convert_to_rgb(image, return_numpy=True)
    assert np.array_equal(decoded(file_of(image, compress_level=0)), expected)


def test_grey_keeps_its_levels_in_8_bits_in_16_and_with_alpha():
    deep = Image.fromarray(quarters(0, 85 * 257, 170 * 257, 65535, dtype=np.uint16))
    hidden = Image.fromarray(quarters(0, 85 * 257, 170 * 257, 1, dtype=np.uint16))
    veiled = Image.fromarray(quarters((0, 255), (0, 170), (0, 85), (0, 0)))
    files = [file_of(GREYS), file_of(GREYS, "JPEG"), file_of(deep), file_of(hidden, transparency=1)]
    assert all(shows(file, GREYS) for file in [*files, file_of(veiled)])


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_a_photo_is_turned_upright(format):
    stored_as = [Turn.FLIP_LEFT_RIGHT, Turn.ROTATE_180, Turn.FLIP_TOP_BOTTOM, Turn.TRANSPOSE]
    for orientation, turn in enumerate([*stored_as, Turn.ROTATE_90, Turn.TRANSVERSE, Turn.ROTATE_270], 2):
        exif = Image.Exif()
        exif[0x0112] = orientation
        assert shows(file_of(FLAG.transpose(turn), format, exif=exif, quality=95), FLAG), orientation


@pytest.mark.parametrize("side", [8193, 12_000, 60_000])
def test_a_small_file_of_too_many_pixels_is_refused_by_its_header(side):
    file = bytearray(file_of(FLAG))
    file[16:24] = struct.pack(">II", side, side)
    file[29:33] = struct.pack(">I", zlib.crc32(file[12:29]))
    with pytest.raises(BadImage, match="more than 67,108,864 pixels"):
        size_of(bytes(file))


def test_other_files_and_cut_ones_are_refused():
    for file in (b"", b"<svg/>", b"%PDF-1.7", file_of(FLAG, "TIFF"), file_of(FLAG, "EPS")):
        with pytest.raises(BadImage, match="not a PNG, JPEG, WebP or GIF"):
            decoded(file)
    noise = Image.effect_noise((64, 64), 50)
    for whole in (file_of(noise, format) for format in ("PNG", "JPEG", "WEBP", "GIF")):
        with pytest.raises(BadImage, match="damaged"):
            decoded(whole[: len(whole) * 3 // 4])


@settings(max_examples=60)
@given(
    st.sampled_from(list(SAME_AS_THE_FLAG.values())), st.integers(0, 2**16), st.binary(min_size=1, max_size=1)
)
def test_a_damaged_file_gives_a_picture_or_a_refusal(form, at, byte):
    file = file_of(form[0], form[1], **form[2])
    at %= len(file)
    try:
        outcome = decoded(file[:at] + byte + file[at + 1 :]).mode
    except BadImage:
        outcome = "refused"
    assert outcome in ("RGB", "refused")


def test_a_data_url_may_be_written_in_many_ways():
    file = bytes(range(256))
    digits = base64.b64encode(file).decode()
    urls = [
        f"data:image/png;base64,{digits}",
        f" DATA:IMAGE/JPG; BASE64, {digits}\n",
        f"data:;base64,{digits.rstrip('=')}",
        f"data:application/octet-stream;charset=utf-8;base64,{base64.urlsafe_b64encode(file).decode()}",
        f"data:image/png;name=a.png;base64,{base64.encodebytes(file).decode()}".replace("\n", "\r\n"),
        f"data:image/png;base64,{quote(digits, safe='')}",
        f"data:image/png,{quote(file)}",
    ]
    assert list(map(data_of, urls)) == [file] * len(urls)


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("data:image/png;base64,b'AAAA'", "base64 is not valid"),
        ("data:image/png;base64,AAAAé", "base64 is not valid"),
        ("data:video/mp4;base64,AAAA", "video and sound"),
        pytest.param("data:," + "%" * 2**22, "use plain base64", id="escapes"),
        ("iVBORw0KGgo", "must be a data: URL"),
        ("", "must be a data: URL"),
    ],
)
def test_a_wrong_url_is_told_why(url, words):
    with pytest.raises(BadImage, match=words):
        data_of(url)


def test_a_file_may_have_the_stated_size_and_no_more():
    assert len(data_of("data:," + "a" * MAX_IMAGE_BYTES)) == MAX_IMAGE_BYTES
    with pytest.raises(BadImage, match="larger than 20Mi"):
        data_of("data:," + "a" * (MAX_IMAGE_BYTES + 1))
