"""Arrays that grow, and the numbering of their rows."""

import numpy as np

NO_ROWS = np.empty(0, np.int64)


def grown(column: np.ndarray, length: int) -> np.ndarray:
    """The column, or a copy with zeros added, that has at least `length` rows. Untouched zeros take no memory."""
    if length <= len(column):
        return column
    larger = np.zeros((max(length, 2 * len(column)), *column.shape[1:]), column.dtype)
    larger[: len(column)] = column
    return larger


class RowNumbers:
    """Hands out row numbers, the ones given back first."""

    def __init__(self, taken: np.ndarray | None = None) -> None:
        """`taken` is a mask of the rows that are in use already."""
        self.end = 0 if taken is None else len(taken)
        self._free = np.empty(0, np.int32) if taken is None else np.flatnonzero(~taken).astype(np.int32)
        self._free_count = len(self._free)

    @property
    def in_use(self) -> int:
        return self.end - self._free_count

    def take(self, count: int) -> np.ndarray:
        reused = min(count, self._free_count)
        self._free_count -= reused
        if reused == count:
            return self._free[self._free_count : self._free_count + count].astype(np.int64)
        fresh = np.arange(self.end, self.end + count - reused)
        self.end += len(fresh)
        return np.concatenate([self._free[self._free_count : self._free_count + reused], fresh])

    def give_back(self, rows: np.ndarray) -> None:
        self._free = grown(self._free, self._free_count + len(rows))
        self._free[self._free_count : self._free_count + len(rows)] = rows
        self._free_count += len(rows)
