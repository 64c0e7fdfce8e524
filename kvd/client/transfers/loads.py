"""Loading: first what the lookup leased in RAM, then the rest, fetched from lower tiers a window at a time."""

import logging
from collections import deque
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from kvd import protocol
from kvd.client.copying.job import Copier, Job, Placement, Running, objects_per_job, rehearse
from kvd.client.groups import Layout
from kvd.client.link.attachment import Attachment, Session
from kvd.client.match import Match

FETCHING_LOADS = 2
WINDOWS_IN_FLIGHT = 3
_GROWTH = 4
"""The first two windows are smaller by this factor each, so that a tier which has turned slow shows it soon."""
_log = logging.getLogger("kvd.client")


class Transfer:
    """A load under way."""

    future: Future[set[tuple[str, int]]]
    """The (group, block), or by key the (group, row), that did not arrive valid. After it nothing writes to a slot."""

    def __init__(self, wanted: list["Wanted"]) -> None:
        self._wanted = wanted
        self.future = Future()
        self.future.set_running_or_notify_cancel()
        self._cancelled: Future[Any] = Future()

    @property
    def missing_bytes(self) -> int:
        """Of the whole objects that have not arrived yet."""
        return sum(wanted.missing * wanted.layout.spec.object_bytes for wanted in self._wanted)

    def cancel(self) -> None:
        """Start no further copies. The slots are still in use until `future` is done."""
        with suppress(InvalidStateError):
            self._cancelled.set_result(None)


@dataclass
class Wanted:
    """The objects of one group that a load asks for; the arrays have a row for each."""

    layout: Layout
    blocks: np.ndarray
    slots: np.ndarray

    def __post_init__(self) -> None:
        self.tried = np.zeros(len(self.blocks), bool)
        self.arrived = np.zeros(len(self.blocks), bool)
        self.missing = len(self.blocks)  # so that a load which went well ends without looking at the arrays


@dataclass
class _Copy:
    wanted: Wanted
    rows: np.ndarray
    job: Job
    expected: np.ndarray
    running: Running


class _Load:
    def __init__(
        self, transfer: Transfer, copier: Copier, match: Match, wanted: list[Wanted], after: int | None
    ) -> None:
        self.transfer = transfer
        self._copier = copier
        self._match = match
        self._keys = {one.layout: match._keys(one.layout.index) for one in wanted}
        # The lease is this load's from now on: the caller's `release` must not end it under a copy.
        self._lease, match._lease = match._lease, None
        self._wanted = wanted
        self._after = after
        self._copies: deque[_Copy] = deque()
        self._asked_bytes = 0

    def copy_leased(self, session: Session | None) -> None:
        if self._lease is None or self._lease[0] is not session:
            return
        session, request, leased = self._lease
        try:
            for wanted in self._wanted:
                rows = np.arange(len(wanted.blocks))
                self._start_copies(session, wanted, leased[wanted.layout.index], rows, wanted.blocks)
        finally:
            self._finish_copies(session)
            session.connection.release(request)

    def needs_fetch(self) -> bool:
        untried = any(wanted.missing and len(self._untried(wanted)) for wanted in self._wanted)
        return untried and not self.transfer._cancelled.done()

    def fetch(self, session: Session | None) -> None:
        if session is None:
            return
        # Large objects go first, so that the tier reads others while they are checked and copied.
        largest_first = sorted(self._wanted, key=lambda wanted: -wanted.layout.spec.object_bytes)
        unasked = deque((wanted, rows) for wanted in largest_first if len(rows := self._untried(wanted)))
        asked: dict[Future[protocol.Reply | None], tuple[Wanted, np.ndarray, int]] = {}
        try:
            while not self.transfer._cancelled.done():
                while unasked and len(asked) < WINDOWS_IN_FLIGHT:
                    wanted, rows = self._take_window(session, unasked)
                    keys = self._keys[wanted.layout][wanted.blocks[rows]].tobytes()
                    fetch = protocol.Fetch(wanted.layout.index, keys, partial=True)
                    request, answer = session.fetch(fetch)
                    asked[answer] = wanted, rows, request
                if not asked:
                    break
                # In any order, or the tier would run out of work behind a window that takes long.
                wait([*asked, self.transfer._cancelled], return_when=FIRST_COMPLETED)
                if self.transfer._cancelled.done():
                    break
                wanted, rows, request = asked[answer := next(filter(Future.done, asked))]
                if isinstance(reply := answer.result(), protocol.Fetched):
                    self._start_copies(session, wanted, reply.leased, rows, np.arange(len(rows)))
                    self._finish_copies(session)
                    if 0 < len(postponed := np.frombuffer(reply.postponed, "<i4")) < len(rows):
                        unasked.appendleft((wanted, rows[postponed]))
                session.connection.release(request)
                del asked[answer]
        finally:
            self._finish_copies(session)
            for _, _, request in asked.values():
                session.connection.release(request)

    def resolve(self) -> None:
        self.transfer.future.set_result(
            {
                (wanted.layout.spec.name, block)
                for wanted in self._wanted
                if wanted.missing
                for block in wanted.blocks[~wanted.arrived].tolist()
            }
        )

    def _tiers(self, wanted: Wanted) -> np.ndarray:
        name = wanted.layout.spec.name
        return np.frombuffer(self._match.tiers[name] + self._match.loose[name], np.uint8)[wanted.blocks]

    def _untried(self, wanted: Wanted) -> np.ndarray:
        return np.flatnonzero(~wanted.tried & (self._tiers(wanted) != protocol.NOWHERE))

    def _take_window(self, session: Session, unasked: deque[tuple[Wanted, np.ndarray]]) -> tuple[Wanted, np.ndarray]:
        wanted, rows = unasked.popleft()
        object_bytes = wanted.layout.spec.object_bytes
        full_bytes = min(session.window_bytes, session.fetch_bytes(int(self._tiers(wanted)[rows].max())))
        grown_bytes = max(full_bytes // _GROWTH**2, _GROWTH * self._asked_bytes)
        count = session.objects_per_fetch(object_bytes, min(full_bytes, grown_bytes))
        self._asked_bytes += min(count, len(rows)) * object_bytes
        if count < len(rows):
            unasked.appendleft((wanted, rows[count:]))
        return wanted, rows[:count]

    def _start_copies(
        self, session: Session, wanted: Wanted, leased: protocol.Objects, rows: np.ndarray, indices: np.ndarray
    ) -> None:
        """Copy those of `rows` that are leased; `indices` are their numbers in the request that leased them."""
        layout = wanted.layout
        placement = Placement(leased, layout, session.pool, len(self._keys[layout]) + len(rows))
        rows, picks = placement.find(indices, rows)
        wanted.tried[rows] = True
        step = objects_per_job(layout)
        for start in range(0, len(rows), step):
            # One copy runs and one waits behind it, so the bus is never idle and a cancellation is soon obeyed.
            self._finish_copies(session, leave=1)
            if self.transfer._cancelled.done():
                return
            job_rows, job_picks = rows[start : start + step], picks[start : start + step]
            keys = self._keys[layout].take(wanted.blocks.take(job_rows), axis=0)
            job = placement.job(job_picks, keys, wanted.slots.take(job_rows, axis=0))
            expected = placement.checksums(job_picks)
            self._copies.append(_Copy(wanted, job_rows, job, expected, self._copier.load(job, self._after)))

    def _finish_copies(self, session: Session, leave: int = 0) -> None:
        while len(self._copies) > leave:
            copy = self._copies.popleft()
            checksums = copy.running()
            if checksums.tobytes() == copy.expected.tobytes():
                copy.wanted.arrived[copy.rows] = True
                copy.wanted.missing -= len(copy.rows)
            else:
                skipped = np.tile(copy.job.slots < 0, checksums.shape[1] // copy.job.slots.shape[1])
                valid = ((checksums == copy.expected) | skipped).all(axis=1)
                copy.wanted.arrived[copy.rows] = valid
                copy.wanted.missing -= int(valid.sum())
                if valid.all():
                    continue
                keys, generations = copy.job.keys[~valid], copy.job.generations[~valid]
                _log.warning("%d objects of cache group %r failed validation", len(keys), copy.job.layout.spec.name)
                session.connection.send(protocol.Invalid(copy.job.layout.index, keys.tobytes(), generations.tobytes()))


class Loader:
    """Hits in RAM share one bus, so they go in order. Fetches have threads of their own and never hold them up."""

    def __init__(self, attachment: Attachment, copier: Copier, any_layout: Layout) -> None:
        self._attachment = attachment
        self._copier = copier
        self._from_ram = ThreadPoolExecutor(1, "kvd-load", copier.enter_thread)
        self._from_below = ThreadPoolExecutor(FETCHING_LOADS, "kvd-fetch", copier.enter_thread)
        self._from_ram.submit(rehearse, copier, any_layout).result()

    def load(self, match: Match, wanted: list[Wanted], after: int | None) -> Transfer:
        transfer = Transfer(wanted)
        self._from_ram.submit(self._begin, _Load(transfer, self._copier, match, wanted, after))
        return transfer

    def load_when_found(self, found: Future[Match], wanted: list[Wanted], after: int | None) -> Transfer:
        """The load joins the queue only with its match, so that a slow tier's answer holds up no other."""
        transfer = Transfer(wanted)

        def begin(_: Future[Match]) -> None:
            self._from_ram.submit(self._begin, _Load(transfer, self._copier, found.result(), wanted, after))

        found.add_done_callback(begin)
        return transfer

    def close(self) -> None:
        self._from_ram.shutdown()
        self._from_below.shutdown()

    def _begin(self, load: _Load) -> None:
        self._run(load.copy_leased)
        if load.needs_fetch():
            self._from_below.submit(self._end, load)
        else:
            load.resolve()

    def _end(self, load: _Load) -> None:
        self._run(load.fetch)
        load.resolve()

    def _run(self, phase: Callable[[Session | None], None]) -> None:
        try:
            with self._attachment.copying() as session:
                phase(session)
        except Exception as error:  # The engine recomputes what did not arrive.
            _log.error("a load from kvd failed: %r", error)
