"""Overwrites what objects leave behind in the pool. Extents are as in `kvd.core.ram.details`."""

from collections.abc import Iterator, Sequence

import numpy as np

from kvd.core.ram.details import SEGMENT_SHIFT
from kvd.core.residue import Residue
from kvd.core.space import FreeSpace
from shm.headers import PAGE_BYTES

_STEP_PAGES = (8 << 20) // PAGE_BYTES  # about a millisecond, for which requests wait


class Wiper:
    def __init__(self, memory: Sequence[memoryview], spaces: Sequence[FreeSpace], segment_pages: Sequence[int]) -> None:
        self.residues = [Residue(pages, segment << SEGMENT_SHIFT) for segment, pages in enumerate(segment_pages)]
        self._pages = [np.frombuffer(segment, np.uint8).reshape(-1, PAGE_BYTES) for segment in memory]
        self._spaces = spaces

    def zero(self, extents: np.ndarray) -> None:
        for start, pages in extents.tolist():
            segment, first = divmod(start, 1 << SEGMENT_SHIFT)
            self._pages[segment][first : first + pages] = 0

    def zero_padding(self, last_extents: np.ndarray, padding_bytes: int) -> None:
        """Otherwise an object would keep the end of its last page's former owner, and carry it to disk."""
        segments, numbers = np.divmod(last_extents.sum(axis=1) - 1, 1 << SEGMENT_SHIFT)
        for segment, pages in enumerate(self._pages):
            if len(pages):  # A pool for measuring the index alone has no bytes.
                pages[numbers[segments == segment], PAGE_BYTES - padding_bytes :] = 0

    def sweep(self) -> Iterator[None]:
        """Zeroes the free pages that need it, in one pass. The pool may be used between the steps."""
        for residue, space in zip(self.residues, self._spaces, strict=True):
            cursor: int | None = 0
            while cursor is not None:
                extents, cursor = residue.take_some(space.holes, cursor, _STEP_PAGES)
                self.zero(extents)
                yield
