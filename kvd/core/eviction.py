"""Which objects to evict.

`ReuseModel` says what an object is worth by itself. The chains then correct that: a block is worth as much as the best
object that needs it, so chains go tail first, and what nothing can resume from goes before all else. Ranking looks at
every object, so one ranking serves a run of evictions.
"""

import itertools
from typing import Any

import numba
import numpy as np

from kvd.core.catalog import VISIBLE, Catalog, as_keys
from kvd.core.columns import NO_ROWS
from kvd.core.reuse import ReuseModel
from kvd.scope import EVERYTHING, Scope
from kvd.tenants import tenants_of

_NOTHING, _MISSING = -1, -2
_USELESS, _SUPERSEDED = np.float32(1e-16), np.float32(1e-8)  # factors, so that the oldest still go first
_PRIORITY_FACTOR = 2
_RETAINED = np.float32(1e8)
MAX_RETAINED = 1 << 17
_RANKED_SHARE = 64  # one ranking yields this fraction of the objects
_GRACE_SHARE = 8  # a new block waits for its snapshot while this fraction of the capacity is written


@numba.njit("void(int32[::1], boolean[::1], float32[::1], int32[::1], int32[::1])", cache=True)
def _follow_chains(needs: Any, follows: Any, worth: Any, needed_by: Any, order: Any) -> None:
    """Correct `worth`, and fill `order` with every row before the one that it needs.

    `needs` is a row, `_NOTHING` or `_MISSING`. A row that `follows` is worth as much as the one that it needs.
    """
    for need in needs:
        if need >= 0:
            needed_by[need] += 1
    done = 0
    for leaf in range(len(needs)):
        row = leaf
        while row >= 0 and needed_by[row] == 0:
            order[done], needed_by[row], need = row, -1, needs[row]
            done += 1
            if need >= 0:
                needed_by[need] -= 1
                if not follows[row] and worth[row] > worth[need]:
                    worth[need] = worth[row]
            row = need
    for row in range(len(needs)):
        if needed_by[row] > 0:  # a client has made parents into a ring
            order[done], needs[row] = row, _MISSING
            done += 1
    for index in range(len(order) - 1, -1, -1):
        row = order[index]
        need = needs[row]
        if need == _MISSING or (need >= 0 and needs[need] == _MISSING):
            needs[row] = _MISSING
            worth[row] *= _USELESS
        elif need >= 0 and follows[row]:
            worth[row] = worth[need]


@numba.njit("int64(int64[::1], int64, uint8[::1], int32[::1], int64[::1], int64[::1])", cache=True)
def _untouched(ranked: Any, ranked_at: int, state: Any, holds: Any, used_at: Any, kept: Any) -> int:
    count = 0
    for row in ranked:
        kept[count] = row
        count += state[row] == VISIBLE and holds[row] == 0 and used_at[row] <= ranked_at
    return count


class Eviction:
    """The policy over one catalog. Its clock counts the pages stored and the uses."""

    def __init__(self, catalog: Catalog, capacity_pages: int) -> None:
        self.clock = 0
        self.now_s = 0.0  # only retention follows the time of day
        self.pinned: set[str] = set()
        self._retained_until_s: dict[bytes, float] = {}
        self._catalog = catalog
        self._capacity_pages = capacity_pages
        self._model = ReuseModel(max(min(4 * capacity_pages + 1024, 1 << 20), min(capacity_pages // 64, 1 << 24)))
        self._ranked: dict[Scope, tuple[np.ndarray, int]] = {}  # rows, worst first, and the time of ranking

    def remembers(self, keys: np.ndarray) -> np.ndarray:
        """Which keys were stored or used lately, evicted since or not."""
        return self._model.remembers(keys)

    def use(self, keys: np.ndarray, resume_point: bool = False) -> None:
        """One request wanted these keys of one group, held or not. State and window objects are resume points."""
        catalog = self._catalog
        self.clock += 1
        cohorts = self._model.use(keys, self.clock, resume_point)
        rows = catalog.find(keys, resume_point)
        held = rows >= 0
        rows = rows[held]
        catalog.cohort[rows] = cohorts[held]
        catalog.used_at[rows] = self.clock
        catalog.superseded[rows] = False

    def admit(self, rows: np.ndarray) -> None:
        """These rows have just been stored."""
        catalog, model = self._catalog, self._model
        self.clock += int(catalog.pages(rows).sum())
        resumes, _, needed = self._links(rows)
        if len(blocks := rows[~resumes]):
            catalog.cohort[blocks] = model.admit_blocks(catalog.key[blocks], self.clock)
        if len(points := rows[resumes]):
            priorities = catalog.priority[points]
            catalog.cohort[points] = model.admit_snapshots(catalog.key[points], needed[resumes], priorities, self.clock)
        self.renew(rows)
        # What a new object needs is worth more than when it was ranked.
        needs = catalog.find(needed, resumes=False)
        needs = needs[needs >= 0]
        for scope, (ranked, ranked_at) in self._rankings_over(needs):
            if len(older := needs[catalog.used_at[needs] <= ranked_at]) and np.isin(older, ranked).any():
                del self._ranked[scope]

    def renew(self, rows: np.ndarray) -> None:
        """These rows were offered again."""
        self.clock += 1
        self._catalog.used_at[rows] = self.clock
        self._catalog.superseded[rows] = False

    def supersede(self, keys: np.ndarray) -> None:
        rows = self._catalog.find(keys)
        rows = rows[rows >= 0]
        self._catalog.superseded[rows] = True
        for scope, (ranked, ranked_at) in self._rankings_over(rows):
            inside = rows[self._catalog.in_scope(scope, rows)]
            self._catalog.used_at[inside] = np.minimum(self._catalog.used_at[inside], ranked_at)
            self._ranked[scope] = np.concatenate([np.unique(inside), ranked[~np.isin(ranked, inside)]]), ranked_at

    def retain(self, keys: np.ndarray, until_s: float | None) -> None:
        """Evict these last until then, or with None no longer. Beyond `MAX_RETAINED`, the oldest wishes lapse."""
        retained = self._retained_until_s
        for name in map(bytes, keys):
            before_s = retained.pop(name, 0.0)
            if until_s is not None:
                retained[name] = max(before_s, until_s)
        for name in list(itertools.islice(retained, max(0, len(retained) - MAX_RETAINED))):
            del retained[name]
        # The blocks that an object needs are ranked after it, so the object itself shows if a ranking is out of date.
        rows = self._catalog.find(keys)
        if any(np.isin(rows, ranked).any() for _, (ranked, _) in self._rankings_over(rows[rows >= 0])):
            self.rank_anew()

    def victims(
        self, pages: int, scope: Scope = EVERYTHING, arena: int | None = None, spare: np.ndarray | None = None
    ) -> np.ndarray:
        """The next rows to evict, which the caller must hide. None means that nothing can be evicted.

        They take at most one object more than `pages`, and may take less: call again until there is room. Among
        near equals, those in `arena` go first. Rows where the column `spare` is not zero are passed over.
        Pins protect only from others: a narrower scope, which is over its own quota, gives up pinned rows too.
        """
        ranked, ranked_at = self._still_ranked(scope, spare)
        if not len(ranked):
            ranked, ranked_at = self._rank(pages, scope, spare), self.clock
        self._ranked[scope] = ranked, ranked_at
        if arena is not None and (local := self._catalog.arena[ranked] == arena).any():
            ranked = ranked[local]
        return self._catalog.first_reaching(ranked, pages)

    def prepare(self, pages: int) -> None:
        """Rank now if evicting so many pages would have to, so that `victims` need not."""
        if self._catalog.pages(self._still_ranked(EVERYTHING, None)[0]).sum() < pages:
            self._ranked[EVERYTHING] = self._rank(pages, EVERYTHING, None), self.clock

    def rank_anew(self) -> None:
        """Objects were lost out of turn, so those that needed them may be worth nothing now."""
        self._ranked.clear()

    def _rankings_over(self, rows: np.ndarray) -> list[tuple[Scope, tuple[np.ndarray, int]]]:
        """Leaves out those of other tenants, of which thousands may be at their quotas."""
        if len(self._ranked) <= 1:
            return list(self._ranked.items())
        tenants = {tenant for label in set(self._catalog.tenant[rows].tolist()) for tenant in tenants_of(label)}
        return [
            (scope, ranking) for scope, ranking in self._ranked.items() if not scope.tenant or scope.tenant in tenants
        ]

    def _still_ranked(self, scope: Scope, spare: np.ndarray | None) -> tuple[np.ndarray, int]:
        ranked, ranked_at = self._ranked.get(scope, (NO_ROWS, 0))
        catalog, kept = self._catalog, np.empty(len(ranked), np.int64)
        kept = kept[: _untouched(ranked, ranked_at, catalog.state, catalog.holds, catalog.used_at, kept)]
        return kept[self._evictable(kept, scope, spare)] if self.pinned or spare is not None else kept, ranked_at

    def _evictable(self, rows: np.ndarray, scope: Scope, spare: np.ndarray | None) -> np.ndarray:
        catalog = self._catalog
        evictable = (catalog.state[rows] == VISIBLE) & (catalog.holds[rows] == 0)
        if self.pinned and scope == EVERYTHING:
            evictable &= np.array([group.namespace not in self.pinned for group in catalog.groups])[catalog.group[rows]]
        return evictable if spare is None else evictable & (spare[rows] == 0)

    def _rank(self, pages: int, scope: Scope, spare: np.ndarray | None) -> np.ndarray:
        catalog = self._catalog
        rows = catalog.rows_in(scope)
        evictable = self._evictable(rows, scope, spare)
        if not evictable.any():
            return NO_ROWS
        worth, order = self._appraise(rows)
        order = order[evictable.take(order)]
        worth = worth.take(order)
        mean_pages = catalog.group_rows @ catalog.group_pages / catalog.group_rows.sum()
        count = min(len(order), len(order) // _RANKED_SHARE + int(pages / mean_pages) + 1)
        worst = np.flatnonzero(worth <= np.partition(worth, count - 1)[count - 1])
        rows = rows[order[worst]]
        return rows[np.lexsort((-catalog.block[rows], worth[worst]))[:count]]

    def _links(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Which rows are resume points, which are in a lead group, and the key of the object that each needs.

        A lead block needs its parent, and any other object the lead block at its own position.
        """
        catalog, groups = self._catalog, self._catalog.groups
        group = catalog.group[rows].astype(np.intp)
        resumes = catalog.group_resumes[group]
        leads = np.array([info.lead == info.tag for info in groups], bool)[group]
        needed = catalog.parent.take(rows, axis=0)
        if len(others := np.flatnonzero(~leads)):
            tags, lead_tags = b"".join(info.tag for info in groups), b"".join(info.lead for info in groups)
            needed[others] = catalog.key[rows[others]] ^ (as_keys(tags) ^ as_keys(lead_tags))[group[others]]
        return resumes, leads, needed

    def _weights(self, points: np.ndarray, their_blocks: np.ndarray) -> np.ndarray:
        """How resume points compare within their group. The mean is 1, so that no model is favoured."""
        catalog = self._catalog
        # A snapshot saves no tokens of its own, so its room is a tax on its chain: a heavy one on a short chain.
        chain_pages = (catalog.block[points] + 1.0) * catalog.pages(their_blocks)
        weights = chain_pages / (chain_pages + catalog.pages(points))
        weights[catalog.priority[points] != 0] *= _PRIORITY_FACTOR
        group = catalog.group[points]
        return weights * np.bincount(group)[group] / np.bincount(group, weights)[group]

    def _appraise(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's worth, and an order of their indices in which none comes after one that it needs."""
        catalog = self._catalog
        resumes, leads, needed = self._links(rows)
        position = np.full(catalog.numbers.end + 1, _MISSING, np.int32)
        position[rows] = np.arange(len(rows))
        needs = position.take(catalog.find(needed, resumes=False))
        del needed, position  # these are large
        blocks = catalog.block[rows]
        needs[leads & (resumes | (blocks == 0))] = _NOTHING

        cohorts, used_at = catalog.cohort[rows], catalog.used_at[rows]
        runs = np.flatnonzero(np.append(True, (cohorts[1:] != cohorts[:-1]) | (used_at[1:] != used_at[:-1])))
        worth = self._model.worth(cohorts[runs], self.clock - used_at[runs], self.clock)
        worth = np.repeat(worth, np.diff(runs, append=len(rows)))
        if len(points := np.flatnonzero(resumes & (needs >= 0))):
            worth[points] *= self._weights(rows[points], rows[needs[points]])
        worth[catalog.superseded[rows]] *= _SUPERSEDED
        hybrid = np.array([info.hybrid for info in catalog.groups], bool).take(catalog.group[rows])
        waited = used_at < self.clock - self._capacity_pages // _GRACE_SHARE
        np.multiply(worth, _USELESS, out=worth, where=hybrid & ~resumes & waited)
        if self._retained_until_s:
            self._retained_until_s = {name: at_s for name, at_s in self._retained_until_s.items() if at_s > self.now_s}
            worth[np.isin(rows, catalog.find(as_keys(b"".join(self._retained_until_s))))] *= _RETAINED

        order = np.empty(len(rows), np.int32)
        _follow_chains(needs, ~leads & ~resumes, worth, np.zeros(len(rows), np.int32), order)
        return worth, order
