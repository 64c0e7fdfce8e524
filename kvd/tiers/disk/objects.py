"""Writes and reads one object at its extents on a drive. These run on worker threads."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from kvd.tiers import planes, stored
from kvd.tiers.disk.files import DriveFiles
from kvd.tiers.stored import BadSource, Damaged, window
from kvd.tiers.workers import Steps
from shm.headers import PAGE_BYTES, GroupInfo, Header

_STEP_BYTES = 8 << 20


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


def most_pages(group: GroupInfo, compressed: bool) -> int:
    """A compressed frame that does not shrink spills into one more page."""
    return _head_pages(group) + group.pages + (len(stored.frame_spans(group)) if compressed else 0)


def write(
    place: Place, limit_pages: int, header: Header, buffers: Sequence[memoryview], compressed: bool
) -> Steps[int]:
    """Returns how many of the place's pages the object took."""
    if not stored.is_intact(header, buffers):
        raise BadSource
    place.files.grow(max(start + pages for start, pages in place.extents) * PAGE_BYTES, limit_pages * PAGE_BYTES)
    page = _head_pages(header.group)
    if not compressed:
        head = _padded([memoryview(stored.pack_head(header, False))], page)
        yield from _transfer(place, place.files.write, 0, [head, *buffers])
        return page + header.group.pages
    frame_pages = []
    for start, stop in stored.frame_spans(header.group):
        pieces = planes.compress(window(buffers, start, stop))
        frame_pages.append(-(-sum(map(len, pieces)) // PAGE_BYTES))
        yield from _transfer(place, place.files.write, page, [_padded(pieces, frame_pages[-1])])
        page += frame_pages[-1]
        yield
    head = _padded([memoryview(stored.pack_head(header, True, frame_pages))], _head_pages(header.group))
    yield from _transfer(place, place.files.write, 0, [head])
    return page


def read(place: Place, group: GroupInfo, key: bytes, buffers: Sequence[memoryview]) -> Steps[Header]:
    page = _head_pages(group)
    head_buffer = page_buffer(page)
    # An object of just this length is almost surely not compressed, and then one call reads head and bytes.
    plain = place.pages == page + group.pages
    yield from _transfer(place, place.files.read, 0, [head_buffer, *buffers] if plain else [head_buffer])
    head, _ = stored.unpack_head(head_buffer, key)
    if head.compressed:
        spans = stored.frame_spans(group)
        if len(head.frame_pages) != len(spans) or page + sum(head.frame_pages) != place.pages:
            raise Damaged("its frames do not fill its extents")
        for (start, stop), pages in zip(spans, head.frame_pages, strict=True):
            frame = page_buffer(pages)
            yield from _transfer(place, place.files.read, page, [frame])
            planes.decompress(frame, window(buffers, start, stop))
            page += pages
            yield
    elif not plain:
        raise Damaged("it does not fill its extents")
    return stored.verified(head, group, buffers)


def scrub(place: Place, group: GroupInfo, key: bytes) -> Steps[Header]:
    return (yield from read(place, group, key, [page_buffer(group.pages)]))


def read_group(place: Place, key: bytes) -> GroupInfo:
    """What the head of an object says about its group."""
    buffer = page_buffer(min(place.pages, stored.MAX_HEAD_BYTES // PAGE_BYTES))
    for _ in _transfer(place, place.files.read, 0, [buffer]):
        pass
    group = stored.unpack_head(buffer, key)[0].header.group
    if group.object_bytes % (8 * group.parts):
        raise Damaged("its parts are not whole words")
    return group


def _head_pages(group: GroupInfo) -> int:
    return -(-stored.head_room_bytes(group) // PAGE_BYTES)


def _padded(pieces: Sequence[memoryview], pages: int) -> memoryview:
    buffer = page_buffer(pages)
    used = sum(map(len, pieces))
    target = np.frombuffer(buffer, np.uint8)
    np.concatenate([np.frombuffer(piece, np.uint8) for piece in pieces], out=target[:used])
    target[used:] = 0
    return buffer


def _transfer(
    place: Place, move: Callable[[int, list[memoryview]], None], page: int, buffers: Sequence[memoryview]
) -> Steps[None]:
    """Moves the buffers to or from the place, from its page number `page` on."""
    total, done, skip = sum(map(len, buffers)), 0, page * PAGE_BYTES
    for start, pages in place.extents:
        offset, stop = start * PAGE_BYTES + skip, (start + pages) * PAGE_BYTES
        skip = max(offset - stop, 0)
        while offset < stop and done < total:
            if done:
                yield
            length = min(stop - offset, total - done)
            length = length if length < 2 * _STEP_BYTES else _STEP_BYTES
            move(offset, window(buffers, done, done + length))
            offset, done = offset + length, done + length
