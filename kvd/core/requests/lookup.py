"""One lookup: where each object of a chain lies, and where the chain can therefore resume."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numba
import numpy as np

from kvd import protocol
from kvd.core.catalog import Catalog, as_keys
from kvd.core.eviction import Eviction
from kvd.core.ram.store import RamStore
from kvd.core.requests.sessions import WHOLE_PREFIX, SessionGroup, block_keys, refusal
from kvd.protocol import NOWHERE, RAM, Found, Lookup

_SOURCES = ("engine", *protocol.TIER_NAMES[1:])


@numba.njit(
    "int64(int32[::1], int64[:, ::1], uint8[:, ::1], boolean[:, ::1], uint8[:, ::1], boolean[::1], boolean[:, ::1])",
    cache=True,
)
def _match(reaches: Any, rows: Any, below: Any, held: Any, tiers: Any, resumable: Any, useful: Any) -> int:
    """Fills in where each object lies, which blocks end at a position, and what to lease. Returns the fork."""
    groups, blocks = rows.shape
    fork = blocks
    for block in range(blocks):
        resumable[block] = True
    for group in range(groups):
        reach, last_gap = reaches[group], -WHOLE_PREFIX - 1
        for block in range(blocks):
            tier = RAM if rows[group, block] >= 0 else below[group, block]
            tiers[group, block] = tier
            last_gap = last_gap if tier != NOWHERE or held[group, block] else block
            resumable[block] &= block - last_gap >= reach
            fork = min(fork, block) if reach == WHOLE_PREFIX and last_gap == block else fork
    for group in range(groups):
        reach, next_position = reaches[group] or WHOLE_PREFIX, 2 * WHOLE_PREFIX
        for block in range(blocks - 1, -1, -1):
            next_position = block if resumable[block] else next_position
            useful[group, block] = next_position - block < reach and rows[group, block] >= 0 and not held[group, block]
    return fork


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
        self.keys = as_keys(bytearray().join(group.info.tag * self.blocks for group in groups))
        self.keys.reshape(len(groups), chain.size)[...] ^= chain.ravel()
        self.below = np.zeros(self.held.shape, np.uint8)  # the nearest tier below RAM that has the object

    def _keys_of(self, group: int) -> np.ndarray:
        return self.keys[group * self.blocks : (group + 1) * self.blocks]

    def match(self, catalog: Catalog) -> None:
        self.rows = np.empty(self.held.shape, np.int64)
        for index, group in enumerate(self.groups):
            self.rows[index] = catalog.find_in(group.id, self._keys_of(index))
        self.tiers, self._useful = np.empty(self.held.shape, np.uint8), np.empty(self.held.shape, bool)
        reaches, resumable = np.array([group.reach for group in self.groups], np.int32), np.empty(self.blocks, bool)
        self.fork = _match(reaches, self.rows, self.below, self.held, self.tiers, resumable, self._useful)
        self.positions = resumable.nonzero()[0] + 1
        self.longest = int(self.positions[-1]) if len(self.positions) else 0

    def worth_asking(self, tier: int) -> np.ndarray:
        """Indices into `keys`. A disk answers at once; a server is asked only for what could make the hit longer."""
        if tier == protocol.DISK:
            return np.flatnonzero(self.tiers == NOWHERE)
        wanted = (self.tiers == NOWHERE) & ~self.held & (self.longest < self.blocks)
        for group, row in zip(self.groups, wanted, strict=True):
            if group.info.resumes:
                row[: max(self.longest + 1 - group.reach, 0)] = False
        return np.flatnonzero(wanted)

    def lease(self, store: RamStore) -> tuple[Found, np.ndarray]:
        """The reply, and the rows that are now held for it."""
        leased = []
        for index, group in enumerate(self.groups):
            blocks = self._useful[index].nonzero()[0]
            leased.append(store.describe(group.info, blocks, self.rows[index].take(blocks)))
        rows = self.rows[self._useful]
        store.hold(rows)
        tiers = [row.tobytes() for row in self.tiers]
        return Found(self.positions.astype(np.int32).tobytes(), self.fork, tiers, leased), rows

    def uses(self, eviction: Eviction) -> Iterator[tuple[np.ndarray, bool]]:
        """The keys that the request wanted, for `Eviction.use`.

        Those are all its blocks, but only one resume point: the last that it has, or would have had without eviction.
        """
        for index, group in enumerate(self.groups):
            keys = self._keys_of(index)
            if not group.info.resumes:
                yield keys, False
                continue
            remembered = np.flatnonzero(eviction.remembers(keys[self.longest :]))
            ends = {self.longest, self.longest + int(remembered[-1]) + 1 if len(remembered) else self.longest}
            for end in sorted(ends - {0}):
                yield keys[max(end - group.reach, 0) : end], True

    def count(self, eviction: Eviction, counters: Counter[str]) -> None:
        """Hits by where the first group's blocks lay, and misses by their cause."""
        index = next((index for index, group in enumerate(self.groups) if group.spec.kind == "paged"), 0)
        sources = self.tiers[index, : self.longest] * ~self.held[index, : self.longest]
        for name, count in zip(_SOURCES, np.bincount(sources, minlength=len(_SOURCES)).tolist(), strict=True):
            counters[f"hit_blocks_{name}"] += count
        missed = self._keys_of(index)[self.fork :]
        seen = int(np.count_nonzero(eviction.remembers(missed))) if len(missed) else 0
        counters["miss_blocks_no_snapshot"] += self.fork - self.longest
        counters["miss_blocks_evicted"] += seen
        counters["miss_blocks_new"] += len(missed) - seen
        counters["lookup_blocks"] += self.blocks
        counters["lookups"] += 1
