"""The format of a drive's index: a label, then one record for each extent of each object.

The index only says where to look. What is found there is checked against its own head and checksums, so a record that
is stale, torn or early costs a miss and nothing else.
"""

import struct
import zlib
from typing import NamedTuple

import numpy as np

from shm.headers import Header

VERSION = 1
RECORD_BYTES = 128
RECORD = np.dtype(
    [
        ("key", "<u8", 2),
        ("parent", "<u8", 2),
        ("tag", "<u8", 2),
        ("generation", "<u8"),
        ("sequence", "<u8"),  # rises with each object written
        ("start", "<i8"),  # this and the next three count pages
        ("pages", "<i4"),
        ("before", "<i4"),  # of the object, in its earlier extents
        ("total", "<i4"),
        ("block", "<i4"),
        ("priority", "u1"),
        ("tenant", "<u8"),
        ("unused", "V27"),
        ("crc", "<u4"),
    ]
)
EMPTY = bytes(RECORD_BYTES)

_FIELDS = struct.Struct("<16s16s16sQQqiiiiBQ27x")  # `RECORD` again, for packing one at a time
_MAGIC = b"kvd disk"
_LABEL = struct.Struct(f"<8sI{RECORD_BYTES - 16}x")


class UnknownVersion(Exception):
    pass


class Contents(NamedTuple):
    """The whole objects in an index."""

    records: np.ndarray  # by slot; slot 0 is the label
    slots: np.ndarray  # of those objects, in the order of writing and within an object in order
    discarded: np.ndarray  # slots that hold anything else


def seal(record: bytes, slot: int) -> bytes:
    """Sets the CRC. It starts from the slot's number, so that a record in the wrong place is not believed."""
    body = record[: RECORD_BYTES - 4]
    return body + struct.pack("<I", zlib.crc32(body, slot))


def record(slot: int, header: Header, sequence: int, start: int, pages: int, before: int, total: int) -> bytes:
    identity = header.key, header.parent, header.group.tag, header.generation
    place = start, pages, before, total
    return seal(_FIELDS.pack(*identity, sequence, *place, header.block, header.priority, header.tenant), slot)


def label(version: int = VERSION) -> bytes:
    return seal(_LABEL.pack(_MAGIC, version), 0)


def parse(data: bytes, data_pages: int) -> Contents:
    """Accepts any bytes. Objects that are incomplete, overlap another or reach past `data_pages` are left out."""
    first = data[:RECORD_BYTES]
    if first.startswith(_MAGIC) and seal(first, 0) == first and first != label():
        raise UnknownVersion(_LABEL.unpack_from(first)[1])
    records = np.frombuffer(data, RECORD, len(data) // RECORD_BYTES)
    written = np.flatnonzero(records.view(np.uint64).reshape(-1, RECORD_BYTES // 8)[1:].any(axis=1)) + 1
    crcs = (zlib.crc32(data[slot * RECORD_BYTES : (slot + 1) * RECORD_BYTES - 4], slot) for slot in map(int, written))
    slots = written[np.fromiter(crcs, np.uint32, len(written)) == records["crc"][written]]

    start, pages = records["start"][slots], records["pages"][slots].astype(np.int64)
    sane = (start >= 0) & (pages > 0) & (start <= data_pages - pages) & (records["sequence"][slots] < 1 << 62)
    slots = slots[sane & (records["block"][slots] >= 0) & (records["priority"][slots] <= 1)]
    slots = _whole(records, _apart(records, slots))
    return Contents(records, slots, np.setdiff1d(written, slots, assume_unique=True))


def _apart(records: np.ndarray, slots: np.ndarray) -> np.ndarray:
    """Drops both sides of an overlap. Only a power cut makes one, and never with an object that was flushed."""
    slots = slots[np.argsort(records["start"][slots], kind="stable")]
    start = records["start"][slots]
    stop = start + records["pages"][slots]
    overlaps = np.zeros(len(slots), bool)
    overlaps[1:] = start[1:] < np.maximum.accumulate(stop)[:-1]
    overlaps[:-1] |= stop[:-1] > start[1:]
    return slots[~overlaps]


def _whole(records: np.ndarray, slots: np.ndarray) -> np.ndarray:
    """Keeps, in order, the objects whose extents follow each other from their first page to their last."""
    if not len(slots):
        return slots
    slots = slots[np.lexsort((records["before"][slots], records["sequence"][slots]))]
    sequence, before = records["sequence"][slots], records["before"][slots].astype(np.int64)
    after = before + records["pages"][slots]
    first = np.append(True, sequence[1:] != sequence[:-1])
    last = np.roll(first, -1)
    fits = (before == np.where(first, 0, np.roll(after, 1))) & (~last | (after == records["total"][slots]))
    return slots[np.logical_and.reduceat(fits, np.flatnonzero(first))[np.cumsum(first) - 1]]
