"""Remembers which free pages may still hold the bytes of objects that are gone, so that only those need wiping."""

from typing import Any

import numba
import numpy as np

_STRETCH_PAGES = 256
_STRETCHES_PER_STEP = 4096


@numba.njit("void(boolean[::1], int64[:, :], int64)", cache=True)
def _mark(marked: Any, extents: Any, base: int) -> None:
    for extent in range(len(extents)):
        start = extents[extent, 0] - base
        marked[start // _STRETCH_PAGES : (start + extents[extent, 1] - 1) // _STRETCH_PAGES + 1] = True


class Residue:
    """One mark for each stretch of the pages from `base` on. Extents are as in `kvd.core.space`."""

    def __init__(self, pages: int, base: int = 0) -> None:
        self._base = base
        self._marked = np.zeros(-(-pages // _STRETCH_PAGES), bool)

    def mark(self, extents: np.ndarray) -> None:
        """These pages have come free, with whatever they held."""
        _mark(self._marked, extents, self._base)

    def take_all(self, holes: np.ndarray) -> np.ndarray:
        """The marked parts of the sorted `holes`, which the caller must wipe. Their marks are cleared."""
        extents = self._marked_parts(holes, 0, len(self._marked))
        self._marked[:] = False
        return extents

    def take_some(self, holes: np.ndarray, cursor: int, pages: int) -> tuple[np.ndarray, int | None]:
        """`take_all` in steps of about so many pages. Begin with cursor 0, and go on with the one returned, if any."""
        stop = cursor + _STRETCHES_PER_STEP
        extents = self._marked_parts(holes, cursor, stop)
        ends = extents[:, 1].cumsum()
        if (last := int(np.searchsorted(ends, pages))) < len(extents):
            last_page = extents[last].sum() - (ends[last] - pages) - 1
            stop = int(last_page - self._base) // _STRETCH_PAGES + 1
            extents = self._marked_parts(holes, cursor, stop)
        self._marked[cursor:stop] = False
        return extents, stop if stop < len(self._marked) else None

    def _marked_parts(self, holes: np.ndarray, first: int, stop: int) -> np.ndarray:
        edges = np.flatnonzero(np.diff(self._marked[first:stop], prepend=False, append=False))
        run_starts, run_stops = ((edges + first) * _STRETCH_PAGES + self._base).reshape(-1, 2).T
        hole_starts, hole_stops = holes[:, 0], holes[:, 0] + holes[:, 1]
        # Each run of marks meets a range of the holes, and gives one extent with each of those.
        lowest = np.searchsorted(hole_stops, run_starts, "right")
        counts = np.searchsorted(hole_starts, run_stops) - lowest
        run = np.repeat(np.arange(len(counts)), counts)
        hole = np.arange(len(run)) + (lowest + counts - counts.cumsum())[run]
        starts = np.maximum(hole_starts[hole], run_starts[run])
        return np.stack([starts, np.minimum(hole_stops[hole], run_stops[run]) - starts], axis=1)
