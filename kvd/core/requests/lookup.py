"""One lookup: where each object of a chain lies, and where the chain can therefore resume."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from kvd import protocol
from kvd.core.catalog import Catalog
from kvd.core.eviction import Eviction
from kvd.core.ram.store import RamStore
from kvd.core.requests.sessions import SessionGroup, block_keys, refusal
from kvd.protocol import NOWHERE, RAM, Found, Lookup

_SOURCES = ("engine", *protocol.TIER_NAMES[1:])


def _reach(group: SessionGroup) -> int:
    """How many objects before a position a state or window group needs."""
    return group.spec.window_blocks if group.spec.kind == "window" else 1


class Survey:
    """Its arrays are [groups, blocks]."""

    def __init__(self, groups: list[SessionGroup], request: Lookup) -> None:
        chain = block_keys(request.chain, protocol.MAX_CHAIN_BLOCKS)
        self.groups = groups
        self.blocks = len(chain)
        if len(request.held) > len(self.groups):
            raise refusal("malformed", f"held names {len(request.held)} groups of {len(self.groups)}")
        self.held = np.zeros((len(self.groups), self.blocks), bool)
        for held, ranges in zip(self.held, request.held, strict=False):
            for start, stop in ranges:
                held[start:stop] = True
        self.keys = np.concatenate([group.object_keys(chain) for group in self.groups])
        self.below = np.zeros(self.held.shape, np.uint8)  # the nearest tier below RAM that has the object

    def match(self, catalog: Catalog) -> None:
        self.rows = catalog.find(self.keys).reshape(self.held.shape)
        self.tiers = np.where(self.rows >= 0, np.uint8(RAM), self.below)
        present = (self.tiers != NOWHERE) | self.held
        self.fork = self.blocks
        for group, found in zip(self.groups, present, strict=True):
            if group.spec.kind == "paged" and not found[: self.fork].all():
                self.fork = int(found.argmin())
        resumable = np.ones(self.fork, bool)  # after each block
        for group, found in zip(self.groups, present[:, : self.fork], strict=True):
            if group.spec.kind == "state":
                resumable &= found
            elif group.spec.kind == "window":
                resumable &= _trailing_sums(~found, _reach(group)) == 0
        self._resumable = resumable
        self.positions = np.flatnonzero(resumable) + 1
        self.longest = int(self.positions[-1]) if len(self.positions) else 0

    def worth_asking(self, tier: int) -> np.ndarray:
        """Indices into `keys`. A disk answers at once; a server is asked only for what could make the hit longer."""
        if tier == protocol.DISK:
            return np.flatnonzero(self.tiers == NOWHERE)
        wanted = (self.tiers == NOWHERE) & ~self.held & (self.longest < self.blocks)
        for group, row in zip(self.groups, wanted, strict=True):
            if group.resumes:
                row[: max(self.longest + 1 - _reach(group), 0)] = False
        return np.flatnonzero(wanted)

    def lease(self, store: RamStore) -> tuple[Found, np.ndarray]:
        """The reply, and the rows that are now held for it."""
        leased, all_rows = [], []
        for group, rows, held in zip(self.groups, self.rows, self.held, strict=True):
            useful = (rows[: self.longest] >= 0) & ~held[: self.longest]
            if group.spec.kind == "state":
                useful &= self._resumable[: self.longest]
            elif group.spec.kind == "window":
                useful &= _trailing_sums(self._resumable[: self.longest][::-1], _reach(group))[::-1] > 0
            blocks = np.flatnonzero(useful)
            all_rows.append(rows[blocks])
            leased.append(store.describe(group.info, blocks, all_rows[-1]))
        rows = np.concatenate(all_rows)
        store.hold(rows)
        tiers = [row.tobytes() for row in self.tiers]
        return Found(self.positions.astype(np.int32).tobytes(), self.fork, tiers, leased), rows

    def uses(self, eviction: Eviction) -> Iterator[tuple[np.ndarray, bool]]:
        """The keys that the request wanted, for `Eviction.use`.

        Those are all its blocks, but only one resume point: the last that it has, or would have had without eviction.
        """
        for index, group in enumerate(self.groups):
            keys = self.keys[index * self.blocks : (index + 1) * self.blocks]
            if not group.resumes:
                yield keys, False
                continue
            remembered = np.flatnonzero(eviction.remembers(keys[self.longest :]))
            ends = {self.longest, self.longest + int(remembered[-1]) + 1 if len(remembered) else self.longest}
            for end in sorted(ends - {0}):
                yield keys[max(end - _reach(group), 0) : end], True

    def count(self, eviction: Eviction, counters: Counter[str]) -> None:
        """Hits by where the first group's blocks lay, and misses by their cause."""
        index = next((index for index, group in enumerate(self.groups) if group.spec.kind == "paged"), 0)
        sources = self.tiers[index, : self.longest] * ~self.held[index, : self.longest]
        for name, count in zip(_SOURCES, np.bincount(sources, minlength=len(_SOURCES)).tolist(), strict=True):
            counters[f"hit_blocks_{name}"] += count
        missed = self.keys[index * self.blocks + self.fork : (index + 1) * self.blocks]
        seen = int(np.count_nonzero(eviction.remembers(missed))) if len(missed) else 0
        counters["miss_blocks_no_snapshot"] += self.fork - self.longest
        counters["miss_blocks_evicted"] += seen
        counters["miss_blocks_new"] += len(missed) - seen
        counters["lookup_blocks"] += self.blocks
        counters["lookups"] += 1


def _trailing_sums(mask: np.ndarray, width: int) -> np.ndarray:
    """For each element, how many are set among the `width` that end with it."""
    sums = np.cumsum(mask)
    sums[width:] -= sums[:-width].copy()
    return sums
