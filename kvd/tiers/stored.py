"""An object as the disk and remote tiers keep it: a head that describes it, then its bytes in frames."""

import struct
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated

import msgspec
import numpy as np

from kvd.tiers.workers import Steps, side_by_side
from shm.checksum import ALGORITHM, object_checksums, stretch_sums
from shm.headers import GroupInfo, Header

FRAME_BYTES = 4 << 20
MAX_HEAD_BYTES = 8192

_MAGIC = b"kvo1"
_PREFIX = struct.Struct("<4sII")  # magic, the body's length, its CRC-32
_MISMATCH = "it does not match its checksums"


class Damaged(Exception):
    """What a tier holds is not the object that was asked for."""


class BadSource(Exception):
    """The copy in RAM does not match its checksums, so it was not written."""


class Head(msgspec.Struct, frozen=True, array_like=True):
    header: Header
    compressed: bool
    frame_pages: list[Annotated[int, msgspec.Meta(ge=1, le=2048)]] = []  # of compressed frames on disk


def frame_spans(group: GroupInfo) -> list[tuple[int, int]]:
    size_bytes = group.object_bytes
    return [(start, min(start + FRAME_BYTES, size_bytes)) for start in range(0, size_bytes, FRAME_BYTES)]


def head_room_bytes(group: GroupInfo) -> int:
    """A bound on the length of a group's heads. It rests only on fields that the group's tag fixes."""
    names = len(group.namespace.encode()) + len(group.name.encode())
    return 256 + names + 8 * group.parts + 3 * len(frame_spans(group))


def pack_head(header: Header, compressed: bool, frame_pages: Sequence[int] = ()) -> bytes:
    # The model's name is only a label for operators, and may change, so it would spoil `head_room_bytes`.
    header = msgspec.structs.replace(header, group=msgspec.structs.replace(header.group, model=""))
    body = msgspec.msgpack.encode(Head(header, compressed, list(frame_pages)))
    return _PREFIX.pack(_MAGIC, len(body), zlib.crc32(body)) + body


def unpack_head(data: memoryview, key: bytes) -> tuple[Head, int]:
    """The head of the object `key` at the start of `data`, and its length."""
    magic, length, crc = _PREFIX.unpack_from(data) if len(data) >= _PREFIX.size else (b"", 0, 0)
    body = data[:MAX_HEAD_BYTES][_PREFIX.size : _PREFIX.size + length]
    if magic != _MAGIC or len(body) != length or zlib.crc32(body) != crc:
        raise Damaged("its head is damaged")
    try:
        head = msgspec.msgpack.decode(body, type=Head)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise Damaged("its head is malformed") from None
    if head.header.key != key:
        raise Damaged("another object lies in its place")
    return head, _PREFIX.size + length


def window(buffers: Sequence[memoryview], start: int, stop: int) -> list[memoryview]:
    """Bytes `start` to `stop` of the buffers laid end to end, without copying."""
    pieces = []
    for buffer in buffers:
        if stop <= 0:
            break
        if start < len(buffer):
            pieces.append(buffer[max(start, 0) : stop])
        start, stop = start - len(buffer), stop - len(buffer)
    return pieces


def is_intact(header: Header, buffers: Sequence[memoryview]) -> bool:
    group = header.group
    if not _can_check(header):
        return False
    sums = object_checksums(header.key, header.generation, group.parts, window(buffers, 0, group.object_bytes))
    return sums.tobytes() == header.checksums


def verified(head: Head, group: GroupInfo, buffers: Sequence[memoryview]) -> Header:
    """The header of an object that was read into `buffers`, with the generation and checksums that its writer gave."""
    header = msgspec.structs.replace(head.header, group=group)
    if not is_intact(header, buffers):
        raise Damaged(_MISMATCH)
    return header


def read_verified(
    head: Head,
    group: GroupInfo,
    buffers: Sequence[memoryview],
    reads: Iterable[tuple[tuple[int, int], Steps[None]]],
    progressed: Callable[[int], None],
) -> Steps[Header]:
    """Like `verified`, after `reads` have each filled a span of the buffers. One is checked while others are read."""
    header, sums = msgspec.structs.replace(head.header, group=group), []
    if not _can_check(header):
        raise Damaged(_MISMATCH)
    part_bytes = group.object_bytes // group.parts

    def checked(start: int, stop: int, read: Steps[None]) -> Steps[None]:
        yield from read
        pieces = window(buffers, start, min(stop, group.object_bytes))
        sums.append(stretch_sums(header.key, header.generation, group.parts, part_bytes, start, pieces))
        progressed(stop - start)

    yield from side_by_side([checked(*span, read) for span, read in reads])
    if np.sum(sums, axis=0, dtype=np.uint64).tobytes() != header.checksums:
        raise Damaged(_MISMATCH)
    return header


def _can_check(header: Header) -> bool:
    return header.algorithm == ALGORITHM and not header.group.object_bytes % (8 * header.group.parts)
