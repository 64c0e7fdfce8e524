"""An image's file gives what a viewer shows of it, however it was saved, or else a message."""

import base64
import io
import random
import struct
import threading
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from inferd.images import decoding
from inferd.images.processing import GemmaProcessing
from inferd.images.sent import SentImage
from inferd.text.effort import Abandoned, effort
from inferd.text.errors import InputError
from tests.support.serving.pictures import picture, saved

pytestmark = pytest.mark.filterwarnings("ignore:::PIL.*")

PROCESSING = GemmaProcessing(token_ids=(0, 1, 2), patch_pixels=16, merge=3, background=(255, 0, 128))
COLOURS, GREYS = picture(0), picture(0).convert("L")


def seen(file):
    height, width, _ = decoding.read_header(file, "here")
    rgb = decoding.resized_rgb(file, "here", height, width, PROCESSING)
    return np.frombuffer(rgb, np.uint8).reshape(height, width, 3).astype(int)


def difference(file, wanted):
    return np.abs(seen(file) - np.asarray(wanted.convert("RGB"))).mean()


def wide_greys(order):
    return Image.fromarray((np.asarray(GREYS, np.uint16) * 257).astype(f"{order}u2"))


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png(width, height, depth, colour_type, rows):
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0))
    data = zlib.compress(b"".join(b"\0" + row for row in rows))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", data) + chunk(b"IEND", b"")


def test_every_format_and_mode_gives_the_same_pixels():
    frames = {"save_all": True, "append_images": [picture(1)]}
    wide_colours = [row.astype(">u2").tobytes() for row in np.asarray(COLOURS, np.uint16) * 257]
    for file in [
        *(saved(COLOURS, format) for format in ("PNG", "BMP", "TIFF", "GIF")),
        *(saved(COLOURS, format, lossless=True, **frames) for format in ("PNG", "GIF", "WEBP", "TIFF")),
        *(saved(COLOURS.quantize(), "PNG"), saved(COLOURS.convert("RGBA")), saved(COLOURS.convert("CMYK"), "TIFF")),
        *(png(80, 48, 16, 2, wide_colours), saved(COLOURS) + b"what a phone appends"),
    ]:
        assert difference(file, COLOURS) == 0
    for file in [saved(GREYS), saved(GREYS.convert("LA")), saved(wide_greys("<")), saved(wide_greys(">"), "TIFF")]:
        assert difference(file, GREYS) == 0
    assert difference(saved(GREYS.convert("1")), GREYS.convert("1")) == 0
    best = {"quality": 100, "subsampling": 0}
    for file in [
        *(saved(COLOURS.convert(mode), "JPEG", **best) for mode in ("RGB", "CMYK")),
        *(saved(COLOURS, "JPEG", progressive=True, **best), saved(COLOURS, "MPO", **best, **frames)),
        saved(COLOURS, "AVIF", quality=100, subsampling="4:4:4"),
    ]:
        assert difference(file, COLOURS) < 1


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_a_photo_is_turned_as_its_exif_says(format):
    for orientation in range(10):
        (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
        wanted = ImageOps.exif_transpose(Image.open(io.BytesIO(saved(COLOURS, exif=exif))))
        assert wanted.size == ((48, 80) if 5 <= orientation <= 8 else (80, 48))
        best = {"JPEG": {"quality": 100, "subsampling": 0}, "AVIF": {"quality": 100, "subsampling": "4:4:4"}}
        assert difference(saved(COLOURS, format, exif=exif, **best.get(format, {"lossless": True})), wanted) < 1


def test_broken_exif_is_passed_over():
    assert difference(saved(COLOURS, exif=b"Exif\0\0MM\0*\xff\xff\xff\xff"), COLOURS) == 0


def test_the_background_shows_where_an_image_is_transparent():
    two = Image.frombytes("L", (2, 1), bytes([0, 9]))
    palette = two.convert("P")
    for file in [
        saved(Image.frombytes("RGBA", (2, 1), bytes([1, 2, 3, 0, 9, 9, 9, 255]))),
        saved(Image.frombytes("LA", (2, 1), bytes([7, 0, 9, 255]))),
        *(saved(two, transparency=0), saved(palette, transparency=0), saved(palette, "GIF", transparency=0)),
        saved(two.convert("RGB"), transparency=(0, 0, 0)),
        saved(Image.fromarray(np.array([[9 * 256, 9 * 257]], np.uint16)), transparency=9 * 256),
    ]:
        assert seen(file).tolist() == [[[255, 0, 128], [9, 9, 9]]]
    assert seen(saved(Image.new("RGBA", (1, 1), (0, 0, 0, 128)))).tolist() == [[[127, 0, 64]]]


def test_base64_may_be_written_in_any_usual_way():
    for size in (0, 1, 2, 3, 400_000):
        file = random.Random(size).randbytes(size)
        lines = base64.encodebytes(file)
        for text in (
            base64.b64encode(file),
            base64.urlsafe_b64encode(file).rstrip(b"="),
            lines.replace(b"\n", b"\r\n"),
        ):
            assert SentImage.of_url(f"DATA:text/plain;charset=x;Base64,{text.decode()}", "").file() == file


def test_a_damaged_file_gives_pixels_or_a_message():
    rng, refused = random.Random(0), 0
    for format in decoding.FORMATS:
        whole = saved(COLOURS, format)
        for _ in range(40):
            file = bytearray(whole[: rng.choice([len(whole), rng.randrange(1, len(whole))])])
            file[rng.randrange(min(len(file), 200))] = rng.randrange(256)
            try:
                assert len(decoding.resized_rgb(bytes(file), "here", 4, 5, PROCESSING)) == 60
            except InputError as error:
                assert error.field == "here" and error.code in ("invalid_image", "image_too_large")
                refused += 1
    assert refused > 100


def test_a_small_file_cannot_ask_for_much_memory_or_time(monkeypatch):
    gif = saved(COLOURS, "GIF")
    frame = gif.index(b",\0\0\0\0P\0")
    with_huge_frame = gif[: frame + 5] + b"\xff" * 4 + gif[frame + 9 :]
    for bomb in [png(8193, 8192, 8, 6, []), png(1 << 30, 1 << 30, 1, 0, []), with_huge_frame]:
        with pytest.raises(InputError, match="at most 67108864 pixels"):
            decoding.read_header(bomb, "here")
    assert decoding.read_header(png(8192, 8192, 8, 6, []), "here") == (8192, 8192, 1 << 26)
    assert decoding.read_header(saved(COLOURS, "TIFF"), "here") == (48, 80, 1 << 26)

    jpeg = saved(COLOURS, "JPEG", progressive=True)
    with pytest.raises(InputError, match="over 500 scans"):
        seen(jpeg[:-2] + jpeg[jpeg.rindex(b"\xff\xda") : -2] * 500 + jpeg[-2:])

    padded = saved(COLOURS)[:33] + chunk(b"tEXt", b"a\0") * 20_000 + saved(COLOURS)[33:]
    assert decoding.read_header(padded, "here") == (48, 80, 48 * 80)
    monkeypatch.setattr(decoding, "HEADER_CPU_S", 1e-3)
    with pytest.raises(InputError, match=r"takes over 0\.001 s"):
        decoding.read_header(padded, "here")


def test_decoding_stops_for_a_client_that_has_left():
    (left := threading.Event()).set()
    with effort(left), pytest.raises(Abandoned):
        seen(saved(COLOURS))


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (b"<svg xmlns='http://www.w3.org/2000/svg'/>", "none of the formats PNG, JPEG"),
        (saved(COLOURS, "EPS"), "none of the formats"),
        (saved(GREYS.convert("F"), "TIFF"), "nothing says what is white"),
        (saved(COLOURS, "JPEG")[:-100], "truncated"),
    ],
    ids=["svg", "eps", "floats", "cut off"],
)
def test_what_cannot_be_shown_is_refused_with_its_cause(file, cause):
    with pytest.raises(InputError, match=cause):
        seen(file)
