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
_CONSTANT_KEYS = numba.types.Array(numba.uint64, 2, "C", readonly=True)


# A lookup meets a daemon that has just woken, with cold caches, in which each distinct numpy call costs 10 to 20 us.


@numba.njit(numba.void(_CONSTANT_KEYS, _CONSTANT_KEYS, numba.uint64[:, ::1]), cache=True)
def _object_keys(chain: Any, tags: Any, keys: Any) -> None:
    for group in range(len(tags)):
        for block in range(len(chain)):
            for word in range(2):
                keys[group * len(chain) + block, word] = chain[block, word] ^ tags[group, word]


@numba.njit(
    "UniTuple(int64, 2)(int32[:, ::1], int64[:, ::1], uint16[::1], uint8[:, ::1], boolean[:, ::1], uint8[:, ::1],"
    " int32[::1], int32[:, ::1], int64[::1], int64[::1])",
    cache=True,
)
def _match(
    ids_and_reaches: Any, rows: Any, group_of_row: Any, below: Any, held: Any,
    tiers: Any, positions: Any, leased_blocks: Any, leased_rows: Any, leased_counts: Any,
) -> tuple[int, int]:  # fmt: skip
    """Fills in the last five: where each object lies, the positions, and what to lease, group after group.

    Returns the fork and the number of positions.
    """
    groups, blocks = rows.shape
    fork, reaches, resumable = blocks, ids_and_reaches[:, 1], np.ones(blocks, np.bool_)
    for group in range(groups):
        reach, last_gap = reaches[group], -WHOLE_PREFIX - 1
        for block in range(blocks):
            # A client could choose a key that names an object of another size.
            in_ram = rows[group, block] >= 0 and group_of_row[rows[group, block]] == ids_and_reaches[group, 0]
            tier = RAM if in_ram else below[group, block]
            tiers[group, block] = tier
            last_gap = last_gap if tier != NOWHERE or held[group, block] else block
            resumable[block] &= block - last_gap >= reach
            fork = min(fork, block) if reach == WHOLE_PREFIX and last_gap == block else fork
    count = leased = 0
    for block in range(blocks):
        positions[count] = block + 1
        count += resumable[block]
    for group in range(groups):
        reach, following, before = reaches[group] or WHOLE_PREFIX, 0, leased
        for block in range(positions[count - 1] if count else 0):
            following += positions[following] <= block
            if positions[following] - block <= reach and tiers[group, block] == RAM and not held[group, block]:
                leased_blocks[group, leased - before], leased_rows[leased] = block, rows[group, block]
                leased += 1
        leased_counts[group] = leased - before
    return fork, count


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
        self.keys = np.empty((self.held.size, 2), np.uint64)
        _object_keys(chain, as_keys(b"".join([group.info.tag for group in groups])), self.keys)
        self.below = np.zeros(self.held.shape, np.uint8)  # the nearest tier below RAM that has the object

    def _keys_of(self, group: int) -> np.ndarray:
        return self.keys[group * self.blocks : (group + 1) * self.blocks]

    def match(self, catalog: Catalog) -> None:
        shape, groups = self.held.shape, self.groups
        rows = np.empty(shape, np.int64)
        for index, group in enumerate(groups):
            rows[index] = catalog.find(self._keys_of(index), group.info.resumes)
        self.tiers, positions = np.empty(shape, np.uint8), np.empty(self.blocks, np.int32)
        self._leased = np.empty(shape, np.int32), np.empty(rows.size, np.int64), np.empty(len(groups), np.int64)
        ids_and_reaches = np.array([(group.id, group.reach) for group in groups], np.int32)
        self.fork, count = _match(
            ids_and_reaches, rows, catalog.group, self.below, self.held, self.tiers, positions, *self._leased
        )
        self._positions = positions[:count]
        self.longest = int(positions[count - 1]) if count else 0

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
        (blocks, rows, counts), leased, tiers, done = self._leased, [], [], 0
        for index, (group, count) in enumerate(zip(self.groups, counts.tolist(), strict=True)):
            leased.append(store.describe(group.info, blocks[index, :count], rows[done : done + count]))
            tiers.append(self.tiers[index].tobytes())
            done += count
        rows = rows[:done].copy()
        store.hold(rows)
        return Found(self._positions.tobytes(), self.fork, tiers, leased), rows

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
