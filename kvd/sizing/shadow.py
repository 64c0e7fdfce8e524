"""A cache of another size that holds keys and no bytes, under the daemon's own eviction policy.

To stay small beside a tier of terabytes, it keeps a chain as spans of several blocks, each under the key of its last.
Spans end at a regular stride, and wherever a later request is likely to part from the chain: where prompts and replies
ended, at snapshots, and at known forks.
"""

import numpy as np

from kvd.core.catalog import Catalog, as_keys
from kvd.core.eviction import Eviction
from kvd.sizing.events import Asked, Model
from shm.headers import PAGE_BYTES, GroupInfo

_UNITS = 1 << 17  # The real tier has so many units of room. Nothing takes less than one, which bounds the rows.
_SPAN_UNITS = 16
_SNAPSHOT_TAG = b"snapshot" * 2
_SIZE_BITS = 5  # Each size needs a group in the catalog, so sizes are rounded to so many leading bits.


class Shadow:
    def __init__(self, tier_bytes: int, scale: float) -> None:
        self._unit_bytes, self._capacity_units = tier_bytes / _UNITS, int(scale * _UNITS)
        self._catalog = Catalog()
        self._eviction = Eviction(self._catalog, self._capacity_units)
        self._groups: dict[tuple[int, bool, bool], int] = {}

    def serve(self, asked: Asked) -> int:
        """Returns the blocks that would have been hit, and stores what the engine would then have computed."""
        model, chain = asked.model, as_keys(asked.chain)
        held = self._catalog.find(chain, False) >= 0
        resumed = fork = max(_end(held), asked.engine_blocks)
        ends = self._ends(model, held | self._eviction.remembers(chain))
        # The next turn of a chat often parts from this prompt in its last block, where the generation prompt stood.
        ends[[end - 1 for end in (asked.hit_blocks, asked.fork_blocks, len(chain) - 1) if end]] = True
        self._eviction.use(chain[ends])
        snapshots = []
        if model.snapshot_bytes:
            resumed = self._resume(chain, fork, asked.engine_blocks)
            # The engine offers the snapshots that it took. With this cache, it would have taken these as well.
            snapshots = [asked.hit_blocks, *[fork] * (abs(fork - asked.fork_blocks) >= self._stride(model))]
        self._store(model, chain, ends, held, {end: 1 for end in snapshots if end > resumed})
        return resumed

    def offer(self, model: Model, chain: np.ndarray, snapshots: dict[int, int]) -> None:
        """Stores a chain, and the snapshots with these positions and priorities."""
        held = self._catalog.find(chain, False) >= 0
        ends = self._ends(model, held)
        ends[[end - 1 for end in snapshots]] = True
        self._store(model, chain, ends, held, snapshots)

    def touch(self, keys: np.ndarray, snapshots: bool) -> None:
        keys = _snapshot_keys(keys) if snapshots else keys
        if len(keys := keys[self._catalog.find(keys, snapshots) >= 0]):
            self._eviction.use(keys, snapshots)

    def supersede(self, keys: np.ndarray, snapshots: bool) -> None:
        self._eviction.supersede(_snapshot_keys(keys) if snapshots else keys)

    def _stride(self, model: Model) -> int:
        return max(1, int(_SPAN_UNITS * self._unit_bytes / model.block_bytes))

    def _ends(self, model: Model, known: np.ndarray) -> np.ndarray:
        ends, stride = known.copy(), self._stride(model)
        ends[stride - 1 :: stride] = ends[-1] = True
        return ends

    def _resume(self, chain: np.ndarray, fork: int, engine_blocks: int) -> int:
        """Like a real lookup, this uses the last snapshot that is there, and the last that is only remembered."""
        keys = _snapshot_keys(chain)
        resumed = max(_end(self._catalog.find(keys[:fork], True) >= 0), engine_blocks)
        for end in sorted({resumed, max(resumed, _end(self._eviction.remembers(keys)))} - {0}):
            self._eviction.use(keys[end - 1 : end], True)
        return resumed

    def _store(
        self, model: Model, chain: np.ndarray, ends: np.ndarray, held: np.ndarray, snapshots: dict[int, int]
    ) -> None:
        lasts = np.flatnonzero(ends)
        lengths = np.diff(lasts, prepend=-1)
        if len(new := np.flatnonzero(~held[lasts])):
            sizes = lengths[new].tolist()
            groups = {size: self._group(model, size * model.block_bytes, False) for size in set(sizes)}
            # For eviction, block 0 is what needs no parent.
            positions = np.where(new > 0, lasts[new], 0)
            self._add(
                chain[lasts[new]], chain[lasts[new - 1]], np.array([groups[size] for size in sizes]), positions, 0
            )
        catalog = self._catalog
        if snapshots:
            places = np.array([*snapshots])
            # Eviction weighs a snapshot against its position times the size of the span that it hangs on.
            span_bytes = catalog.pages(catalog.find(chain[places - 1], False)) * self._unit_bytes
            positions = np.maximum(np.round(places * model.block_bytes / span_bytes) - 1, 0)
            keys, group = _snapshot_keys(chain[places - 1]), self._group(model, model.snapshot_bytes, True)
            self._add(keys, keys, group, positions, np.array([*snapshots.values()]))
        while (excess := int(catalog.group_rows @ catalog.group_pages) - self._capacity_units) > 0:
            victims = self._eviction.victims(excess)
            catalog.hide(victims)
            catalog.remove(victims)

    def _add(
        self,
        keys: np.ndarray,
        parents: np.ndarray,
        group: np.ndarray | int,
        block: np.ndarray,
        priority: np.ndarray | int,
    ) -> None:
        rows = self._catalog.add(len(keys), key=keys, parent=parents, group=group, block=block, priority=priority)
        won = self._catalog.publish(rows)
        self._catalog.remove(rows[~won])
        if won.any():
            self._eviction.admit(rows[won])

    def _group(self, model: Model, size_bytes: int, snapshot: bool) -> int:
        units = min(max(round(size_bytes / self._unit_bytes), 1), self._capacity_units + 1)
        step = 1 << max(units.bit_length() - _SIZE_BITS, 0)
        kind = round(units / step) * step, snapshot, bool(model.snapshot_bytes)
        if kind not in self._groups:
            # Eviction finds a snapshot's span by the difference between its group's tag and its lead's.
            tag = len(self._groups).to_bytes(16)
            lead = _snapshot_keys(as_keys(tag)).tobytes() if snapshot else tag
            info = GroupInfo(tag, "", "", "", "state" if snapshot else "paged", kind[0] * PAGE_BYTES, 1, lead, kind[2])
            self._groups[kind] = self._catalog.group_id(info)
        return self._groups[kind]


def _end(present: np.ndarray) -> int:
    """The position after the last that is present. Chains are evicted tail first, so there are no gaps before it."""
    return len(present) - int(present[::-1].argmax()) if present.any() else 0


def _snapshot_keys(keys: np.ndarray) -> np.ndarray:
    return keys ^ as_keys(_SNAPSHOT_TAG)
