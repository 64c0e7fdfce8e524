"""Free space, and its division into extents. An array of extents is int64 [n, 2]: start and length, in pages."""

from typing import Any

import numba
import numpy as np


@numba.njit("int64(int64[:, ::1], int64[:, :], int64[::1], int64[:, ::1])", cache=True)
def _merge(holes: Any, extents: Any, order: Any, merged: Any) -> int:
    """`holes` are sorted, and `order` sorts the extents. Returns the number of merged holes."""
    hole = extent = count = 0
    while hole < len(holes) or extent < len(order):
        if extent == len(order) or (hole < len(holes) and holes[hole, 0] < extents[order[extent], 0]):
            start, pages = holes[hole, 0], holes[hole, 1]
            hole += 1
        else:
            start, pages = extents[order[extent], 0], extents[order[extent], 1]
            extent += 1
        if count and merged[count - 1, 0] + merged[count - 1, 1] == start:
            merged[count - 1, 1] += pages
        else:
            merged[count, 0], merged[count, 1] = start, pages
            count += 1
    return count


@numba.njit("int64(int64[:, ::1], int64)", cache=True)
def _pages_in_holes(holes: Any, least_pages: int) -> int:
    pages = 0
    for hole in range(len(holes)):
        pages += holes[hole, 1] if holes[hole, 1] >= least_pages else 0
    return pages


@numba.njit("UniTuple(int64, 2)(int64[:, ::1], int64[::1], int64, int64[:, ::1])", cache=True)
def _take(holes: Any, longest_first: Any, pages: int, taken: Any) -> tuple[int, int]:
    """Returns the number of extents taken, and of the holes that are left, which are moved to the front."""
    count = 0
    while pages:
        place = count
        while place + 1 < len(holes) and holes[longest_first[place + 1], 1] >= pages:
            place += 1
        hole = longest_first[place]
        length = min(pages, holes[hole, 1])
        taken[count, 0], taken[count, 1] = holes[hole, 0], length
        holes[hole, 0] += length
        holes[hole, 1] -= length
        count, pages = count + 1, pages - length
    left = 0
    for hole in range(len(holes)):
        holes[left, 0], holes[left, 1] = holes[hole, 0], holes[hole, 1]
        left += holes[left, 1] > 0
    return count, left


@numba.njit("int64(int64[:, :], int64, int64[::1], int64[:, ::1])", cache=True)
def _cut(extents: Any, object_pages: int, counts: Any, pieces: Any) -> int:
    count = done = 0
    for extent in range(len(extents)):
        start, end = extents[extent, 0], extents[extent, 0] + extents[extent, 1]
        while start < end:
            length = min(end - start, object_pages - done % object_pages)
            pieces[count, 0], pieces[count, 1] = start, length
            counts[done // object_pages] += 1
            count, done, start = count + 1, done + length, start + length
    return count


class FreeSpace:
    """The free extents of one address range, sorted and merged."""

    def __init__(self) -> None:
        self.holes = np.empty((0, 2), np.int64)
        self.pages = 0

    def release(self, extents: np.ndarray) -> None:
        if not len(extents):
            return
        self.pages += int(extents[:, 1].sum())
        merged = np.empty((len(self.holes) + len(extents), 2), np.int64)
        self.holes = merged[: _merge(self.holes, extents, extents[:, 0].argsort(), merged)]

    def pages_in_holes_of(self, least_pages: int) -> int:
        return _pages_in_holes(self.holes, least_pages)

    def take(self, pages: int) -> np.ndarray:
        """Extents that add up to `pages`, which must be free: as few as possible, and the last a close fit."""
        if not 0 < pages <= self.pages:
            raise ValueError(f"cannot take {pages} of {self.pages} free pages")
        taken = np.empty_like(self.holes)
        count, left = _take(self.holes, (-self.holes[:, 1]).argsort(kind="stable"), pages, taken)
        self.holes = self.holes[:left]
        self.pages -= pages
        return taken[:count].copy()


def cut(extents: np.ndarray, object_pages: int) -> tuple[np.ndarray, np.ndarray]:
    """Lay equal objects end to end through the extents. Returns how many extents each gets, and those."""
    counts = np.zeros(-(-int(extents[:, 1].sum()) // object_pages), np.int64)
    pieces = np.empty((len(counts) + len(extents), 2), np.int64)
    return counts, pieces[: _cut(extents, object_pages, counts, pieces)]


def gaps(used: np.ndarray, start: int, stop: int) -> np.ndarray:
    """What extents that do not overlap leave free between `start` and `stop`."""
    used = used[np.argsort(used[:, 0])]
    begins = np.concatenate([[start], used[:, 0] + used[:, 1]])
    free = np.stack([begins, np.append(used[:, 0], stop) - begins], axis=1)
    return free[free[:, 1] > 0]
