"""An image as a request holds it: its file in base64, or an address."""

import binascii
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from inferd.text.errors import InputError

MAX_FILE_BYTES = 32 << 20
MAX_IMAGES_BYTES = 64 << 20
"""Of a body with images, and of all that is fetched for one request."""
MAX_ADDRESS_CHARS = 8192
_SLICE_CHARS = 256 << 10
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


@dataclass(frozen=True)
class SentImage:
    """A chat sends its old images with every turn, so the text is never copied whole, and seldom decoded."""

    place: str
    """Where it lies in the request."""
    text: str
    base64_start: int | None
    """Where the file begins in the text. None if that is an address."""

    @classmethod
    def of_url(cls, url: str, place: str) -> Self:
        """A data URL's media type is ignored, since it is often wrong. The file itself says what it is."""
        if url[:5].lower() != "data:":
            if len(url) > MAX_ADDRESS_CHARS or ":" not in url[:16]:
                problem = f"an image is a URL such as data:image/png;base64,... or an address of {MAX_ADDRESS_CHARS}"
                raise InputError(place, f"{problem} characters at most")
            return cls(place, url, None)
        head, comma, _ = url[:256].partition(",")
        if not (comma and head.lower().endswith(";base64")):
            raise InputError(place, "a data URL must have the form data:image/png;base64,...")
        return cls(place, url, len(head) + 1)

    def text_digest(self) -> bytes:
        digest = hashlib.sha256()
        for piece in self._slices():
            digest.update(piece)
        return digest.digest()

    def file(self) -> bytes:
        """Takes either alphabet, with or without padding and line breaks."""
        pieces, rest = [], b""
        try:
            for piece in self._slices():
                rest += piece.translate(_URL_SAFE, b" \t\r\n=")
                whole = len(rest) - len(rest) % 4
                pieces.append(binascii.a2b_base64(rest[:whole], strict_mode=True))
                rest = rest[whole:]
            pieces.append(binascii.a2b_base64(rest + b"=" * (-len(rest) % 4), strict_mode=True))
        except binascii.Error:
            raise InputError(self.place, "the image's data is not base64, or is cut off", "invalid_image") from None
        if sum(map(len, pieces)) > MAX_FILE_BYTES:
            raise file_too_large(self.place)
        return b"".join(pieces)

    def _slices(self) -> Iterator[bytes]:
        """Other threads get their turns between them."""
        assert self.base64_start is not None
        for start in range(self.base64_start, len(self.text), _SLICE_CHARS):
            yield self.text[start : start + _SLICE_CHARS].encode()


def file_too_large(place: str) -> InputError:
    return InputError(place, f"an image's file may have at most {MAX_FILE_BYTES >> 20} MiB", "image_too_large")
