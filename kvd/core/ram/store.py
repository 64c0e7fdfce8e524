"""The RAM tier: its objects, its space and its header table, kept in step.

Whoever reads or writes an object's bytes holds its row. A row that is not visible lasts only while it is held.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numba
import numpy as np

from kvd.core.catalog import HIDDEN, VISIBLE, Catalog
from kvd.core.columns import NO_ROWS, grown
from kvd.core.eviction import Eviction
from kvd.core.ram.details import SEGMENT_SHIFT, Details, cells_needed
from kvd.core.ram.wiping import Wiper
from kvd.core.space import FreeSpace, cut
from kvd.protocol import Objects
from kvd.scope import EVERYTHING, Scope
from kvd.sizes import format_size
from kvd.tenants import NO_TENANT, tenants_of
from shm.headers import PAGE_BYTES, GroupInfo, Header
from shm.table import COMMITTED, RESERVED, Columns, HeaderTable

ALGORITHM = 1  # `shm.checksum.ALGORITHM`; that module is slow to load
_PIECE_PAGES = 1024  # copies of 4 MiB come close to the speed of the bus
_SLACK_SHARE = 25  # up to this fraction of the pool is left free, so that small holes can grow together
_HEADROOM_PAGES = (128 << 20) // PAGE_BYTES  # a store's first batch
_HEADROOM_POOL_PAGES = 32 * _HEADROOM_PAGES  # smaller pools cannot afford it
_HINT_ROWS = 1 << 14


@numba.njit("boolean(int32[::1], uint8[::1], int64[:], int64)", cache=True)
def _add_holds(holds: Any, state: Any, rows: Any, amount: int) -> bool:
    """Returns whether that leaves a hidden row unheld."""
    orphaned = False
    for row in rows:
        holds[row] += amount
        orphaned |= holds[row] == 0 and state[row] == HIDDEN
    return orphaned


def group_word(group: GroupInfo) -> int:
    """How a record names its group."""
    return int.from_bytes(group.tag[:8], "little")


class RamStore:
    def __init__(self, table: HeaderTable, segment_pages: Sequence[int], memory: Sequence[memoryview]) -> None:
        self.table, self.memory = table, memory
        self.segment_pages = list(segment_pages)
        self.capacity_pages = sum(segment_pages)
        self.usable_pages = [0] * len(segment_pages)  # the rest of each segment is still being reserved
        self.spaces = [FreeSpace() for _ in segment_pages]
        self.catalog = Catalog()
        self.details = Details()
        self.eviction = Eviction(self.catalog, self.capacity_pages)
        self.quota_bytes: dict[Scope, int] = {}  # each scope is one namespace or one tenant
        self.wiper = Wiper(memory, self.spaces, segment_pages)
        self.wiping = 0  # while it is not 0, hidden rows are zeroed as they come free
        self.allocations = 0
        self.on_eviction: list[Callable[[np.ndarray], None]] = []  # told of rows that are about to make room
        self._allocation = np.zeros(0, np.int64)  # by row: the value of `allocations` that it was made under
        self._inherited_pages = [0] * len(segment_pages)
        self._tenant_pages: dict[int, int] = {}  # of the tenants that have a quota
        self.counters: Counter[str] = Counter()
        self._next_hint = 0
        self._requested_pages = 0  # since `prepare_eviction`
        self._last_arena: int | None = None
        self._prepared_at = 0  # on eviction's clock
        self._unadmitted: list[np.ndarray] = []

    @property
    def free_pages(self) -> int:
        return sum(space.pages for space in self.spaces)

    @property
    def growing(self) -> bool:
        return self.usable_pages != self.segment_pages

    def extend(self, segment: int, usable_pages: int) -> None:
        start = self.usable_pages[segment]
        if usable_pages > start:
            self.spaces[segment].release(np.array([[segment << SEGMENT_SHIFT | start, usable_pages - start]]))
            self.usable_pages[segment] = usable_pages

    def suspect(self, inherited_pages: Sequence[int]) -> None:
        """So many pages of each segment may hold anything that an earlier daemon was given."""
        self._inherited_pages = list(inherited_pages)
        for segment, pages in enumerate(inherited_pages):
            self.wiper.residues[segment].mark(np.array([[segment << SEGMENT_SHIFT, pages]]))

    @property
    def has_unswept_growth(self) -> bool:
        """Whether pages of an earlier daemon are not in the free space yet, so that a sweep would miss them."""
        return any(map(int.__lt__, self.usable_pages, self._inherited_pages))

    def set_quotas(self, quota_bytes: Mapping[Scope, int]) -> None:
        self.quota_bytes = dict(quota_bytes)
        self._tenant_pages = {scope.tenant: 0 for scope in quota_bytes if scope.tenant is not None}
        if self._tenant_pages:
            self._charge(np.concatenate([self.catalog.visible_rows(), self.catalog.hidden_rows()]), 1)

    def used_pages(self, scope: Scope) -> int:
        """Of a namespace, or of a tenant that has a quota."""
        if scope.tenant is not None:
            return self._tenant_pages[scope.tenant]
        catalog = self.catalog
        return int((catalog.group_rows * catalog.group_pages)[catalog.groups_in(scope)].sum())

    def _quotas_over(self, group: GroupInfo, label: int) -> list[Scope]:
        if not self.quota_bytes:
            return []
        scopes = [Scope(group.namespace), *(Scope(tenant=tenant) for tenant in sorted(tenants_of(label)))]
        return [scope for scope in scopes if scope in self.quota_bytes]

    def _pinned_pages(self) -> int:
        return sum(self.used_pages(Scope(namespace)) for namespace in self.eviction.pinned)

    def why_no_room(self, group: GroupInfo, label: int = NO_TENANT) -> str:
        """Why no waiting would make room for one object, or "" if it would."""
        scopes = self._quotas_over(group, label)
        spare_pages = {scope: self.quota_bytes[scope] // PAGE_BYTES - group.pages for scope in scopes}
        if group.pages > self.capacity_pages:
            cause = f"the whole pool has {format_size(self.capacity_pages * PAGE_BYTES)}; give kvd more RAM"
        elif small := [scope for scope in scopes if spare_pages[scope] < 0]:
            owner = "tenant" if small[0].namespace is None else "namespace"
            cause = f"its {owner}'s quota is {format_size(self.quota_bytes[small[0]])}"
        elif group.pages > self.capacity_pages - self._pinned_pages() and not (
            # At a quota, room is made among the scope's own objects, pinned or not.
            any(self.used_pages(scope) > spare_pages[scope] for scope in scopes)
        ):
            cause = "pinned objects fill the pool"
        else:
            return ""
        return f"an object of the group {group.name!r} has {format_size(group.pages * PAGE_BYTES)}, but {cause}"

    def make_room(
        self, group: GroupInfo, count: int, arena: int | None, spare: np.ndarray | None = None, label: int = NO_TENANT
    ) -> int:
        """Evict for `count` new objects, and return how many of them fit. See `Eviction.victims` for `spare`."""
        scopes = self._quotas_over(group, label)
        count = min([count, *(self.quota_bytes[scope] // PAGE_BYTES // group.pages for scope in scopes)])
        for scope in scopes:
            count = min(count, max(self.fit_quota(scope, count * group.pages, spare), 0) // group.pages)
        count = min(count, (sum(self.usable_pages) - self._pinned_pages()) // group.pages)
        pages = count * group.pages
        self._requested_pages += pages
        self._last_arena = arena
        while (short := self._shortfall(pages)) > 0 and self._evict(short, EVERYTHING, arena, spare):
            pass
        return min(count, self.free_pages // group.pages)

    def renew(self, present: np.ndarray, priorities: np.ndarray) -> None:
        """Objects were offered for storing. `present` has the row of each that is here already, or -1."""
        rows = present[present >= 0]
        if len(rows):
            self.catalog.priority[rows] |= priorities[present >= 0]
            self.eviction.renew(rows)

    def prepare_eviction(self, spare: np.ndarray | None) -> None:
        """For a quiet moment: if a store like the last would have to evict, rank its victims now.

        A large pool also frees room for that store's first batch, so that its copy starts sooner. It gives up nothing
        for this that was stored or used since the last such moment.
        """
        pages, self._requested_pages = min(self._requested_pages, self.capacity_pages // 2), 0
        if not pages:
            return
        used_by, self._prepared_at = self._prepared_at, self.eviction.clock
        if self.growing or self._shortfall(pages) <= 0:
            return
        self.eviction.prepare(pages + pages // 2)  # holes that are too small take more victims
        headroom_pages = min(pages, _HEADROOM_PAGES) if self.capacity_pages >= _HEADROOM_POOL_PAGES else 0
        while headroom_pages > 0 and (short := self._shortfall(headroom_pages)) > 0:
            if not self._evict(short, EVERYTHING, self._last_arena, spare, used_by):
                return

    def fit_quota(self, scope: Scope, more_pages: int = 0, spare: np.ndarray | None = None) -> int:
        """Evict until the scope has room for so much more, if that can be done. Returns the room that it has."""
        while (room := self.quota_bytes[scope] // PAGE_BYTES - self.used_pages(scope)) < more_pages:
            if not self._evict(more_pages - room, scope, None, spare):
                break
        return room

    def _shortfall(self, pages: int) -> int:
        in_large_holes = sum(space.pages_in_holes_of(min(pages, _PIECE_PAGES)) for space in self.spaces)
        return pages - max(in_large_holes, self.free_pages - self.capacity_pages // _SLACK_SHARE)

    def _evict(
        self, pages: int, scope: Scope, arena: int | None, spare: np.ndarray | None, used_by: int | None = None
    ) -> bool:
        """With `used_by`, evicts nothing if a victim was used after that time."""
        rows = self.eviction.victims(pages, scope, arena if len(self.spaces) > 1 else None, spare)
        if used_by is not None and (self.catalog.used_at[rows] > used_by).any():
            return False
        free_pages = self.free_pages
        for listener in self.on_eviction:
            listener(rows)
        self.catalog.hide(rows)
        self._free(rows)
        self.counters["evicted_objects"] += len(rows)
        self.counters["evicted_bytes"] += (self.free_pages - free_pages) * PAGE_BYTES
        return len(rows) > 0

    def allocate(self, group_id: int, count: int, arena: int | None, **columns: np.ndarray | int) -> np.ndarray:
        """Hidden rows, held once, for objects that `make_room` has room for. None if the table cannot grow."""
        group = self.catalog.groups[group_id]
        counts, extents = cut(self._take(count * group.pages, arena), group.pages)
        cells = self.details.numbers.in_use + cells_needed(group.parts, counts)
        try:
            self.table.ensure(self.catalog.numbers.in_use + count, cells)
        except OSError:
            self.counters["table_full"] += 1
            self._release_space(extents)
            self._evict(count * group.pages, EVERYTHING, None, None)  # so that the next try finds free records
            return NO_ROWS
        arenas = extents[counts.cumsum() - counts, 0] >> SEGMENT_SHIFT if len(self.spaces) > 1 else 0
        rows = self.catalog.add(count, group=group_id, holds=1, arena=arenas, **columns)
        self.details.grow(self.catalog.numbers.end)
        self.details.add(rows, group.parts, counts, extents)
        self.allocations += 1
        self._allocation = grown(self._allocation, self.catalog.numbers.end)
        self._allocation[rows] = self.allocations
        self._charge(rows, 1)
        return rows

    def label(self, rows: np.ndarray, labels: np.ndarray) -> None:
        """Gives hidden rows their tenants, where those were not known when the rows were made."""
        self._charge(rows, -1)
        self.catalog.tenant[rows] = labels
        self._charge(rows, 1)

    def _charge(self, rows: np.ndarray, sign: int) -> None:
        if self._tenant_pages:
            labels, places = np.unique(self.catalog.tenant[rows], return_inverse=True)
            for label, pages in zip(labels.tolist(), np.bincount(places, self.catalog.pages(rows)), strict=True):
                for tenant in tenants_of(label) & self._tenant_pages.keys():
                    self._tenant_pages[tenant] += sign * int(pages)

    def still_hidden(self, rows: np.ndarray, allocations: int) -> np.ndarray:
        """Those of the rows that are hidden, and have not been made anew since `allocations` had that value."""
        self._allocation = grown(self._allocation, self.catalog.numbers.end)
        return rows[(self.catalog.state[rows] == HIDDEN) & (self._allocation[rows] <= allocations)]

    def _take(self, pages: int, arena: int | None) -> np.ndarray:
        least, home = min(pages, _PIECE_PAGES), None if arena is None else self.spaces[arena]
        if len(self.spaces) == 1:
            return self.spaces[0].take(pages)
        taken = []
        for space in sorted(self.spaces, key=lambda s: (s.pages_in_holes_of(least) < pages, s is not home, -s.pages)):
            if share := min(pages, space.pages):
                taken.append(space.take(share))
                pages -= share
        return np.concatenate(taken)

    def record_reservation(self, rows: np.ndarray, team: int) -> None:
        """Keeps the space from others after a restart, since the team may still be writing to it."""
        self._write_records(rows, RESERVED, np.full(len(rows), team, np.uint64))

    def commit(self, rows: np.ndarray, checksums: np.ndarray) -> np.ndarray:
        """Publish hidden rows of one group, and return those that were the first under their keys.

        They are held until `admit_commits`, for which no reply has to wait.
        """
        self.details.set_checksums(rows, checksums)
        rows = rows[self.catalog.publish(rows)]
        if len(rows):
            self.zero_padding(rows)
            self._write_records(rows, COMMITTED, self.catalog.tenant[rows])
            self.hold(rows)
            self._unadmitted.append(rows)
        return rows

    def zero_padding(self, rows: np.ndarray) -> None:
        for group, members in self.by_group(rows):
            if padding_bytes := -group.object_bytes % PAGE_BYTES:
                _, counts, extents = self.details.read(members, group.parts)
                self.wiper.zero_padding(extents[counts.cumsum() - 1], padding_bytes)

    def admit_commits(self) -> None:
        """Tell eviction of the objects committed since the last call."""
        for rows in self._unadmitted:
            self.eviction.admit(rows)
            self.table.save_hints(rows, self._hints(rows))
            self.release(rows)
        self._unadmitted.clear()

    def _write_records(self, rows: np.ndarray, state: int, owners: np.ndarray) -> None:
        catalog, details = self.catalog, self.details
        columns = Columns(
            *(catalog.key, catalog.parent, catalog.generation, catalog.block, catalog.priority),
            *(details.first_cell, details.word_count, details.cells),
        )
        self.table.write(rows, owners, columns, group_word(catalog.groups[catalog.group[rows[0]]]), state, ALGORITHM)

    def _hints(self, rows: np.ndarray | slice) -> np.ndarray:
        catalog = self.catalog
        return catalog.used_at[rows] << 9 | catalog.superseded[rows].astype(np.int64) << 8 | catalog.cohort[rows]

    def save_hints(self, everything: bool = False) -> None:
        """Let the next daemon know what was used lately. Each call covers the next few rows."""
        end = self.catalog.numbers.end
        start = 0 if everything or self._next_hint >= end else self._next_hint
        self._next_hint = end if everything else min(start + _HINT_ROWS, end)
        rows = slice(start, self._next_hint)
        self.table.save_hints(rows, self._hints(rows))

    def hold(self, rows: np.ndarray) -> None:
        _add_holds(self.catalog.holds, self.catalog.state, rows, 1)

    def release(self, rows: np.ndarray) -> None:
        catalog = self.catalog
        if _add_holds(catalog.holds, catalog.state, rows, -1):
            self._free(np.unique(rows[(catalog.state[rows] == HIDDEN) & (catalog.holds[rows] == 0)]), self.wiping > 0)

    def drop(self, rows: np.ndarray) -> None:
        """Forget visible objects. The space of those that are held comes free with their last release."""
        if len(rows):
            self.eviction.rank_anew()
        rows = np.unique(rows[self.catalog.state[rows] == VISIBLE])
        self.catalog.hide(rows)
        self.table.erase(rows)
        self._free(rows[self.catalog.holds[rows] == 0])

    def _free(self, rows: np.ndarray, zero: bool = False) -> None:
        """The rows are distinct, hidden and not held."""
        self.table.erase(rows)
        for group, members in self.by_group(rows):
            extents = self.details.read(members, group.parts)[2]
            if zero:
                self.wiper.zero(extents)
            self._release_space(extents)
        self._charge(rows, -1)
        self.details.remove(rows)
        self.catalog.remove(rows)

    def _release_space(self, extents: np.ndarray) -> None:
        for segment, space in enumerate(self.spaces):
            own = extents[extents[:, 0] >> SEGMENT_SHIFT == segment] if len(self.spaces) > 1 else extents
            space.release(own)
            self.wiper.residues[segment].mark(own)

    def by_group(self, rows: np.ndarray) -> Iterator[tuple[GroupInfo, np.ndarray]]:
        groups = self.catalog.group[rows]
        for number in np.bincount(groups).nonzero()[0].tolist():
            yield self.catalog.groups[number], rows[groups == number]

    def describe(self, group: GroupInfo, indices: np.ndarray, rows: np.ndarray, with_checksums: bool = True) -> Objects:
        if not len(indices):
            return Objects()
        checksums, counts, spans = self.details.read(rows, group.parts, group.pages * PAGE_BYTES - group.object_bytes)
        columns = indices.astype(np.int32), self.catalog.generation.take(rows), checksums, counts, spans
        objects = Objects(*[column.data.cast("B") for column in columns])
        if not with_checksums:
            objects.checksums = objects.checksums[:0]
        return objects

    def view(self, row: int) -> tuple[Header, list[memoryview]]:
        """One object's header, and its pages."""
        catalog = self.catalog
        group = catalog.groups[catalog.group[row]]
        checksums, _, spans = self.details.read(np.array([row]), group.parts, 0)
        keys = catalog.key[row].tobytes(), catalog.parent[row].tobytes()
        numbers = int(catalog.generation[row]), int(catalog.block[row]), int(catalog.priority[row])
        pages = [self.memory[segment][start : start + size] for segment, start, size in spans.tolist()]
        return Header(group, *keys, *numbers, checksums.tobytes(), ALGORITHM, int(catalog.tenant[row])), pages
