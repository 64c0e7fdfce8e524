"""The disk tier as the daemon's core sees it."""

import logging
import os
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from kvd.core.catalog import VISIBLE, Catalog
from kvd.core.tier import Event, Lost, Progressed, Read, Scrubbed, Stalled, Synced, Written
from kvd.errors import KvdError
from kvd.protocol import DISK, TIER_NAMES, TierStatus
from kvd.scope import Scope
from kvd.settings import Settings
from kvd.tiers.disk import objects
from kvd.tiers.disk.drive import Drive
from kvd.tiers.disk.erasures import Erasures
from kvd.tiers.disk.files import DriveFiles
from kvd.tiers.disk.gauge import Gauge
from kvd.tiers.disk.holdings import Holdings
from kvd.tiers.disk.writes import Writes
from kvd.tiers.stored import Damaged
from kvd.tiers.workers import Abandoned, Job, Lane, Workers
from shm.headers import PAGE_BYTES, GroupInfo, Header

log = logging.getLogger(__name__)

MAX_DRIVES = 64
THREADS = {Lane.READ: 8, Lane.WRITE: 8, Lane.QUICK: 1}  # for each drive; upkeep relies on its lane having one

_SCRUB_PAGES = (256 << 20) // PAGE_BYTES
_SCRUB_OBJECTS = 1024
_CLOSE_S = 2.0
_COUNTERS = (
    *("read_objects", "read_bytes", "written_objects", "written_bytes", "stored_bytes", "evicted_objects"),
    *("failed_writes", "corrupt_objects", "io_errors", "full_errors", "stalls", "losses", "discarded_records"),
)


def open_disks(settings: Settings, wake: Callable[[], None]) -> "DiskTier":
    disks = settings.disks
    if len(disks) > MAX_DRIVES:
        raise KvdError(f"got {len(disks)} --disk; the limit is {MAX_DRIVES}")
    tier = DiskTier(sum(disk.size_bytes for disk in disks), settings.compression == "zstd")
    try:
        for disk in disks:
            files = DriveFiles(disk.path)
            tier.holdings.add_drive(
                Drive(files, disk.size_bytes, Workers("disk", THREADS, settings.disk_timeout_s, wake))
            )
    except (OSError, KvdError) as error:
        tier.abort()
        if isinstance(error, OSError):
            raise KvdError(f"cannot use {disk.path} as a disk folder: {error.strerror}") from None
        raise
    return tier


class DiskTier:
    code = DISK

    def __init__(self, capacity_bytes: int, compress: bool) -> None:
        self.holdings = Holdings(capacity_bytes)
        self.drives, self._catalog = self.holdings.drives, self.holdings.catalog
        self.catalog: Catalog | None = self._catalog
        self._events: deque[Event] = deque()  # Workers append their reads' progress.
        self._writes = Writes(self.holdings, compress, self._events.append)
        self._erasures = Erasures(self.holdings, self._writes, self._events.append)
        self._gauge = Gauge(self.holdings, self._events.append)

    def find(self, ticket: int, keys: np.ndarray) -> np.ndarray:
        return self.holdings.readable(self._catalog.find(keys))

    def use(self, keys: np.ndarray, resume_point: bool) -> None:
        self.holdings.eviction.use(keys, resume_point)

    def supersede(self, keys: np.ndarray) -> None:
        self.holdings.eviction.supersede(keys)

    def read(self, ticket: int, group: GroupInfo, key: bytes, buffers: Sequence[memoryview]) -> None:
        row = self.holdings.row(key)
        if row < 0 or not self.holdings.written[row] or not (drive := self.holdings.drive(row)).usable:
            self._events.append(Read(ticket, None))
            return

        def done(result: Any) -> None:
            if good := self._settle(row, result):
                drive.counters["disk_read_objects"] += 1
                drive.counters["disk_read_bytes"] += group.object_bytes
            self._events.append(Read(ticket, result if good else None))

        def progressed(size_bytes: int) -> None:
            self._events.append(Progressed(ticket, size_bytes))

        steps = objects.read(self.holdings.hold(row), group, key, buffers, progressed)
        drive.workers.submit(Lane.READ, Job(steps, done, lambda: self._events.append(Stalled(ticket))))

    def can_write(self) -> bool:
        return self._writes.has_room()

    def write(self, ticket: int, header: Header, buffers: Sequence[memoryview]) -> None:
        """Another generation is replaced: an engine computes an object again when the old one was of no use."""
        row = self._row_of(header.key, header.generation)
        if row >= 0 and self.holdings.written[row]:
            self._events.append(Written(ticket, "stored"))
        else:
            self._writes.add(ticket, header, buffers)

    def drop(self, key: bytes, generation: int) -> None:
        if (row := self._row_of(key, generation)) >= 0:
            self.holdings.forget(np.array([row]))

    def erase(self, ticket: int, scope: Scope) -> None:
        self._erasures.add(ticket, scope)

    def saved_groups(self) -> list[bytes]:
        return [drive.found_groups for drive in self.drives]

    def save_groups(self, data: bytes) -> None:
        for drive in self.drives:
            drive.save_groups(data)

    def pin(self, namespace: str, pinned: bool) -> None:
        names = self.holdings.eviction.pinned
        (names.add if pinned else names.discard)(namespace)

    def sync(self, ticket: int) -> None:
        answers: list[bool] = []

        def done(ok: bool) -> None:
            answers.append(ok)
            if len(answers) == len(self.drives):
                self._events.append(Synced(ticket, all(answers)))

        for drive in self.drives:
            drive.sync(done)

    def scrub(self, ticket: int, cursor: int) -> None:
        catalog, rest = self._catalog, slice(cursor, self._catalog.numbers.end)
        rows = cursor + np.flatnonzero((catalog.state[rest] == VISIBLE) & self.holdings.written[rest])[:_SCRUB_OBJECTS]
        rows = catalog.first_reaching(rows, _SCRUB_PAGES)
        if not len(rows):
            self._events.append(Scrubbed(ticket, None, 0, 0))
        good: dict[int, bool] = {}

        def answer(row: int, ok: bool) -> None:
            if row not in good:
                good[row] = ok
                if len(good) == len(rows):
                    if bad := len(rows) - sum(good.values()):
                        self._events.append(Lost())
                    self._events.append(Scrubbed(ticket, int(rows[-1]) + 1, len(rows), bad))

        def done(row: int, result: Any) -> None:
            answer(row, self._settle(row, result))

        for row in rows.tolist():
            group, key = catalog.groups[catalog.group[row]], catalog.key[row].tobytes()
            job = Job(
                objects.scrub(self.holdings.hold(row), group, key), partial(done, row), partial(answer, row, False)
            )
            self.holdings.drive(row).workers.submit(Lane.WRITE, job)

    def poll(self, now_s: float) -> list[Event]:
        for drive in self.drives:
            was_lost = drive.lost
            drive.poll(now_s)
            if was_lost and not drive.lost:
                self._events.append(Lost())
        self._erasures.advance()
        if not self._erasures.holds_writes_back:
            self._writes.start()
        for drive in self.drives:
            drive.keep_up(partial(self.holdings.forget_drive, drive))
        if self._writes.idle:
            self._gauge.advance()
        return [self._events.popleft() for _ in range(len(self._events))]

    def status(self) -> list[TierStatus]:
        return [
            TierStatus(
                tier=TIER_NAMES[DISK],
                location=os.fsencode(drive.files.path).decode(errors="backslashreplace"),
                capacity_bytes=drive.size_bytes,
                used_bytes=drive.used_pages * PAGE_BYTES,
                objects=drive.objects,
                healthy=drive.usable and not drive.failing and not drive.full,
            )
            for drive in self.drives
        ]

    def counters(self) -> dict[str, int]:
        totals = sum((drive.counters for drive in self.drives), Counter(self._writes.counters))
        return {f"disk_{name}": totals[f"disk_{name}"] for name in _COUNTERS}

    def close(self) -> None:
        """Gives the writes under way a moment to end and to reach the index."""
        deadline_s = time.monotonic() + _CLOSE_S
        while time.monotonic() < deadline_s:
            if self._writes.idle and all(drive.idle for drive in self.drives if drive.usable):
                break
            time.sleep(0.002)
            self.poll(time.monotonic())
        self.abort()

    def abort(self) -> None:
        for drive in self.drives:
            if drive.workers.close(0 if drive.workers.stalled else _CLOSE_S):
                drive.files.close()

    def _row_of(self, key: bytes, generation: int) -> int:
        row = self.holdings.row(key)
        return row if row >= 0 and int(self._catalog.generation[row]) == generation else -1

    def _settle(self, row: int, result: Any) -> bool:
        """Ends a read, and drops the object if it is bad."""
        drive, keep = self.holdings.drive(row), isinstance(result, Header | Abandoned)
        if not keep and not isinstance(result, Damaged):
            drive.note_error(result)
        elif not keep and self._catalog.state[row] == VISIBLE:
            drive.counters["disk_corrupt_objects"] += 1
            if (count := drive.counters["disk_corrupt_objects"]).bit_count() == 1:  # so that the log is not flooded
                log.warning("%s: dropped an object because %s (%d so far)", drive, result, count)
        self.holdings.release(row, keep)
        return isinstance(result, Header)
