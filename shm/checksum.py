"""The checksum of an object's parts, on the CPU. `kvd/client/copying/copy.cu` computes the same on the GPU.

A part is read as little-endian 64-bit words. With `seed` derived from the object's key and generation and the
part's index and length, the checksum is, modulo 2**64,

    seed + sum(mix(word[i] ^ (seed + i * STEP)))

Because it is a sum, a part can be processed in any number of pieces and in any order. Because every word is fully
mixed with its position first, moved, swapped and zeroed words change it even in constant data. It is not a MAC.
"""

from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import intrinsic

ALGORITHM = 1
"""The number by which stored headers name this checksum."""

WORD_BYTES = 8
STEP = np.uint64(0x9E3779B97F4A7C15)
MULTIPLIER = np.uint64(0xD6E8FEB86659FD93)
_HALF, _ONE = np.uint64(32), np.uint64(1)


@intrinsic
def _word_pointer(_context: Any, _address: Any) -> Any:
    pointer = types.CPointer(types.uint64)

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer))

    return pointer(types.int64), generate


@numba.njit(inline="always")
def _mix(word: Any) -> Any:
    """A bijection, so one changed word always shows.

    With a constant in place of the second, quadratic factor, two flipped sign bits in each of two words would cancel
    out one time in 2**22.
    """
    word = (word ^ (word >> _HALF)) * MULTIPLIER
    word ^= word >> _HALF
    word *= word + word + _ONE
    return word ^ (word >> _HALF)


@numba.njit("uint64(uint64, uint64, uint64, int64, int64)", nogil=True, cache=True)
def part_seed(key_low: Any, key_high: Any, generation: Any, part: int, part_bytes: int) -> Any:
    """The seed of one part; `key_low` and `key_high` are the two little-endian words of the object's key."""
    seed = STEP
    for field in (key_low, key_high, generation, np.uint64(part), np.uint64(part_bytes)):
        seed = _mix(seed ^ field) + STEP
    return seed


@numba.njit("uint64(int64, int64, uint64, int64)", nogil=True, cache=True)
def sum_range(address: int, size_bytes: int, seed: Any, offset_bytes: int) -> Any:
    """What the memory at `address` adds to a checksum when it lies `offset_bytes` into the part."""
    words = _word_pointer(address)
    position = seed + np.uint64(offset_bytes // WORD_BYTES) * STEP
    total = np.uint64(0)
    for index in range(size_bytes // WORD_BYTES):
        total += _mix(words[index] ^ position)
        position += STEP
    return total


@numba.njit("uint64(int64, int64, int64, uint64, int64)", nogil=True, cache=True)
def copy_range(target: int, source: int, size_bytes: int, seed: Any, offset_bytes: int) -> Any:
    """`sum_range` of the source, which is copied in the same pass: the sum describes exactly what was written."""
    targets = _word_pointer(target)
    sources = _word_pointer(source)
    position = seed + np.uint64(offset_bytes // WORD_BYTES) * STEP
    total = np.uint64(0)
    for index in range(size_bytes // WORD_BYTES):
        word = sources[index]
        targets[index] = word
        total += _mix(word ^ position)
        position += STEP
    return total


@numba.njit("uint64[::1](uint64, uint64, uint64, int64, int64, int64[:, ::1], int64[:, ::1])", nogil=True, cache=True)
def _walk(key_low: Any, key_high: Any, generation: Any, parts: int, part_bytes: int, sources: Any, targets: Any) -> Any:
    sums = np.empty(parts, np.uint64)
    source = target = source_used = target_used = 0
    for part in range(parts):
        seed = part_seed(key_low, key_high, generation, part, part_bytes)
        sums[part] = seed
        done = 0
        while done < part_bytes:
            address = sources[source, 0] + source_used
            size = min(part_bytes - done, sources[source, 1] - source_used)
            if len(targets):
                size = min(size, targets[target, 1] - target_used)
                sums[part] += copy_range(targets[target, 0] + target_used, address, size, seed, done)
                target_used += size
                if target_used == targets[target, 1]:
                    target, target_used = target + 1, 0
            else:
                sums[part] += sum_range(address, size, seed, done)
            done += size
            source_used += size
            if source_used == sources[source, 1]:
                source, source_used = source + 1, 0
    return sums


def _spans(buffers: Sequence[Any], *, writable: bool) -> np.ndarray:
    views = [np.frombuffer(buffer, np.uint8) for buffer in buffers]
    if any(view.size % WORD_BYTES for view in views):
        raise ValueError(f"every piece of an object must be a multiple of {WORD_BYTES} bytes long")
    if writable and not all(view.flags.writeable for view in views):
        raise ValueError("cannot copy an object into read-only memory")
    return np.array([(view.ctypes.data, view.size) for view in views], np.int64).reshape(-1, 2)


def stretch_sums(
    key: bytes, generation: int, parts: int, part_bytes: int, start: int, pieces: Sequence[Any]
) -> np.ndarray:
    """What a stretch of an object, from its byte `start` on, adds to each part's checksum.

    A part's seed counts with its first byte, so the sums of all stretches add up to `object_checksums`.
    """
    sums = np.zeros(parts, np.uint64)
    key_low, key_high = np.frombuffer(key, "<u8")
    for address, size_bytes in _spans(pieces, writable=False).tolist():
        while size_bytes:
            part, offset_bytes = divmod(start, part_bytes)
            length = min(size_bytes, part_bytes - offset_bytes)
            seed = np.uint64(part_seed(key_low, key_high, np.uint64(generation), part, part_bytes))
            total = sum_range(address, length, seed, offset_bytes) + (0 if offset_bytes else int(seed))
            sums[part] = (int(sums[part]) + total) % 2**64
            address, size_bytes, start = address + length, size_bytes - length, start + length
    return sums


def object_checksums(
    key: bytes, generation: int, parts: int, pieces: Sequence[Any], copy_to: Sequence[Any] = ()
) -> np.ndarray:
    """The uint64 checksum of each of an object's equal parts, computed without the GIL.

    `pieces` are contiguous buffers that hold the object in order, cut anywhere between words. If `copy_to` names
    buffers of the same total size, the object is copied into them in the same pass.
    """
    sources = _spans(pieces, writable=False)
    targets = _spans(copy_to, writable=True)
    size_bytes = int(sources[:, 1].sum())
    if parts < 1 or size_bytes % (parts * WORD_BYTES):
        raise ValueError(f"{size_bytes} bytes are not {parts} equal parts of whole words")
    if len(targets) and targets[:, 1].sum() != size_bytes:
        raise ValueError(f"cannot copy {size_bytes} bytes into {targets[:, 1].sum()}")
    key_low, key_high = np.frombuffer(key, "<u8")
    return _walk(key_low, key_high, np.uint64(generation), parts, size_bytes // parts, sources, targets)
