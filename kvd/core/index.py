"""A hash table from 128-bit keys to row numbers. The keys themselves stay in the caller's column."""

from typing import Any

import numba
import numpy as np

from kvd.core.columns import grown

_MAX_LOAD = 0.625
_FETCH_AHEAD = 64
_ROW_MASK = 0xFFFFFFFF

# A slot is 0, or the key's 31-bit hash above its row plus one. With the hash at hand, a probe seldom reads a key.


@numba.njit(inline="always")
def _hash(keys: Any, index: int) -> Any:
    mixed = (keys[index, 0] ^ (keys[index, 1] * np.uint64(0x9E3779B97F4A7C15))) * np.uint64(0xD6E8FEB86659FD93)
    mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
    return np.int64(mixed >> np.uint64(33))


@numba.njit("void(int64[::1], uint64[:, ::1], boolean[::1], uint64[:, ::1], int64[::1])", cache=True)
def _find(slots: Any, stored: Any, present: Any, keys: Any, rows: Any) -> None:
    mask = len(slots) - 1
    guess = fetched = 0
    for index in range(len(keys)):
        low, high = keys[index, 0], keys[index, 1]
        # The blocks of a chain mostly have consecutive rows, which are far cheaper to read than the table.
        if guess < len(present) and stored[guess, 0] == low and stored[guess, 1] == high and present[guess]:
            rows[index] = guess
            guess += 1
            continue
        if index >= fetched:  # this loop has no branches, so the processor overlaps its cache misses
            fetched = min(index + _FETCH_AHEAD, len(keys))
            for ahead in range(index, fetched):
                rows[ahead] = slots[_hash(keys, ahead) & mask]
        position = hashed = _hash(keys, index)
        slot = rows[index]
        rows[index] = -1
        while slot:
            row = (slot & _ROW_MASK) - 1
            if slot >> 32 == hashed and stored[row, 0] == low and stored[row, 1] == high:
                rows[index], guess = row, row + 1
                break
            position += 1
            slot = slots[position & mask]


@numba.njit("int64(int64[::1], uint64[:, ::1], boolean[::1], int64[:], boolean[::1])", cache=True)
def _insert(slots: Any, stored: Any, present: Any, rows: Any, inserted: Any) -> int:
    mask, count = len(slots) - 1, 0
    for index in range(len(rows)):
        row = rows[index]
        position = hashed = _hash(stored, row)
        slot = slots[position & mask]
        while slot:
            other = (slot & _ROW_MASK) - 1
            if slot >> 32 == hashed and stored[other, 0] == stored[row, 0] and stored[other, 1] == stored[row, 1]:
                break
            position += 1
            slot = slots[position & mask]
        inserted[index] = present[row] = slot == 0
        if slot == 0:
            slots[position & mask] = hashed << 32 | row + 1
            count += 1
    return count


@numba.njit("void(int64[::1], uint64[:, ::1], boolean[::1], int64[:])", cache=True)
def _remove(slots: Any, stored: Any, present: Any, rows: Any) -> None:
    mask = len(slots) - 1
    for row in rows:
        present[row] = False
        hole = _hash(stored, row) & mask
        while slots[hole] and slots[hole] & _ROW_MASK != row + 1:
            hole = (hole + 1) & mask
        # Pull later entries of the run back, so that no tombstones build up.
        position = (hole + 1) & mask
        while slots[position]:
            slot = slots[position]
            if (position - (slot >> 32)) & mask >= (position - hole) & mask:
                slots[hole] = slot
                hole = position
            position = (position + 1) & mask
        slots[hole] = 0


class KeyIndex:
    """`stored` is always the caller's uint64 [rows, 2] column of keys, and rows are int64."""

    def __init__(self) -> None:
        self._slots = np.zeros(64, np.int64)
        self._present = np.zeros(0, bool)
        self.count = 0

    def find(self, stored: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """Each key's row, or -1."""
        rows = np.empty(len(keys), np.int64)
        _find(self._slots, stored, self._present, keys if keys.flags.carray else keys.copy(), rows)
        return rows

    def insert(self, stored: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Returns which rows went in: one whose key is there already does not."""
        if len(self._present) < len(stored):
            self._present = grown(self._present, len(stored))[: len(stored)]
        if self.count + len(rows) > _MAX_LOAD * len(self._slots):
            present = (self._slots[self._slots != 0] & _ROW_MASK) - 1
            self._slots = np.zeros(1 << int((self.count + len(rows)) / _MAX_LOAD).bit_length(), np.int64)
            _insert(self._slots, stored, self._present, present, np.empty(len(present), bool))
        inserted = np.empty(len(rows), bool)
        self.count += _insert(self._slots, stored, self._present, rows, inserted)
        return inserted

    def remove(self, stored: np.ndarray, rows: np.ndarray) -> None:
        """The rows must be in the index."""
        _remove(self._slots, stored, self._present, rows)
        self.count -= len(rows)
