"""Writes and reads one object at its extents on a drive. These run on worker threads."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from kvd.tiers import planes, stored
from kvd.tiers.disk.files import DriveFiles
from kvd.tiers.stored import BadSource, Damaged, window
from kvd.tiers.workers import SIDE_BY_SIDE, Steps, side_by_side
from shm.headers import PAGE_BYTES, GroupInfo, Header

_STEP_BYTES = 8 << 20
_LARGE_BYTES = 2 * _STEP_BYTES
"""From this size on an object is moved by several threads: a drive is far from its speed with one request at a time."""


class Place(NamedTuple):
    files: DriveFiles
    extents: list[tuple[int, int]]  # start and length, in pages

    @property
    def pages(self) -> int:
        return sum(pages for _, pages in self.extents)


def page_buffer(pages: int) -> memoryview:
    """Uninitialised memory that is aligned for direct I/O."""
    memory = np.empty((pages + 1) * PAGE_BYTES, np.uint8)
    return memory[-memory.ctypes.data % PAGE_BYTES :][: pages * PAGE_BYTES].data


def stored_pages(group: GroupInfo, frames: Sequence[memoryview] | None) -> int:
    return _head_pages(group) + (group.pages if frames is None else sum(map(len, frames)) // PAGE_BYTES)


def compress(header: Header, buffers: Sequence[memoryview]) -> Steps[list[memoryview] | None]:
    """The object's frames in whole pages, or None if they would save no page."""
    if not stored.is_intact(header, buffers):
        raise BadSource
    frames = []
    for start, stop in stored.frame_spans(header.group):
        pieces = planes.compress(window(buffers, start, stop))
        frames.append(_padded(pieces, -(-sum(map(len, pieces)) // PAGE_BYTES)))
        yield
    return frames if stored_pages(header.group, frames) < stored_pages(header.group, None) else None


def write(
    place: Place, limit_pages: int, header: Header, buffers: Sequence[memoryview], frames: Sequence[memoryview] | None
) -> Steps[None]:
    if frames is None and not stored.is_intact(header, buffers):
        raise BadSource
    place.files.grow(max(start + pages for start, pages in place.extents) * PAGE_BYTES, limit_pages * PAGE_BYTES)
    packed = stored.pack_head(header, frames is not None, [len(frame) // PAGE_BYTES for frame in frames or []])
    head = _padded([memoryview(packed)], _head_pages(header.group))
    tasks = _tasks(place, place.files.write, 0, [head, *(frames or buffers)])
    if place.pages * PAGE_BYTES < _LARGE_BYTES:
        for task in tasks:
            yield from task
        return
    for start in range(0, len(tasks), SIDE_BY_SIDE):  # Between these, all its threads give way to reads.
        yield from side_by_side(tasks[start : start + SIDE_BY_SIDE])


def read(
    place: Place, group: GroupInfo, key: bytes, buffers: Sequence[memoryview], progressed: Callable[[int], None]
) -> Steps[Header]:
    page = _head_pages(group)
    head_buffer = page_buffer(page)
    # An object of this length is not compressed, so one call can read its head and its bytes.
    plain = place.pages == page + group.pages
    at_once = plain and group.object_bytes < _LARGE_BYTES
    yield from _read(place, 0, [head_buffer, *buffers] if at_once else [head_buffer])
    head, _ = stored.unpack_head(head_buffer, key)
    if at_once and not head.compressed:
        return stored.verified(head, group, buffers)
    if head.compressed:
        spans = stored.frame_spans(group)
        if len(head.frame_pages) != len(spans) or page + sum(head.frame_pages) != place.pages:
            raise Damaged("its frames do not fill its extents")
        frames = zip(accumulate(head.frame_pages, initial=page), head.frame_pages, spans, strict=False)
        tasks = [_read_frame(place, at, pages, window(buffers, *span)) for at, pages, span in frames]
    elif plain:
        spans = [piece[1:] for piece in _pieces(place, page, group.pages * PAGE_BYTES)]
        tasks = _tasks(place, place.files.read, page, buffers)
    else:
        raise Damaged("it does not fill its extents")
    return (yield from stored.read_verified(head, group, buffers, zip(spans, tasks, strict=True), progressed))


def scrub(place: Place, group: GroupInfo, key: bytes) -> Steps[Header]:
    return (yield from read(place, group, key, [page_buffer(group.pages)], lambda _: None))


def read_group(place: Place, key: bytes) -> GroupInfo:
    """What the head of an object says about its group."""
    buffer = page_buffer(min(place.pages, stored.MAX_HEAD_BYTES // PAGE_BYTES))
    for _ in _read(place, 0, [buffer]):
        pass
    group = stored.unpack_head(buffer, key)[0].header.group
    if group.object_bytes % (8 * group.parts):
        raise Damaged("its parts are not whole words")
    return group


def _read_frame(place: Place, page: int, pages: int, pieces: list[memoryview]) -> Steps[None]:
    frame = page_buffer(pages)
    yield from _read(place, page, [frame])
    planes.decompress(frame, pieces)


def _head_pages(group: GroupInfo) -> int:
    return -(-stored.head_room_bytes(group) // PAGE_BYTES)


def _padded(pieces: Sequence[memoryview], pages: int) -> memoryview:
    buffer = page_buffer(pages)
    used = sum(map(len, pieces))
    target = np.frombuffer(buffer, np.uint8)
    np.concatenate([np.frombuffer(piece, np.uint8) for piece in pieces], out=target[:used])
    target[used:] = 0
    return buffer


def _read(place: Place, page: int, buffers: Sequence[memoryview]) -> Steps[None]:
    for task in _tasks(place, place.files.read, page, buffers):
        yield from task


def _tasks(
    place: Place, move: Callable[[int, list[memoryview]], None], page: int, buffers: Sequence[memoryview]
) -> list[Steps[None]]:
    """One for each of the `_pieces`. They move the buffers to or from the place, from its page number `page` on."""

    def move_piece(offset: int, start: int, stop: int) -> Steps[None]:
        if start:
            yield
        move(offset, window(buffers, start, stop))

    return [move_piece(*piece) for piece in _pieces(place, page, sum(map(len, buffers)))]


def _pieces(place: Place, page: int, size_bytes: int) -> Iterator[tuple[int, int, int]]:
    """So many bytes from this page on, in bounded pieces: each one's offset on the drive, its start and its stop."""
    done, skip = 0, page * PAGE_BYTES
    for start, pages in place.extents:
        offset, stop = start * PAGE_BYTES + skip, (start + pages) * PAGE_BYTES
        skip = max(offset - stop, 0)
        while offset < stop and done < size_bytes:
            length = min(stop - offset, size_bytes - done)
            length = length if length < _LARGE_BYTES else _STEP_BYTES
            yield offset, done, done + length
            offset, done = offset + length, done + length
