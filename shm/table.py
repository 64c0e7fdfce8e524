"""The header table, from which a daemon rebuilds its index. docs/segments.md specifies it.

A record's check covers the record and its cells. It is written last and cleared first, in one store each, so a kill at
any moment leaves every record either whole or void.
"""

import os
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numba
import numpy as np

from shm.version import PREAMBLE

RESERVED, COMMITTED = 1, 2
RECORD = np.dtype(
    [
        ("check", "<u8"),
        ("key", "<u8", 2),
        ("parent", "<u8", 2),
        ("generation", "<u8"),
        ("group", "<u8"),
        ("owner", "<u8"),  # a reservation's team, or a committed object's tenants
        ("block", "<i4"),
        ("state", "u1"),
        ("priority", "u1"),
        ("algorithm", "<u2"),
        ("first_cell", "<u4"),
        ("word_count", "<u4"),
        ("hint", "<i8"),
        ("hint_check", "<i8"),
    ]
)
CELL_WORDS = 7  # and then the number of the next cell
CELL_BYTES = 64

_CHECKED_WORDS = 10


@numba.njit("void(uint64[:, ::1], uint64[:, ::1], int64[::1], uint64[::1])", cache=True)
def _compute_checks(records: Any, cells: Any, rows: Any, checks: Any) -> None:
    """Gives 0, which no check equals, for a record whose cells cannot be followed."""
    multiplier, half = np.uint64(0xD6E8FEB86659FD93), np.uint64(32)
    for index in range(len(rows)):
        record = records[rows[index]]
        cell = np.int64(record[_CHECKED_WORDS - 1] & np.uint64(0xFFFFFFFF))
        words: Any = np.int64(record[_CHECKED_WORDS - 1] >> half)
        check = np.uint64(rows[index])
        intact = words <= len(cells) * CELL_WORDS
        for position in range(1 - _CHECKED_WORDS, words if intact else 0):
            if position < 0:
                word = record[_CHECKED_WORDS + position]
            else:
                if position and position % CELL_WORDS == 0:
                    cell = np.int64(cells[cell, CELL_WORDS])
                if not 0 <= cell < len(cells):
                    intact = False
                    break
                word = cells[cell, position % CELL_WORDS]
            check = ((check ^ word) + np.uint64(1)) * multiplier
            check ^= check >> half
        checks[index] = check | np.uint64(1) if intact else np.uint64(0)


class Columns(NamedTuple):
    """The daemon's own arrays, from which records are written. All but the last are indexed by record number."""

    key: np.ndarray
    parent: np.ndarray
    generation: np.ndarray
    block: np.ndarray
    priority: np.ndarray
    first_cell: np.ndarray
    word_count: np.ndarray
    cells: np.ndarray


_COLUMN_TYPES = (*[numba.uint64[:, ::1]] * 2, numba.uint64[::1], numba.int32[::1], numba.uint8[::1], numba.int64[::1])
_COLUMN_TYPES += (numba.int32[::1], numba.uint64[:, ::1])


@numba.njit(
    numba.void(
        *(numba.from_dtype(RECORD)[::1], numba.uint64[:, ::1], numba.int64[::1], numba.uint64[::1]),
        *[numba.uint64] * 3,
        *_COLUMN_TYPES,
    ),
    cache=True,
)
def _fill_records(
    records: Any, table_cells: Any, rows: Any, owners: Any, group: int, state: int, algorithm: int,
    key: Any, parent: Any, generation: Any, block: Any, priority: Any, first_cell: Any, word_count: Any, cells: Any,
) -> None:  # fmt: skip
    for index, row in enumerate(rows):
        record, cell = records[row], first_cell[row]
        for word in range(2):
            record.key[word], record.parent[word] = key[row, word], parent[row, word]
        record.generation, record.block, record.priority = generation[row], block[row], priority[row]
        record.group, record.owner, record.state, record.algorithm = group, owners[index], state, algorithm
        record.first_cell, record.word_count, record.hint, record.hint_check = cell, word_count[row], 0, 0
        for _ in range(0, word_count[row], CELL_WORDS):
            for word in range(CELL_WORDS + 1):
                table_cells[cell, word] = cells[cell, word]
            cell = np.int64(cells[cell, CELL_WORDS])


class Area(Protocol):
    """Bytes that outlive the daemon."""

    data: np.ndarray

    def grow(self, size_bytes: int) -> None:
        """Add zeros, or raise OSError."""


class MemoryArea:
    """An area for replays and simulations."""

    def __init__(self) -> None:
        self.data = np.zeros(0, np.uint8)

    def grow(self, size_bytes: int) -> None:
        self.data = np.concatenate([self.data, np.zeros(size_bytes - len(self.data), np.uint8)])


class FileArea:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.data = np.zeros(0, np.uint8)
        self.grow(0)

    def grow(self, size_bytes: int) -> None:
        with open(os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o640), "r+b") as file:
            if size_bytes := max(size_bytes, os.fstat(file.fileno()).st_size):
                os.posix_fallocate(file.fileno(), 0, size_bytes)
                self.data = np.memmap(file, np.uint8, "r+").view(np.ndarray)


class HeaderTable:
    def __init__(self, headers: Area, cells: Area) -> None:
        self._headers, self._cells = headers, cells
        self.records = np.zeros(0, RECORD)
        self.cells = np.zeros((0, CELL_WORDS + 1), np.uint64)
        self.ensure(1, 1)
        headers.data[: len(PREAMBLE)] = np.frombuffer(PREAMBLE, np.uint8)

    def ensure(self, rows: int, cells: int) -> None:
        """Make room for so many records and cells. Raises OSError if the file system is full."""
        if rows > len(self.records):
            self.records = _view(self._headers, len(PREAMBLE), RECORD.itemsize, rows).view(RECORD)
            self._check_column = self.records["check"]
            self._words = self.records.view(np.uint64).reshape(len(self.records), -1)
        if cells > len(self.cells):
            self.cells = _view(self._cells, 0, CELL_BYTES, cells).view(np.uint64).reshape(-1, CELL_WORDS + 1)

    def write(
        self, rows: np.ndarray, owners: np.ndarray, columns: Columns, group: int, state: int, algorithm: int
    ) -> None:
        """`ensure` must have made room. These are three calls, so that no compiler changes their order."""
        self.erase(rows)
        _fill_records(self.records, self.cells, rows, owners, group, state, algorithm, *columns)
        self._check_column[rows] = self._checks(rows)

    def erase(self, rows: np.ndarray) -> None:
        self._check_column[rows] = 0

    def clear_void_records(self) -> None:
        """An erased record still has its key, with which a guess at the prompt could be confirmed."""
        self._words[self._check_column == 0] = 0

    def scan(self) -> tuple[np.ndarray, int]:
        """The rows of the whole records, and how many damaged ones were erased."""
        rows = np.flatnonzero(self.records["check"])
        whole = self._checks(rows) == self.records["check"][rows]
        self.erase(rows[~whole])
        return rows[whole], len(rows) - int(np.count_nonzero(whole))

    def save_hints(self, rows: np.ndarray | slice, hints: np.ndarray) -> None:
        """Hints change often and only guide eviction, so they stand outside the check."""
        self.records["hint"][rows] = hints
        self.records["hint_check"][rows] = ~hints

    def hints(self, rows: np.ndarray) -> np.ndarray:
        """0 where none is whole."""
        hints = self.records["hint"][rows]
        return np.where((hints == ~self.records["hint_check"][rows]) & (hints > 0), hints, 0)

    def _checks(self, rows: np.ndarray) -> np.ndarray:
        checks = np.empty(len(rows), np.uint64)
        _compute_checks(self._words, self.cells, rows, checks)
        return checks


def _view(area: Area, start: int, item_bytes: int, count: int) -> np.ndarray:
    if len(area.data) < start + count * item_bytes:
        area.grow(start + (count + count // 4) * item_bytes)
    return area.data[start : start + (len(area.data) - start) // item_bytes * item_bytes]
