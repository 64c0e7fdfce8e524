"""One lookup: where each of its objects lies, and where its chains can therefore resume."""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numba
import numpy as np

from kvd import protocol
from kvd.core.catalog import Catalog, as_keys
from kvd.core.eviction import Eviction
from kvd.core.ram.store import RamStore
from kvd.core.requests.sessions import SessionGroup, block_keys, refusal
from kvd.protocol import NOWHERE, RAM, Found, Lookup
from kvd.resuming import WHOLE_PREFIX, ResumeRule

_SOURCES = ("engine", *protocol.TIER_NAMES[1:])
_CONSTANT_KEYS = numba.types.Array(numba.uint64, 2, "C", readonly=True)


# A lookup meets a daemon that has just woken, with cold caches, in which each distinct numpy call costs 10 to 20 us.


@numba.njit(numba.void(_CONSTANT_KEYS, _CONSTANT_KEYS, numba.uint64[:, ::1]), cache=True)
def _object_keys(keys: Any, tag: Any, tagged: Any) -> None:
    for index in range(len(keys)):
        for word in range(2):
            tagged[index, word] = keys[index, word] ^ tag[0, word]


@numba.njit("void(int64[::1], uint16[::1], int64, uint8[::1], boolean[::1], uint8[::1], boolean[::1])", cache=True)
def _locate(rows: Any, group_of_row: Any, group: int, below: Any, held: Any, tiers: Any, present: Any) -> None:
    """Fills in the last two: the fastest tier that has each object, and whether a tier or the engine has it."""
    for index, row in enumerate(rows):
        # A client could choose a key that names an object of another size.
        tiers[index] = RAM if row >= 0 and group_of_row[row] == group else below[index]
        present[index] = tiers[index] != NOWHERE or held[index]


@numba.njit("int64(int32[::1], int64, int64, int64, uint8[::1], boolean[::1], int64[::1])", cache=True)
def _choose_leases(
    positions: Any, blocks_per_position: int, reach: int, blocks: int, tiers: Any, held: Any, chosen: Any
) -> int:
    """Lists what RAM has and the engine lacks, of the blocks that serve a position and of the loose keys after them."""
    count = following = 0
    for index in range(len(tiers)):
        while following < len(positions) and positions[following] * blocks_per_position <= index:
            following += 1
        serves = following < len(positions) and positions[following] * blocks_per_position - index <= reach
        chosen[count] = index
        count += (serves or index >= blocks) and tiers[index] == RAM and not held[index]
    return count


def _keys_by_group(given: list[bytes | int], groups: int, default: bytes, field: str) -> list[np.ndarray]:
    if not given:
        return [block_keys(default, protocol.MAX_CHAIN_BLOCKS)] * groups
    if len(given) != groups:
        raise refusal("malformed", f"{field} has {len(given)} entries for {groups} groups")
    keys: list[np.ndarray] = []
    for entry in given:
        if isinstance(entry, int) and entry >= len(keys):
            raise refusal("malformed", f"a number in {field} must name an earlier group")
        keys.append(keys[entry] if isinstance(entry, int) else block_keys(entry, protocol.MAX_CHAIN_BLOCKS))
    return keys


class Survey:
    """What the daemon has found out for one `Lookup` so far.

    Its arrays have an entry for each object asked about, group after group: the chain's blocks, then the loose keys.
    """

    def __init__(self, groups: list[SessionGroup], rule: ResumeRule, request: Lookup) -> None:
        self.groups, self.request, self._rule = groups, request, rule
        if len(request.held) > len(groups):
            raise refusal("malformed", f"held names {len(request.held)} groups of {len(groups)}")
        if request.chain and max(rule.blocks_per_position) > 1:
            raise refusal("malformed", "groups whose blocks differ in size need a chain each")
        chains = _keys_by_group(request.chains, len(groups), request.chain, "chains")
        loose = _keys_by_group(request.loose, len(groups), b"", "loose")
        starts = [0, *itertools.accumulate(len(chain) + len(more) for chain, more in zip(chains, loose, strict=True))]
        self._spans = list(itertools.starmap(slice, itertools.pairwise(starts)))
        self._chains = [slice(start, start + len(chain)) for start, chain in zip(starts, chains, strict=False)]
        self.keys = np.empty((starts[-1], 2), np.uint64)
        for group, span, chain, more in zip(groups, self._spans, chains, loose, strict=True):
            keys = np.concatenate([chain, more]) if len(more) else chain
            _object_keys(keys, as_keys(group.info.tag), self.keys[span])
        self.held = np.zeros(starts[-1], bool)
        for span, ranges in zip(self._chains, request.held, strict=False):
            for start, stop in ranges:
                self.held[span][start:stop] = True
        self.below = np.zeros(starts[-1], np.uint8)  # the nearest tier below RAM that has the object
        self._counted = next((index for index, group in enumerate(groups) if group.spec.kind == "paged"), 0)
        self.blocks = len(chains[self._counted])
        """This and `hit_blocks` are in the blocks of the first paged group, as all counters are."""

    def match(self, catalog: Catalog) -> None:
        self.tiers, present = np.empty(len(self.keys), np.uint8), np.empty(len(self.keys), bool)
        self._rows = []
        for group, span in zip(self.groups, self._spans, strict=True):
            self._rows.append(rows := catalog.find(self.keys[span], group.info.resumes))
            _locate(rows, catalog.group, group.id, self.below[span], self.held[span], self.tiers[span], present[span])
        self._positions, self.fork = self._rule.positions([present[span] for span in self._chains])
        self.longest = int(self._positions[-1]) if len(self._positions) else 0
        self.hit_blocks = self.longest * self._rule.blocks_per_position[self._counted]

    @property
    def chain(self) -> np.ndarray:
        """The object keys of the first paged group's blocks."""
        return self.keys[self._chains[self._counted]]

    def fork_and_engine_blocks(self) -> tuple[int, int]:
        """The fork, and the hit that the engine has by itself, in the blocks of `chain`."""
        blocks_per_position, own = self._rule.blocks_per_position[self._counted], 0
        if any(self.request.held):
            positions, _ = self._rule.positions([self.held[span] for span in self._chains])
            own = int(positions[-1]) if len(positions) else 0
        return self.fork * blocks_per_position, own * blocks_per_position

    def worth_asking(self, tier: int, store: RamStore) -> np.ndarray:
        """Indices into `keys`. A disk answers at once; a server is asked only for what could make the hit longer."""
        wanted = self.tiers == NOWHERE
        for group, span in zip(self.groups, self._spans, strict=True):
            if store.why_no_room(group.info):  # Nothing could be fetched, so a hit would only delay the miss.
                wanted[span] &= self.held[span]
        if tier == protocol.DISK:
            return np.flatnonzero(wanted)
        wanted &= ~self.held & self.request.remote
        for index, (group, span) in enumerate(zip(self.groups, self._chains, strict=True)):
            if self.hit_blocks >= self.blocks:
                wanted[span] = False
            elif group.info.resumes:
                wanted[span][: self._rule.blocks_serving(index, self.longest + 1).start] = False
        return np.flatnonzero(wanted)

    def answer(self, store: RamStore) -> tuple[Found, np.ndarray]:
        """The reply, and the rows that are now held for it."""
        rule, leased, rows = self._rule, [], []
        for index, (group, span, chain) in enumerate(zip(self.groups, self._spans, self._chains, strict=True)):
            chosen, count = np.empty(span.stop - span.start, np.int64), 0
            if self.request.lease:
                shape = rule.blocks_per_position[index], rule.reach[index] or WHOLE_PREFIX, chain.stop - chain.start
                count = _choose_leases(self._positions, *shape, self.tiers[span], self.held[span], chosen)
            rows.append(self._rows[index].take(chosen[:count]))
            leased.append(store.describe(group.info, chosen[:count], rows[-1]))
        store.hold(all_rows := np.concatenate(rows))
        tiers = [self.tiers[span].tobytes() for span in self._spans]
        return Found(self._positions.tobytes(), self.fork, tiers, leased), all_rows

    def uses(self, eviction: Eviction) -> Iterator[tuple[np.ndarray, bool]]:
        """The keys that the request wanted, for `Eviction.use`.

        Those are all its blocks, but only one resume point: the last that it has, or would have had without eviction.
        """
        for index, (group, span) in enumerate(zip(self.groups, self._chains, strict=True)):
            keys = self.keys[span]
            if not group.info.resumes:
                yield keys, False
                continue
            hit = self._rule.blocks_serving(index, self.longest).stop
            remembered = np.flatnonzero(eviction.remembers(keys[hit:]))
            ends = {hit, hit + int(remembered[-1]) + 1 if len(remembered) else hit}
            for end in sorted(ends - {0}):
                yield keys[max(end - self._rule.reach[index], 0) : end], True

    def count(self, eviction: Eviction, counters: Counter[str]) -> None:
        """Hits by where the first paged group's blocks lay, and misses by their cause."""
        span, hit = self._chains[self._counted], self.hit_blocks
        fork = self.fork * self._rule.blocks_per_position[self._counted]
        sources = self.tiers[span][:hit] * ~self.held[span][:hit]
        for name, count in zip(_SOURCES, np.bincount(sources, minlength=len(_SOURCES)).tolist(), strict=True):
            counters[f"hit_blocks_{name}"] += count
        missed = self.keys[span][fork:]
        seen = int(np.count_nonzero(eviction.remembers(missed))) if len(missed) else 0
        counters["miss_blocks_no_snapshot"] += fork - hit
        counters["miss_blocks_evicted"] += seen
        counters["miss_blocks_new"] += len(missed) - seen
        counters["lookup_blocks"] += self.blocks
        counters["lookups"] += 1
