"""Lossless compression of floating-point data: zstd on split byte planes.

Signs and exponents are predictable and mantissas are noise, so bytes are sorted by their place in a 32-bit word and
each plane is compressed apart, or left as it is. Four planes suit float32, 16-bit and 8-bit values alike, so kvd need
not know which it holds. A frame is the four planes' stored lengths (uint32), then the planes.
"""

import struct
import threading
from typing import Any

import numba
import numpy as np
import zstandard

from kvd.tiers.stored import Damaged

PLANES = 4
_LENGTHS = struct.Struct(f"<{PLANES}I")

_WORTHWHILE = 0.95  # a plane that shrinks less than this is not worth decoding
# All the gain is in entropy coding. Chance matches only slow both directions, so look for as few as zstd allows.
_PARAMETERS = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, window_log=17, hash_log=6, chain_log=6, search_log=1, min_match=7
)
_WORDS = numba.types.Array(numba.uint32, 1, "C")
_PLANE = numba.types.Array(numba.uint8, 1, "C")


@numba.njit(numba.void(_WORDS.copy(readonly=True), *[_PLANE] * PLANES), nogil=True, cache=True)
def _split(words: Any, first: Any, second: Any, third: Any, fourth: Any) -> None:
    for index in range(len(words)):
        word = words[index]
        first[index], second[index], third[index], fourth[index] = word, word >> 8, word >> 16, word >> 24


@numba.njit(numba.void(_WORDS, *[_PLANE.copy(readonly=True)] * PLANES), nogil=True, cache=True)
def _join(words: Any, first: Any, second: Any, third: Any, fourth: Any) -> None:
    for index in range(len(words)):
        words[index] = first[index] | second[index] << 8 | third[index] << 16 | fourth[index] << 24


class _Contexts(threading.local):
    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(compression_params=_PARAMETERS)
        self.decompressor = zstandard.ZstdDecompressor()


_contexts = _Contexts()


def compress(pieces: list[memoryview]) -> list[memoryview]:
    """The pieces of the frame that holds the bytes of `pieces`, each of which is whole 32-bit words."""
    planes = np.empty((PLANES, sum(map(len, pieces)) // PLANES), np.uint8)
    start = 0
    for piece in pieces:
        words = np.frombuffer(piece, np.uint32)
        _split(words, *(plane[start : start + len(words)] for plane in planes))
        start += len(words)
    stored = []
    for plane in planes:
        packed = _contexts.compressor.compress(plane.data)
        stored.append(memoryview(packed) if len(packed) < _WORTHWHILE * len(plane) else plane.data)
    return [memoryview(_LENGTHS.pack(*map(len, stored))), *stored]


def decompress(frame: memoryview, pieces: list[memoryview]) -> None:
    """Fills `pieces` from a frame, which may be followed by padding."""
    plane_bytes = sum(map(len, pieces)) // PLANES
    if len(frame) < _LENGTHS.size:
        raise Damaged("a frame is cut short")
    planes, start = [], _LENGTHS.size
    for length in _LENGTHS.unpack_from(frame):
        stored = frame[start : start + length]
        start += length
        plane = np.frombuffer(stored if length == plane_bytes else _inflate(stored, plane_bytes), np.uint8)
        if len(plane) != plane_bytes:
            raise Damaged("a plane has the wrong length")
        planes.append(plane)
    start = 0
    for piece in pieces:
        words = np.frombuffer(piece, np.uint32)
        _join(words, *(plane[start : start + len(words)] for plane in planes))
        start += len(words)


def _inflate(stored: memoryview, plane_bytes: int) -> bytes:
    try:
        # zstd allocates what the frame declares, so a damaged size must not reach it.
        if zstandard.frame_content_size(stored) != plane_bytes:
            raise Damaged("a plane declares the wrong length")
        return _contexts.decompressor.decompress(stored)
    except zstandard.ZstdError:
        raise Damaged("a plane does not decompress") from None
