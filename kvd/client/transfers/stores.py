"""Storing: reserve, copy, commit, with the next reservation made while a copy runs."""

import enum
import logging
import threading
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from kvd import protocol
from kvd.client.columns import Columns
from kvd.client.copying.job import Copier, Event, Job, Placement, Running, objects_per_job
from kvd.client.groups import Layout, all_below, count_keys, integers
from kvd.client.link.attachment import Attachment, Session
from kvd.printable import printable
from kvd.protocol import KEY_BYTES
from shm.headers import PAGE_BYTES

_FIRST_BATCH_BYTES = 128 << 20
"""Its copy lasts until the daemon has answered for the second."""
_log = logging.getLogger("kvd.client")


class Outcome(enum.IntEnum):
    """What became of one object of a store."""

    DROPPED = 0
    """There was no daemon or no room, the copy failed, or this rank does not write."""
    STORED = 1
    """This client's parts are in."""
    PRESENT = 2
    """RAM had the object already."""


class Batch(NamedTuple):
    """Checked objects of one group, from row `start` of their columns on."""

    layout: Layout
    start: int
    slots: np.ndarray
    request: protocol.Reserve


def split(layout: Layout, columns: Columns, tenant: int, urgent: bool, first: bool) -> list[Batch]:
    """`first` begins a store. Its batches start small, since no copy runs until the first has its room."""
    count = count_keys(columns.keys)
    slots = layout.checked_slots(columns.slots, count)
    complaint = "an object's block must be an integer from 0 to 2**31 - 1, and its priority 0 or 1"
    blocks, priorities = integers(columns.blocks, complaint), integers(columns.priorities, complaint)
    if blocks.shape != (count,) or priorities.shape not in ((), (count,)) or count_keys(columns.parents) != count:
        raise ValueError(f"a store of {count} keys needs as many blocks, parents and priorities")
    priorities = np.full(count, priorities)
    if not all_below(blocks, 2**31) or not all_below(priorities, 2):
        raise ValueError(complaint)
    numbers = blocks.astype("<i4"), priorities.astype(np.uint8)
    most = objects_per_job(layout)
    padded_bytes = -(-layout.spec.object_bytes // PAGE_BYTES) * PAGE_BYTES
    step = max(1, min(most, _FIRST_BATCH_BYTES // padded_bytes)) if first else most
    batches, start = [], 0
    while start < count:
        rows, span = slice(start, start + step), slice(start * KEY_BYTES, (start + step) * KEY_BYTES)
        keys, parents = bytes(columns.keys[span]), bytes(columns.parents[span])
        blocks_and_priorities = numbers[0][rows].tobytes(), numbers[1][rows].tobytes()
        request = protocol.Reserve(layout.index, keys, parents, *blocks_and_priorities, tenant, urgent)
        batches.append(Batch(layout, start, slots[rows], request))
        start, step = start + step, min(most, 2 * step)
    return batches


class Storing:
    """A store under way. Once `future` or `visible` is done, its slots may be reused."""

    future: Future[dict[str, bytes]]
    """For each group, an `Outcome` for each row."""
    visible: Future[int]
    """The number of objects that this store made visible."""
    read: Future[Event | None]
    """Done once the last copy has been queued: the CUDA event after which no slot is read. None means already."""

    def __init__(self, copier: Copier) -> None:
        self.future, self.visible, self.read = Future(), Future(), Future()
        for future in (self.future, self.visible, self.read):
            future.set_running_or_notify_cancel()
        self._copier = copier
        self._lock = threading.RLock()
        self._event: Event | None = None

    def cancel(self) -> None:
        """Start no further copies, and drop their objects. `read` is done afterwards."""
        with self._lock:
            if not self.read.done():
                self.read.set_result(self._event)

    def make_wait(self, stream: int, timeout_s: float) -> None:
        """Let what is queued on this CUDA stream from now on, or on a CPU what the caller does next, reuse the slots.

        The caller waits until the copies have been queued, not until they end. After `timeout_s` the rest is dropped.
        """
        wait([self.read], timeout_s)
        self.cancel()
        if (event := self.read.result()) is not None:
            self._copier.make_wait(stream, event)

    def _start_copy(self, job: Job, after: int | None) -> Running | None:
        with self._lock:
            if self.read.done():
                return None
            running = self._copier.store(job, after)
            self._event = self._copier.mark_stores()
            return running


class _Store:
    def __init__(self, storing: Storing, counts: Mapping[str, int], after: int | None) -> None:
        self._storing = storing
        self._after = after
        self.refusals: set[str] = set()
        self._outcomes = {name: np.zeros(count, np.uint8) for name, count in counts.items()}
        self._copies: deque[tuple[Running, int, Batch, np.ndarray]] = deque()
        self._commits: list[tuple[Future[protocol.Reply | None], Batch, np.ndarray]] = []

    def run(self, session: Session, batches: list[Batch]) -> None:
        connection = session.connection
        # Asked for two copies ahead, so that even a slow eviction leaves no gap on the bus.
        asked = deque(connection.ask(batch.request) for batch in batches[:2])
        try:
            for batch in batches:
                if self._storing.read.done():
                    break
                if not asked:
                    asked.append(connection.ask(batch.request))
                self._commit_copies(session, leave=1)
                request, answer = asked[0]
                reply = answer.result()
                reserved = reply.objects if isinstance(reply, protocol.Reserved) else protocol.Objects()
                if reserved.indices and not self._start_copy(session, batch, request, reserved):
                    break
                asked.popleft()
                if isinstance(reply, protocol.Reserved):
                    self._note_present(batch, reply)
                    self.refusals.add(reply.reason)
        finally:
            self._storing.cancel()
            for request, _ in asked:
                connection.release(request)
            self._commit_copies(session)

    def resolve(self) -> None:
        visible = 0
        for answer, batch, rows in self._commits:
            if isinstance(reply := answer.result(), protocol.Committed):
                self._outcomes_of(batch)[rows] = Outcome.STORED
                visible += reply.visible
        self._storing.cancel()
        self._storing.visible.set_result(visible)
        self._storing.future.set_result({name: column.tobytes() for name, column in self._outcomes.items()})

    def _outcomes_of(self, batch: Batch) -> np.ndarray:
        return self._outcomes[batch.layout.spec.name][batch.start : batch.start + len(batch.slots)]

    def _note_present(self, batch: Batch, reply: protocol.Reserved) -> None:
        present = np.ones(len(batch.slots), bool)
        for indices in (reply.objects.indices, reply.refused_indices):
            present[np.frombuffer(indices, "<i4")] = False
        self._outcomes_of(batch)[present] = Outcome.PRESENT

    def _start_copy(self, session: Session, batch: Batch, request: int, reserved: protocol.Objects) -> bool:
        place = Placement(reserved, batch.layout, session.pool, len(batch.slots))
        keys, rows = np.frombuffer(batch.request.keys, np.uint64).reshape(-1, 2), place.indices
        job = place.job(np.arange(len(rows)), keys.take(rows, axis=0), batch.slots.take(rows, axis=0))
        if running := self._storing._start_copy(job, self._after):
            self._copies.append((running, request, batch, rows))
        return running is not None

    def _commit_copies(self, session: Session, leave: int = 0) -> None:
        while len(self._copies) > leave:
            running, request, batch, rows = self._copies.popleft()
            commit = protocol.Commit(request, batch.layout.first_part, running().tobytes())
            self._commits.append((session.connection.ask(commit)[1], batch, rows))


class Storer:
    """One thread, so that stores are done in the order of the calls."""

    def __init__(self, attachment: Attachment, copier: Copier) -> None:
        self._attachment = attachment
        self._copier = copier
        self._logged_refusals = {""}
        self._thread = ThreadPoolExecutor(1, "kvd-store", copier.enter_thread)

    def store(self, counts: Mapping[str, int], batches: list[Batch], after: int | None) -> Storing:
        """`counts` gives the number of rows of each group."""
        storing = Storing(self._copier)
        self._thread.submit(self._store, _Store(storing, counts, after), batches)
        return storing

    def after_stores(self, action: Callable[[], object]) -> None:
        """For a message that must not overtake the stores asked for so far, which may be of what it names."""
        with suppress(RuntimeError):  # The client is closing, and the daemon then expects nothing more of it.
            self._thread.submit(action)

    def close(self) -> None:
        self._thread.shutdown()

    def _store(self, store: _Store, batches: list[Batch]) -> None:
        try:
            with self._attachment.copying() as session:
                if session:
                    store.run(session, batches)
        except Exception as error:  # A store that is dropped costs only a later miss.
            _log.error("a store to kvd failed: %r", error)
        for reason in store.refusals - self._logged_refusals:
            _log.warning("kvd refuses to store: %s", printable(reason))
        self._logged_refusals |= store.refusals
        store.resolve()
