"""Which objects to evict.

`ReuseModel` says what an object is worth by itself. The chains then correct that: a block is worth as much as the best
object that needs it, so chains go tail first, and what nothing can resume from goes before all else. Ranking looks at
every object, so one ranking serves a run of evictions.
"""

from typing import Any

import numba
import numpy as np

from kvd.core.catalog import VISIBLE, Catalog, as_keys
from kvd.core.columns import NO_ROWS
from kvd.core.reuse import ReuseModel

_USELESS, _SUPERSEDED = np.float32(-2), np.float32(-1)
_PRIORITY_FACTOR = 2
_RANKED_SHARE = 64  # one ranking yields this fraction of the objects
_GRACE_SHARE = 8  # a new block waits for its snapshot while this fraction of the capacity is written


@numba.njit("void(int64[::1], int32[::1], boolean[::1], float32[::1])", cache=True)
def _follow_chains(order: Any, needs: Any, follows: Any, worth: Any) -> None:
    """`order` has every row after the one that it needs: -1 for none, -2 for one that is missing."""
    for row in order:
        if needs[row] >= 0 and needs[needs[row]] == -2:
            needs[row] = -2
        if needs[row] == -2:
            worth[row] = _USELESS
    for index in range(len(order) - 1, -1, -1):
        row = order[index]
        if needs[row] >= 0 and not follows[row]:
            worth[needs[row]] = max(worth[needs[row]], worth[row])
    for row in order:
        if needs[row] >= 0 and follows[row]:
            worth[row] = worth[needs[row]]


class Eviction:
    """The policy over one catalog. Its clock counts the pages stored and the uses."""

    def __init__(self, catalog: Catalog, capacity_pages: int) -> None:
        self.clock = 0
        self.pinned: set[str] = set()
        self._catalog = catalog
        self._capacity_pages = capacity_pages
        self._model = ReuseModel(remembered_keys=min(max(capacity_pages, 1 << 10), 1 << 20))
        self._ranked: dict[str | None, tuple[np.ndarray, int]] = {}  # rows, worst first, and the time of ranking

    def remembers(self, keys: np.ndarray) -> np.ndarray:
        """Which keys were stored or used lately, evicted since or not."""
        return self._model.remembers(keys)

    def use(self, keys: np.ndarray, resume_point: bool = False) -> None:
        """One request wanted these keys of one group, held or not. State and window objects are resume points."""
        catalog = self._catalog
        self.clock += 1
        cohorts = self._model.use(keys, self.clock, resume_point)
        rows = catalog.find(keys)
        held = rows >= 0
        rows = rows[held]
        catalog.cohort[rows] = cohorts[held]
        catalog.used_at[rows] = self.clock
        catalog.superseded[rows] = False

    def admit(self, rows: np.ndarray) -> None:
        """These rows have just been stored."""
        catalog = self._catalog
        self.clock += int(catalog.pages(rows).sum())
        kinds = [catalog.groups[group].kind in ("state", "window") for group in catalog.group[rows].tolist()]
        priorities = catalog.priority[rows].astype(np.int64)
        catalog.cohort[rows] = self._model.admit(catalog.key[rows], self.clock, np.array(kinds, bool), priorities)
        self.renew(rows)

    def renew(self, rows: np.ndarray) -> None:
        """These rows were offered again."""
        self.clock += 1
        self._catalog.used_at[rows] = self.clock
        self._catalog.superseded[rows] = False

    def supersede(self, keys: np.ndarray) -> None:
        rows = self._catalog.find(keys)
        rows = rows[rows >= 0]
        self._catalog.superseded[rows] = True
        for scope, (ranked, ranked_at) in self._ranked.items():
            inside = rows[self._catalog.groups_in(scope)[self._catalog.group[rows]]]
            self._catalog.used_at[inside] = np.minimum(self._catalog.used_at[inside], ranked_at)
            self._ranked[scope] = np.concatenate([np.unique(inside), ranked[~np.isin(ranked, inside)]]), ranked_at

    def victims(
        self, pages: int, namespace: str | None = None, arena: int | None = None, spare: np.ndarray | None = None
    ) -> np.ndarray:
        """The next rows to evict, which the caller must hide or remove. None means that nothing can be evicted.

        They take at most one object more than `pages`, and may take less: call again until there is room. Among
        near equals, those in `arena` go first. Rows where the column `spare` is not zero are passed over.
        """
        ranked, ranked_at = self._ranked.get(namespace, (NO_ROWS, 0))
        ranked = ranked[self._evictable(ranked, spare) & (self._catalog.used_at[ranked] <= ranked_at)]
        if not len(ranked):
            ranked, ranked_at = self._rank(pages, namespace, spare), self.clock
        self._ranked[namespace] = ranked, ranked_at
        if arena is not None and (local := self._catalog.arena[ranked] == arena).any():
            ranked = ranked[local]
        return ranked[: np.searchsorted(np.cumsum(self._catalog.pages(ranked)), pages) + 1]

    def _evictable(self, rows: np.ndarray, spare: np.ndarray | None) -> np.ndarray:
        catalog = self._catalog
        evictable = (catalog.state[rows] == VISIBLE) & (catalog.holds[rows] == 0)
        if self.pinned:
            evictable &= np.array([group.namespace not in self.pinned for group in catalog.groups])[catalog.group[rows]]
        return evictable if spare is None else evictable & (spare[rows] == 0)

    def _rank(self, pages: int, namespace: str | None, spare: np.ndarray | None) -> np.ndarray:
        catalog = self._catalog
        rows = catalog.visible_rows(namespace)
        candidates = np.flatnonzero(self._evictable(rows, spare))
        if not len(candidates):
            return NO_ROWS
        worth, depth = self._appraise(rows)
        rows, worth, depth = rows[candidates], worth[candidates], depth[candidates]
        mean_pages = catalog.group_rows @ catalog.group_pages / catalog.group_rows.sum()
        count = min(len(rows), len(rows) // _RANKED_SHARE + int(pages / mean_pages) + 1)
        worst = np.flatnonzero(worth <= np.partition(worth, count - 1)[count - 1])
        return rows[worst[np.lexsort((-depth[worst], worth[worst]))[:count]]]

    def _appraise(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's worth, and a depth that is greater than that of any row that it needs."""
        catalog, groups = self._catalog, self._catalog.groups
        group = catalog.group[rows]

        def per_row(values: list[bool]) -> np.ndarray:
            return np.array(values, bool)[group]

        resumes = per_row([info.kind in ("state", "window") for info in groups])
        leads = per_row([info.lead == info.tag for info in groups])
        ages = self.clock - catalog.used_at[rows]
        worth = self._model.worth(catalog.cohort[rows], ages, self.clock)
        worth[catalog.priority[rows] != 0] *= _PRIORITY_FACTOR
        worth[catalog.superseded[rows]] = _SUPERSEDED
        waited = ages > self._capacity_pages // _GRACE_SHARE
        worth[per_row([info.hybrid for info in groups]) & ~resumes & waited] = _USELESS

        # A lead block needs its parent, and any other object the lead block at its own position.
        to_lead = as_keys(b"".join(info.tag for info in groups)) ^ as_keys(b"".join(info.lead for info in groups))
        needed = catalog.parent.take(rows, axis=0)
        others = np.flatnonzero(~leads)
        needed[others] = catalog.key[rows[others]] ^ to_lead[group[others]]
        position = np.full(catalog.numbers.end + 1, -2, np.int32)
        position[rows] = np.arange(len(rows))
        needs = position[catalog.find(needed)]
        needs[leads & (resumes | (catalog.block[rows] == 0))] = -1
        depth = 2 * catalog.block[rows].astype(np.int64) + ~leads
        order = np.argsort(depth.astype(np.uint16) if depth.max() < 1 << 16 else depth, kind="stable")  # a radix sort
        _follow_chains(order, needs, ~leads & ~resumes, worth)
        return worth, depth
