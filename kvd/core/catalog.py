"""The objects of one tier, as columns with one row each. Rows are int64 arrays, keys uint64 [n, 2]."""

from collections.abc import Callable, Iterator
from typing import Any

import numba
import numpy as np

from kvd.core.columns import RowNumbers, grown
from kvd.core.index import KeyIndex
from kvd.scope import EVERYTHING, Scope
from shm.headers import GroupInfo, stored_at_s

FREE, HIDDEN, VISIBLE = range(3)

_COLUMNS = (
    *("key", "parent", "generation", "group", "block", "priority", "tenant"),
    *("state", "holds", "used_at", "cohort", "superseded", "arena"),
)


@numba.njit("void(int64[::1], uint16[::1], uint8[::1], int64[:], int64)", cache=True)
def _set_in_use(group_rows: Any, group: Any, state: Any, rows: Any, in_use: int) -> None:
    for row in rows:
        state[row] = HIDDEN if in_use else FREE
        group_rows[group[row]] += 1 if in_use else -1


@numba.njit("void(uint16[::1], int64[::1], int64)", cache=True)
def _keep_group(group_of_row: Any, rows: Any, group: int) -> None:
    for index, row in enumerate(rows):
        if row >= 0 and group_of_row[row] != group:
            rows[index] = -1


@numba.njit("int64(boolean[::1], uint16[::1], int64[:], boolean[::1])", cache=True)
def _mark_resume_points(group_resumes: Any, group: Any, rows: Any, resumes: Any) -> int:
    count = 0
    for index, row in enumerate(rows):
        resumes[index] = group_resumes[group[row]]
        count += resumes[index]
    return count


@numba.njit("int64(int64[::1], uint16[::1], int64[::1], int64)", cache=True)
def _rows_for(rows: Any, group: Any, group_pages: Any, pages: int) -> int:
    for index, row in enumerate(rows):
        pages -= group_pages[group[row]]
        if pages <= 0:
            return index + 1
    return len(rows)


def as_keys(data: bytes | bytearray) -> np.ndarray:
    return np.frombuffer(data, np.uint64).reshape(-1, 2)


class Catalog:
    """A row is hidden when added, and found by its key once published. Columns are replaced as they grow."""

    def __init__(self) -> None:
        self.groups: list[GroupInfo] = []
        self.group_rows = np.zeros(0, np.int64)  # how many rows each group has, hidden ones included
        self.group_pages = np.zeros(0, np.int64)  # the size of one of its objects
        self.group_resumes = np.zeros(0, bool)
        self._group_ids: dict[bytes, int] = {}
        self.numbers = RowNumbers()
        self.on_change: Callable[[np.ndarray, bool], None] | None = None  # gets rows that become visible, or hidden
        # Resume points are few and are looked for at every block, so they have a table that fits the processor's cache.
        self._indexes = KeyIndex(), KeyIndex()

        self.key = np.zeros((0, 2), np.uint64)
        self.parent = np.zeros((0, 2), np.uint64)
        self.generation = np.zeros(0, np.uint64)
        self.group = np.zeros(0, np.uint16)
        self.block = np.zeros(0, np.int32)
        self.priority = np.zeros(0, np.uint8)
        self.tenant = np.zeros(0, np.uint64)  # labels
        self.state = np.zeros(0, np.uint8)
        self.holds = np.zeros(0, np.int32)  # a row that is held is never chosen for eviction
        self.used_at = np.zeros(0, np.int64)  # this and the next two are `Eviction`'s
        self.cohort = np.zeros(0, np.uint8)
        self.superseded = np.zeros(0, bool)
        self.arena = np.zeros(0, np.uint8)  # the NUMA node's segment, or the drive

    def __len__(self) -> int:
        """The number of visible rows."""
        return self._indexes[0].count + self._indexes[1].count

    def group_id(self, group: GroupInfo) -> int:
        """The group's number here. An unknown group is added, and a known one takes this description."""
        number = self._group_ids.setdefault(group.tag, len(self.groups))
        if number == len(self.groups):
            self.groups.append(group)
            self.group_rows = np.append(self.group_rows, 0)
            self.group_pages = np.append(self.group_pages, group.pages)
            self.group_resumes = np.append(self.group_resumes, group.resumes)
        self.groups[number] = group
        return number

    def find_group(self, tag: bytes) -> int | None:
        return self._group_ids.get(tag)

    def replace_group(self, number: int, group: GroupInfo) -> None:
        """Give the number of a group without rows to a new group."""
        del self._group_ids[self.groups[number].tag]
        self._group_ids[group.tag] = number
        self.groups[number] = group
        self.group_pages[number], self.group_resumes[number] = group.pages, group.resumes

    def groups_in(self, scope: Scope) -> np.ndarray:
        """A mask over the groups."""
        return np.array([scope.has_namespace(group.namespace) for group in self.groups], bool)

    def visible_rows(self) -> np.ndarray:
        return np.flatnonzero(self.state[: self.numbers.end] == VISIBLE)

    def in_scope(self, scope: Scope, rows: np.ndarray | slice) -> np.ndarray:
        """A mask over the rows."""
        times_s = None if scope.stored_before_s is None else stored_at_s(self.generation[rows])
        return self.groups_in(scope)[self.group[rows]] & scope.has(self.tenant[rows], times_s)

    def rows_in(self, scope: Scope) -> np.ndarray:
        """The visible rows in a scope."""
        rows = slice(self.numbers.end)
        return np.flatnonzero((self.state[rows] == VISIBLE) & (scope == EVERYTHING or self.in_scope(scope, rows)))

    def hidden_rows(self) -> np.ndarray:
        return np.flatnonzero(self.state[: self.numbers.end] == HIDDEN)

    def pages(self, rows: np.ndarray) -> np.ndarray:
        return self.group_pages[self.group[rows]]

    def first_reaching(self, rows: np.ndarray, pages: int) -> np.ndarray:
        """The first rows, up to the one with which they take so many pages; all, if they take fewer."""
        return rows[: _rows_for(rows, self.group, self.group_pages, pages)]

    def find(self, keys: np.ndarray, resumes: bool | None = None) -> np.ndarray:
        """The visible row under each key, or -1. Saying whether they are resume points halves the work."""
        if resumes is None:
            return np.maximum(self.find(keys, False), self.find(keys, True))
        return self._indexes[resumes].find(self.key, keys)

    def find_in(self, group: int, keys: np.ndarray) -> np.ndarray:
        """`find`, for one group. A client could choose a key that names an object of another size."""
        rows = self.find(keys, self.groups[group].resumes)
        _keep_group(self.group, rows, group)
        return rows

    def add(self, count: int, **values: np.ndarray | int) -> np.ndarray:
        """New hidden rows, given `key`, `parent`, `group` and any other columns by name."""
        rows = self.numbers.take(count)
        self.fill(rows, **values)
        return rows

    def fill(self, rows: np.ndarray, **values: np.ndarray | int) -> None:
        """`add`, for rows that `numbers` counts as taken already."""
        if self.numbers.end > len(self.state):
            for name in _COLUMNS:
                setattr(self, name, grown(getattr(self, name), self.numbers.end))
        for name in _COLUMNS:
            getattr(self, name)[rows] = values.get(name, 0)
        _set_in_use(self.group_rows, self.group, self.state, rows, True)

    def publish(self, rows: np.ndarray) -> np.ndarray:
        """Make hidden rows visible. Returns which became so: the first under a key wins."""
        won = np.empty(len(rows), bool)
        for index, members in self._by_index(rows):
            won[members] = index.insert(self.key, rows[members])
        self.state[rows[won]] = VISIBLE
        if self.on_change:
            self.on_change(rows[won], True)
        return won

    def hide(self, rows: np.ndarray) -> None:
        """Free the keys of distinct rows for others."""
        visible = rows[self.state[rows] == VISIBLE]
        for index, members in self._by_index(visible):
            index.remove(self.key, visible[members])
        self.state[rows] = HIDDEN
        if self.on_change:
            self.on_change(visible, False)

    def remove(self, rows: np.ndarray) -> None:
        """The rows must be distinct and hidden."""
        _set_in_use(self.group_rows, self.group, self.state, rows, False)
        self.numbers.give_back(rows)

    def _by_index(self, rows: np.ndarray) -> Iterator[tuple[KeyIndex, np.ndarray | slice]]:
        """Each index, and which of the rows belong in it."""
        resumes = np.empty(len(rows), bool)
        count = _mark_resume_points(self.group_resumes, self.group, rows, resumes)
        if count in (0, len(rows)):
            yield self._indexes[count > 0], slice(None)
        else:
            yield from zip(self._indexes, (~resumes, resumes), strict=True)
