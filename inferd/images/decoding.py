"""From an image's file to what a viewer would show of it: upright, in RGB, and its first frame if it has several."""

import contextlib
import io
import time
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image

from inferd.images.processing import MAX_PIXELS, Processing
from inferd.text.effort import Abandoned, current_effort
from inferd.text.errors import InputError

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
"""Pillow reads many more, some of them by running other programs."""
HEADER_CPU_S = 1.0
DECODING_CPU_S = 10.0
MAX_JPEG_SCANS = 500
"""Each is a pass over the whole image, however few bytes it has. Encoders write about ten."""
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""By EXIF's orientation. From 5 on, they swap the sides."""

# Pillow refuses twice this number wherever it is about to allocate, as for a frame that is larger than its image.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2
warnings.filterwarnings("ignore", module=r"PIL\.")  # They are about clients' files, and would fill the log.


class Header(NamedTuple):
    """The sides are those of the upright image."""

    height: int
    width: int
    weight_pixels: int
    """Decoding may cost as much as for so many."""


def read_header(file: bytes, place: str) -> Header:
    with _opened(file, place, HEADER_CPU_S) as image:
        height, width = (image.width, image.height) if _orientation(image) >= 5 else (image.height, image.width)
        # A TIFF's tiles and an AVIF's frames may be far larger than the image that they are cut down to.
        return Header(height, width, MAX_PIXELS if image.format in ("TIFF", "AVIF") else height * width)


def resized_rgb(file: bytes, place: str, height: int, width: int, processing: Processing) -> bytes:
    with _opened(file, place, DECODING_CPU_S) as image:
        if image.format in ("JPEG", "MPO") and file.count(b"\xff\xda") > MAX_JPEG_SCANS:
            raise ValueError(f"it has over {MAX_JPEG_SCANS} scans")
        turn = _TURNS.get(_orientation(image))
        shown = _in_rgb(image, processing.background)
        if turn is not None:
            shown = shown.transpose(turn)
        return shown.resize((width, height), processing.resample).tobytes()


class _Watched(io.BytesIO):
    """Pillow reads a file piece by piece, so this is where it can be stopped."""

    def __init__(self, file: bytes, cpu_s: float) -> None:
        super().__init__(file)
        self._effort, self._cpu_s, self._began_s = current_effort(), cpu_s, time.thread_time()

    def read(self, size: int | None = -1) -> bytes:
        self._effort.check()
        if time.thread_time() - self._began_s > self._cpu_s:
            raise TimeoutError(f"reading it takes over {self._cpu_s:g} s")
        return super().read(size)


@contextlib.contextmanager
def _opened(file: bytes, place: str, cpu_s: float) -> Iterator[Image.Image]:
    try:
        with Image.open(_Watched(file, cpu_s), formats=FORMATS) as image:
            yield image
    except Abandoned:
        raise
    except Image.DecompressionBombError:
        raise InputError(place, f"an image may have at most {MAX_PIXELS} pixels", "image_too_large") from None
    except Image.UnidentifiedImageError:
        problem = f"the image is broken, or in none of the formats {', '.join(FORMATS)}"
        raise InputError(place, problem, "invalid_image") from None
    except Exception as error:  # Pillow's readers fail in all of Python's ways.
        cause = str(error)[:200] or type(error).__name__
        raise InputError(place, f"the image cannot be decoded: {cause}", "invalid_image") from None


def _orientation(image: Image.Image) -> int:
    """Call it before the pixels are loaded. Like browsers, it passes over EXIF that is broken or follows them."""
    if image.format == "TIFF":  # Its reader turns the image itself.
        return 1
    try:
        # PNG's own method would decode the whole image, in search of a later chunk.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except Exception:
        return 1
    return int(orientation) if orientation in _TURNS else 1


def _in_rgb(image: Image.Image, background: tuple[int, int, int]) -> Image.Image:
    image.load()
    if image.mode in ("I", "F"):
        raise ValueError("its samples are signed, floats or 32 bits wide, so nothing says what is white")
    if image.mode.startswith("I;16"):  # Pillow's conversion would clip these, and so make nearly all white.
        samples, clear = np.asarray(image), image.info.get("transparency")
        image = Image.fromarray((samples >> 8).astype(np.uint8))
        if clear is not None:
            image.putalpha(Image.fromarray(samples != clear))
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    front = image if image.mode == "RGBA" else image.convert("RGBA")
    flat = Image.new("RGB", image.size, background)
    flat.paste(front, mask=front)
    return flat
