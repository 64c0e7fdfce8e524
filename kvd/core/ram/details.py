"""Each RAM object's checksums and extents: lists of any length, kept in linked cells like the header table's.

Here an extent's start is a page number across all segments: `segment << SEGMENT_SHIFT | page`.
"""

from typing import Any

import numba
import numpy as np

from kvd.core.columns import NO_ROWS, RowNumbers, grown
from shm.headers import PAGE_BYTES
from shm.table import CELL_WORDS

SEGMENT_SHIFT = 34
_LENGTH_BITS = 20


@numba.njit("int64(uint64[:, ::1], int64[::1], int32[::1], int64[::1], int64[::1])", cache=True)
def _chains(cells: Any, firsts: Any, counts: Any, rows: Any, numbers: Any) -> int:
    """Returns how many cells the rows have. If `numbers` is not empty, it gets them."""
    done = 0
    for row in rows:
        cell = firsts[row]
        for _ in range(0, counts[row], CELL_WORDS):
            if len(numbers):
                numbers[done] = cell
                cell = np.int64(cells[cell, CELL_WORDS])
            done += 1
    return done


@numba.njit("int64(int64, int64[::1])", cache=True)
def cells_needed(parts: int, extent_counts: Any) -> int:
    total = 0
    for count in extent_counts:
        total += (parts + count + CELL_WORDS - 1) // CELL_WORDS
    return total


@numba.njit(
    "void(uint64[:, ::1], int64[::1], int32[::1], int64[::1], int64[::1], int64, int64[::1], int64[:, ::1])", cache=True
)
def _lay_out(
    cells: Any, firsts: Any, counts: Any, rows: Any, numbers: Any, parts: int, extent_counts: Any, extents: Any
) -> None:
    """Links the free cells in `numbers`, and fills them with checksums of 0 and the extents."""
    cell = used = done = 0
    for index, row in enumerate(rows):
        firsts[row], counts[row] = numbers[used], parts + extent_counts[index]
        for position in range(counts[row]):
            if position % CELL_WORDS == 0:
                if position:
                    cells[cell, CELL_WORDS] = numbers[used]
                cell, used = numbers[used], used + 1
            cells[cell, position % CELL_WORDS] = (
                0 if position < parts else extents[done, 0] << _LENGTH_BITS | extents[done, 1]
            )
            done += position >= parts


@numba.njit("void(uint64[:, ::1], int64[::1], int64[::1], uint64[:, ::1])", cache=True)
def _set_checksums(cells: Any, firsts: Any, rows: Any, checksums: Any) -> None:
    for index, row in enumerate(rows):
        cell = firsts[row]
        for part in range(checksums.shape[1]):
            if part and part % CELL_WORDS == 0:
                cell = np.int64(cells[cell, CELL_WORDS])
            cells[cell, part % CELL_WORDS] = checksums[index, part]


@numba.njit("int64(int32[::1], int64[::1], int64, int32[::1])", cache=True)
def _count_extents(word_counts: Any, rows: Any, parts: int, counts: Any) -> int:
    total = 0
    for index in range(len(rows)):
        counts[index] = word_counts[rows[index]] - parts
        total += counts[index]
    return total


@numba.njit(
    "void(uint64[:, ::1], int64[::1], int32[::1], int64[::1], uint64[:, ::1], int64[:, ::1], int64)", cache=True
)
def _read(cells: Any, firsts: Any, counts: Any, rows: Any, checksums: Any, extents: Any, padding_bytes: int) -> None:
    parts, done = checksums.shape[1], 0
    for index in range(len(rows)):
        cell, word = firsts[rows[index]], 0
        for position in range(counts[rows[index]]):
            if word == CELL_WORDS:
                cell, word = np.int64(cells[cell, CELL_WORDS]), 0
            value = cells[cell, word]
            word += 1
            if position < parts:
                checksums[index, position] = value
                continue
            start, pages = np.int64(value) >> _LENGTH_BITS, np.int64(value) & (1 << _LENGTH_BITS) - 1
            if padding_bytes < 0:
                extents[done, 0], extents[done, 1] = start, pages
            else:
                extents[done, 0] = start >> SEGMENT_SHIFT
                extents[done, 1] = (start & (1 << SEGMENT_SHIFT) - 1) * PAGE_BYTES
                extents[done, 2] = pages * PAGE_BYTES - (padding_bytes if position + 1 == counts[rows[index]] else 0)
            done += 1


def cells_for(word_counts: np.ndarray) -> np.ndarray:
    return (word_counts + (CELL_WORDS - 1)) // CELL_WORDS


class Details:
    """Indexed by the catalog's rows. The rows of one call have the same number of parts."""

    def __init__(self) -> None:
        self.cells = np.zeros((0, CELL_WORDS + 1), np.uint64)
        self.numbers = RowNumbers()
        self.first_cell = np.zeros(0, np.int64)
        self.word_count = np.zeros(0, np.int32)

    def grow(self, end_row: int) -> None:
        self.first_cell, self.word_count = grown(self.first_cell, end_row), grown(self.word_count, end_row)

    def add(self, rows: np.ndarray, parts: int, extent_counts: np.ndarray, extents: np.ndarray) -> None:
        """`grow` must have made room for the rows."""
        numbers = self.numbers.take(cells_needed(parts, extent_counts))
        self.cells = grown(self.cells, self.numbers.end)
        _lay_out(self.cells, self.first_cell, self.word_count, rows, numbers, parts, extent_counts, extents)

    def locate(self, rows: np.ndarray, first_cells: np.ndarray, word_counts: np.ndarray) -> None:
        self.grow(int(rows.max(initial=0)) + 1)
        self.first_cell[rows], self.word_count[rows] = first_cells, word_counts

    def set_checksums(self, rows: np.ndarray, checksums: np.ndarray) -> None:
        _set_checksums(self.cells, self.first_cell, rows, checksums.copy())

    def read(self, rows: np.ndarray, parts: int, padding_bytes: int = -1) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The checksums, how many extents each row has, and the extents.

        Given `padding_bytes`, an extent is a segment, an offset and a length in bytes, and each object's last one is
        shorter by the padding.
        """
        counts, checksums = np.empty(len(rows), np.int32), np.empty((len(rows), parts), np.uint64)
        total = _count_extents(self.word_count, rows, parts, counts)
        extents = np.empty((total, 2 if padding_bytes < 0 else 3), np.int64)
        _read(self.cells, self.first_cell, self.word_count, rows, checksums, extents, padding_bytes)
        return checksums, counts, extents

    def cell_numbers(self, rows: np.ndarray) -> np.ndarray:
        numbers = np.empty(_chains(self.cells, self.first_cell, self.word_count, rows, NO_ROWS), np.int64)
        _chains(self.cells, self.first_cell, self.word_count, rows, numbers)
        return numbers

    def remove(self, rows: np.ndarray) -> None:
        self.numbers.give_back(self.cell_numbers(rows))
