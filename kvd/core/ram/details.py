"""Each RAM object's checksums and extents: lists of any length, kept in linked cells like the header table's.

Here an extent's start is a page number across all segments: `segment << SEGMENT_SHIFT | page`.
"""

from typing import Any

import numba
import numpy as np

from kvd.core.columns import RowNumbers, grown
from shm.table import CELL_WORDS

SEGMENT_SHIFT = 34
_LENGTH_BITS = 20


@numba.njit("void(uint64[:, ::1], int64[::1], int32[::1], int64[::1])", cache=True)
def _chains(cells: Any, firsts: Any, counts: Any, numbers: Any) -> None:
    done = 0
    for index in range(len(firsts)):
        cell = firsts[index]
        for _ in range(0, counts[index], CELL_WORDS):
            numbers[done] = cell
            cell = np.int64(cells[cell, CELL_WORDS])
            done += 1


@numba.njit("void(uint64[:, ::1], int64[::1], int32[::1], uint64[:, ::1], int64[:, ::1], boolean)", cache=True)
def _copy(cells: Any, firsts: Any, counts: Any, checksums: Any, extents: Any, storing: bool) -> None:
    parts, done = checksums.shape[1], 0
    for index in range(len(firsts)):
        cell, word = firsts[index], 0
        for position in range(counts[index]):
            if word == CELL_WORDS:
                cell, word = np.int64(cells[cell, CELL_WORDS]), 0
            if position < parts and storing:
                cells[cell, word] = checksums[index, position]
            elif position < parts:
                checksums[index, position] = cells[cell, word]
            elif storing:
                cells[cell, word] = extents[done, 0] << _LENGTH_BITS | extents[done, 1]
            else:
                extents[done, 0] = np.int64(cells[cell, word]) >> _LENGTH_BITS
                extents[done, 1] = np.int64(cells[cell, word]) & (1 << _LENGTH_BITS) - 1
            done += position >= parts
            word += 1


def cells_for(word_counts: np.ndarray) -> np.ndarray:
    return (word_counts + (CELL_WORDS - 1)) // CELL_WORDS


class Details:
    """Indexed by the catalog's rows. The rows of one call have the same number of parts."""

    def __init__(self) -> None:
        self.cells = np.zeros((0, CELL_WORDS + 1), np.uint64)
        self.numbers = RowNumbers()
        self.first_cell = np.zeros(0, np.int64)
        self.word_count = np.zeros(0, np.int32)

    def add(self, rows: np.ndarray, parts: int, extent_counts: np.ndarray, extents: np.ndarray) -> None:
        lengths = cells_for(parts + extent_counts)
        numbers = self.numbers.take(int(lengths.sum()))
        self.cells = grown(self.cells, self.numbers.end)
        self.cells[numbers[:-1], CELL_WORDS] = numbers[1:]
        self.locate(rows, numbers[np.cumsum(lengths) - lengths], parts + extent_counts)
        self.write(rows, np.zeros((len(rows), parts), np.uint64), extents)

    def locate(self, rows: np.ndarray, first_cells: np.ndarray, word_counts: np.ndarray) -> None:
        length = int(rows.max(initial=0)) + 1
        self.first_cell, self.word_count = grown(self.first_cell, length), grown(self.word_count, length)
        self.first_cell[rows], self.word_count[rows] = first_cells, word_counts

    def write(self, rows: np.ndarray, checksums: np.ndarray, extents: np.ndarray) -> None:
        _copy(self.cells, self.first_cell[rows], self.word_count[rows], checksums.copy(), extents, True)

    def read(self, rows: np.ndarray, parts: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The checksums, how many extents each row has, and the extents."""
        counts = self.word_count[rows]
        checksums = np.empty((len(rows), parts), np.uint64)
        extents = np.empty((int(counts.sum()) - checksums.size, 2), np.int64)
        _copy(self.cells, self.first_cell[rows], counts, checksums, extents, False)
        return checksums, counts - np.int32(parts), extents

    def cell_numbers(self, rows: np.ndarray) -> np.ndarray:
        counts = self.word_count[rows]
        numbers = np.empty(int(cells_for(counts).sum()), np.int64)
        _chains(self.cells, self.first_cell[rows], counts, numbers)
        return numbers

    def remove(self, rows: np.ndarray) -> None:
        self.numbers.give_back(self.cell_numbers(rows))
