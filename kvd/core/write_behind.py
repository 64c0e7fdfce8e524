"""Copies committed objects to one tier below RAM, in the order of their commits."""

from collections import deque
from collections.abc import Iterator

import numpy as np

from kvd.core.catalog import VISIBLE
from kvd.core.columns import grown
from kvd.core.ram.store import RamStore
from kvd.core.tier import Tier, Written
from kvd.protocol import DISK, TIER_NAMES

_SAVED, _QUEUED, _WRITING = range(3)
_WRITES_PER_TURN = 64  # requests get their turn in between
_RETRY_S = 30.0
_CHUNK_ROWS = 256


class WriteBehind:
    def __init__(self, store: RamStore, tier: Tier, tickets: Iterator[int]) -> None:
        self.tier = tier
        self.progress_s = 0.0  # when the tier last finished a write, or had none to do
        self._store, self._tickets = store, tickets
        self._state = np.zeros(0, np.uint8)
        self._failed = np.zeros(0, bool)
        self._queue: deque[np.ndarray] = deque()  # may name rows that have been evicted or saved since
        self._queued = 0
        self._writing: dict[int, int] = {}
        self._retried_s = 0.0
        self._loss_counter = f"unwritten_objects_{TIER_NAMES[tier.code]}"
        store.on_eviction.append(self.count_losses)
        self.catch_up()

    @property
    def losses(self) -> int:
        """How many objects have left RAM before this tier had them."""
        return self._store.counters[self._loss_counter]

    def count_losses(self, rows: np.ndarray) -> None:
        """These visible objects are about to leave RAM."""
        unwritten = (self.unsaved[rows] == _QUEUED) | self._failed[rows]
        self._store.counters[self._loss_counter] += int(np.count_nonzero(unwritten))

    def catch_up(self) -> None:
        """Queue all that the tier may lack, heads first. A server is not asked now: it skips what it has."""
        catalog, tier = self._store.catalog, self.tier
        rows = catalog.visible_rows()
        rows = rows[self.unsaved[rows] == _SAVED]
        if tier.code == DISK and (present := tier.find(next(self._tickets), catalog.key[rows])) is not None:
            rows = rows[~present]
        self.add(rows[np.argsort(catalog.block[rows], kind="stable")])

    @property
    def unsaved(self) -> np.ndarray:
        """A column that is not zero for the objects that wait to be written."""
        self._state = grown(self._state, self._store.catalog.numbers.end)
        self._failed = grown(self._failed, len(self._state))
        return self._state

    @property
    def ready(self) -> bool:
        return bool(self._queue) and self.tier.can_write()

    @property
    def idle(self) -> bool:
        return not self._queue and not self._writing

    def mark_saved(self, rows: np.ndarray) -> None:
        self.unsaved[rows] = _SAVED
        self._failed[rows] = False

    def add(self, rows: np.ndarray) -> None:
        self.mark_saved(rows)
        self._state[rows] = _QUEUED
        if self._queued > 2 * self._store.catalog.numbers.end:  # the tier is stuck, and the rows have been reused
            rows = np.flatnonzero(self._state == _QUEUED)
            self._queue.clear()
            self._queued = 0
        self._queue.extend(rows[start : start + _CHUNK_ROWS] for start in range(0, len(rows), _CHUNK_ROWS))
        self._queued += len(rows)

    def retry(self) -> None:
        rows = self._store.catalog.visible_rows()
        self.add(rows[(self.unsaved[rows] == _SAVED) & self._failed[rows]])

    def failed(self, rows: np.ndarray) -> int:
        return int(np.count_nonzero(self._failed[rows]))

    def pump(self, now_s: float) -> None:
        if self.idle:
            self.progress_s = now_s
        for _ in range(_WRITES_PER_TURN):
            if not self.ready:
                break
            rows = self._queue.popleft()
            self._queued -= len(rows)
            rows = rows[(self._state[rows] == _QUEUED) & (self._store.catalog.state[rows] == VISIBLE)]
            if len(rows) > 1:
                self._queue.appendleft(rows[1:])
                self._queued += len(rows) - 1
            if len(rows):
                ticket, row = next(self._tickets), int(rows[0])
                self._store.hold(rows[:1])
                self._state[row] = _WRITING
                self._writing[ticket] = row
                self.tier.write(ticket, *self._store.view(row))

    def written(self, event: Written, now_s: float) -> None:
        rows = np.array([self._writing.pop(event.ticket)])
        self.progress_s = now_s
        self._state[rows] = _SAVED
        self._failed[rows] = event.outcome == "failed"
        if event.outcome == "corrupt":
            self._store.counters["checksum_failures"] += 1
            self._store.drop(rows)
        self._store.release(rows)
        if event.outcome == "stored" and now_s - self._retried_s > _RETRY_S:
            self._retried_s = now_s
            if self._failed.any():
                self.retry()
