"""Has kvd read the hits of waiting requests from its disk and remote tiers into RAM."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from inferd.engine.commands import CancelLoad, Done, Release
from inferd.engine.scheduling.caching.cache import Cache
from inferd.engine.scheduling.caching.hits import block_sources, blocks_in, held_ranges
from inferd.engine.scheduling.sequence import Sequence
from inferd.engine.scheduling.slow_tiers.costs import RAM, Costs
from inferd.engine.scheduling.transfers import Transfers

RAM_SHARE = 0.25
"""The hits that were read ahead may fill so much of kvd's RAM. Stores and other engines need the rest."""
_LOOKUPS_AT_ONCE = 8


@dataclass
class _Reading:
    tiers: list[bytes] | None = None
    """The lookup's answer, once it is there."""
    wanted_bytes: float = 0
    """Of the whole hit in kvd, when it last found no room."""
    size_bytes: float | None = None
    """The same, once its reads have been asked for."""
    prefetch: int | None = None
    """While it is under way."""
    sources: np.ndarray | None = None


class ReadAhead:
    def __init__(self, cache: Cache, costs: Costs, transfers: Transfers | None) -> None:
        self._cache = cache
        self._costs = costs
        self._transfers = transfers
        self._readings: dict[Sequence, _Reading] = {}
        self._lookups = 0
        self._held_bytes = 0.0

    def advance(self, waiting: Iterable[Sequence]) -> None:
        """In the queue's order: a hit that has no room holds back those behind it."""
        if self._transfers is None or not self._costs.speeds:
            return
        for seq in waiting:
            if (reading := self._readings.get(seq)) is None:
                if self._lookups == _LOOKUPS_AT_ONCE:
                    return
                self._look_up(self._transfers, seq)
            elif reading.tiers and reading.size_bytes is None and not self._read(self._transfers, seq, reading):
                return

    def end(self, seq: Sequence) -> np.ndarray | None:
        """The sequence waits no longer. Returns the `block_sources` of what was read for it."""
        reading = self._readings.pop(seq, _Reading())
        self._held_bytes -= reading.size_bytes or 0
        if self._transfers is not None and reading.prefetch is not None:
            self._transfers.send(CancelLoad(reading.prefetch))
        return reading.sources

    def _look_up(self, transfers: Transfers, seq: Sequence) -> None:
        reading = self._readings[seq] = _Reading()

        def answered(done: Done) -> None:
            transfers.send(Release(done.id))
            self._lookups -= 1
            reading.tiers = done.tiers

        own = self._cache.find(seq, [])
        if own.blocks < len(keys := seq.resumable_keys):
            self._lookups += 1
            transfers.lookup(keys, held_ranges(self._cache.groups, own), answered, counts=False)

    def _read(self, transfers: Transfers, seq: Sequence, reading: _Reading) -> bool:
        """False if there is no room yet."""
        costs = self._costs
        if not self._has_room(reading.wanted_bytes):
            return False
        hit = self._cache.find(seq, reading.tiers or [])
        blocks = blocks_in(self._cache.groups, hit, costs.speeds)
        if not any(blocks):
            reading.size_bytes = 0
            return True
        end = np.array([hit.blocks])
        size_bytes = reading.wanted_bytes = sum(
            float(costs.bytes_in(tier, hit, end, optional)[0])
            for tier in (RAM, *costs.speeds)
            for optional in (False, True)
        )
        if not self._has_room(size_bytes):
            return False

        def read(_: Done) -> None:
            reading.prefetch = None

        self._held_bytes += size_bytes
        reading.size_bytes, reading.prefetch = size_bytes, transfers.prefetch(seq.keys, blocks, read)
        reading.sources = block_sources(self._cache.groups, hit)
        return True

    def _has_room(self, size_bytes: float) -> bool:
        """A hit that is larger than the whole share is read alone, as far as kvd's client allows."""
        return not self._held_bytes or self._held_bytes + size_bytes <= RAM_SHARE * self._costs.report.ram_bytes
