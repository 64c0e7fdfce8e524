"""Storing: reserve, copy, commit, with the next reservation made while a copy runs."""

import itertools
import logging
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from kvd import protocol
from kvd.client.attachment import Attachment, Session
from kvd.client.copying.job import Copier, Placement, Running, objects_per_job
from kvd.client.groups import Layout, all_below
from shm.headers import PAGE_BYTES

_FIRST_BATCH_BYTES = 128 << 20
"""Its copy lasts until the daemon has answered for the second."""
_log = logging.getLogger("kvd.client")


class Item(NamedTuple):
    """One object to store. `parent` is the key of the block before, or the chain's root for block 0.

    Priority 1 marks a resume point that should outlive others.
    """

    group: str
    block: int
    key: bytes
    parent: bytes
    slot: int
    priority: int = 0


class Batch(NamedTuple):
    """Checked items of one group, as columns."""

    layout: Layout
    slots: np.ndarray
    request: protocol.Reserve


def split(layout: Layout, items: Sequence[Item], first: bool) -> list[Batch]:
    """`first` begins a store. Its batches start small, since no copy runs until the first has its room."""
    # `zip` would make so many objects that the garbage collector runs.
    fields: list[Any] = list(itertools.chain.from_iterable(items))
    blocks, keys, parents, slots, priorities = (fields[number :: len(Item._fields)] for number in range(1, 6))
    if set(map(len, keys + parents)) != {protocol.KEY_BYTES}:
        raise ValueError(f"an item's key and parent must have {protocol.KEY_BYTES} bytes each")
    try:
        numbers = np.fromiter(blocks + slots, np.int64, 2 * len(items)).reshape(2, -1)
    except (TypeError, OverflowError):
        raise ValueError("an item's block and slot must be integers of at most 64 bits") from None
    if not all_below(numbers[0], 2**31) or not set(priorities) <= {0, 1}:
        raise ValueError("an item's block must be from 0 to 2**31 - 1, and its priority 0 or 1")
    slot_column, block_column = numbers[1], numbers[0].astype("<i4")
    layout.check_slots(slot_column)
    most = objects_per_job(layout)
    padded_bytes = -(-layout.spec.object_bytes // PAGE_BYTES) * PAGE_BYTES
    step = max(1, min(most, _FIRST_BATCH_BYTES // padded_bytes)) if first else most
    batches, start = [], 0
    while start < len(items):
        rows = slice(start, start + step)
        columns = b"".join(keys[rows]), b"".join(parents[rows]), block_column[rows].tobytes(), bytes(priorities[rows])
        batches.append(Batch(layout, slot_column[rows], protocol.Reserve(layout.index, *columns)))
        start, step = start + step, min(most, 2 * step)
    return batches


class _Store:
    def __init__(self, session: Session, copier: Copier, after: int | None) -> None:
        self._session = session
        self._copier = copier
        self._after = after
        self._copies: deque[tuple[Running, int, int]] = deque()
        self._commits: list[Future[protocol.Reply | None]] = []

    def run(self, batches: list[Batch]) -> None:
        connection = self._session.connection
        # Asked for two copies ahead, so that even a slow eviction leaves no gap on the bus.
        asked = deque(connection.ask(batch.request) for batch in batches[:2])
        try:
            for batch in batches:
                if not asked:
                    asked.append(connection.ask(batch.request))
                self._commit_copies(leave=1)
                request, answer = asked.popleft()
                if isinstance(reply := answer.result(), protocol.Reserved) and reply.objects.indices:
                    self._start_copy(batch, request, reply.objects)
        finally:
            for request, _ in asked:
                connection.release(request)
            self._commit_copies()

    def visible(self) -> int:
        replies = [commit.result() for commit in self._commits]
        return sum(reply.visible for reply in replies if isinstance(reply, protocol.Committed))

    def _start_copy(self, batch: Batch, request: int, reserved: protocol.Objects) -> None:
        try:
            place = Placement(reserved, batch.layout, self._session.pool, len(batch.slots))
            keys, rows = np.frombuffer(batch.request.keys, np.uint64).reshape(-1, 2), place.indices
            job = place.job(np.arange(len(rows)), keys.take(rows, axis=0), batch.slots.take(rows))
            self._copies.append((self._copier.store(job, self._after), request, batch.layout.group.first_part))
        except Exception:
            self._session.connection.release(request)
            raise

    def _commit_copies(self, leave: int = 0) -> None:
        while len(self._copies) > leave:
            running, request, first_part = self._copies.popleft()
            commit = protocol.Commit(request, first_part, running().tobytes())
            self._commits.append(self._session.connection.ask(commit)[1])


class Storer:
    """One thread, so that stores are done in the order of the calls."""

    def __init__(self, attachment: Attachment, copier: Copier) -> None:
        self._attachment = attachment
        self._copier = copier
        self._thread = ThreadPoolExecutor(1, "kvd-store", copier.enter_thread)

    def store(self, batches: list[Batch], after: int | None) -> Future[int]:
        return self._thread.submit(self._store, batches, after)

    def supersede(self, layout: Layout, keys: bytes) -> None:
        """Goes behind the stores asked for so far, which may be of these very keys."""
        self._thread.submit(self._supersede, protocol.Supersede(layout.index, keys))

    def close(self) -> None:
        self._thread.shutdown()

    def _store(self, batches: list[Batch], after: int | None) -> int:
        with self._attachment.copying() as session:
            if session is None or not batches:
                return 0
            store = _Store(session, self._copier, after)
            try:
                store.run(batches)
            except Exception as error:  # A store that is dropped costs only a later miss.
                _log.error("a store to kvd failed: %r", error)
            return store.visible()

    def _supersede(self, request: protocol.Supersede) -> None:
        if session := self._attachment.session:
            session.connection.send(request)
