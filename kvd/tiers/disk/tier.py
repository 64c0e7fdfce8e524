"""One catalog and one eviction order over all drives. Objects are spread over them, so that they work side by side."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from kvd.core.catalog import HIDDEN, VISIBLE, Catalog, as_keys
from kvd.core.columns import grown
from kvd.core.eviction import Eviction
from kvd.core.tier import Event, Read, Scrubbed, Stalled, Synced, Written
from kvd.errors import KvdError
from kvd.protocol import DISK, TIER_NAMES, TierStatus
from kvd.settings import Settings
from kvd.tiers.disk import objects
from kvd.tiers.disk.drive import Drive
from kvd.tiers.disk.files import DriveFiles
from kvd.tiers.stored import BadSource, Damaged
from kvd.tiers.workers import Abandoned, Job, Lane, Workers
from shm.headers import PAGE_BYTES, GroupInfo, Header

log = logging.getLogger(__name__)

MAX_DRIVES = 64
THREADS = {Lane.READ: 8, Lane.WRITE: 4, Lane.QUICK: 1}  # for each drive; upkeep relies on its lane having one

_MAX_GROUPS = 1 << 16
_HEADS_TRIED = 64  # for each group, spread over its objects
_WRITES_IN_FLIGHT = 64
_WRITE_PAGES_IN_FLIGHT = (64 << 20) // PAGE_BYTES  # for each drive; RAM cannot evict these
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
            tier.add_drive(Drive(files, disk.size_bytes, Workers("disk", THREADS, settings.disk_timeout_s, wake)))
    except (OSError, KvdError) as error:
        tier.abort()
        if isinstance(error, OSError):
            raise KvdError(f"cannot use {disk.path} as a disk folder: {error.strerror}") from None
        raise
    return tier


class DiskTier:
    """A row is in the catalog from the start of its write, so that eviction never takes its children for orphans."""

    code = DISK

    def __init__(self, capacity_bytes: int, compress: bool) -> None:
        self.drives: list[Drive] = []
        self.catalog = Catalog()
        self._capacity_pages = capacity_bytes // PAGE_BYTES
        self._eviction = Eviction(self.catalog, self._capacity_pages)
        self._compress = compress
        self._first_slot = np.zeros(0, np.int32)
        self._ready = np.zeros(0, bool)
        self._sequence = self._writes = 0
        self._events: list[Event] = []
        self._counters = Counter({f"disk_{name}": 0 for name in _COUNTERS})

    def add_drive(self, drive: Drive) -> None:
        """Takes on what the drive holds."""
        self.drives.append(drive)
        records, slots, _ = drive.load()
        firsts = slots[records["before"][slots] == 0]
        self._sequence = max(self._sequence, int(records["sequence"][firsts].max(initial=0)))
        groups = self._read_groups(drive, records, firsts)
        self._counters["disk_corrupt_objects"] += int(np.count_nonzero(groups < 0))
        drive.free(firsts[groups < 0])
        firsts, groups = firsts[groups >= 0], groups[groups >= 0]
        if not len(firsts):
            return
        columns = {name: records[name][firsts] for name in ("key", "parent", "generation", "block", "priority")}
        rows = self._add(firsts, group=groups, arena=len(self.drives) - 1, **columns)
        self._ready[rows] = True
        won = self.catalog.publish(rows)
        self._forget(rows[~won])
        rows = rows[won]
        # Uses are not recorded on disk, so the order of writing stands in for them, on all drives alike.
        self._eviction.admit(rows)
        pages = self.catalog.pages(rows)
        self.catalog.used_at[rows] = np.cumsum(pages) * (self._capacity_pages / max(pages.sum(), 1))
        self._eviction.clock = self._capacity_pages

    def find(self, ticket: int, keys: np.ndarray) -> np.ndarray:
        rows = self.catalog.find(keys)
        present = rows >= 0
        rows = rows[present]
        present[present] = self._ready[rows] & np.array([d.usable for d in self.drives])[self.catalog.arena[rows]]
        return present

    def use(self, keys: np.ndarray, resume_point: bool) -> None:
        self._eviction.use(keys, resume_point)

    def supersede(self, keys: np.ndarray) -> None:
        self._eviction.supersede(keys)

    def read(self, ticket: int, group: GroupInfo, key: bytes, buffers: Sequence[memoryview]) -> None:
        row = self._row(key)
        if row < 0 or not self._ready[row] or not self._drive(row).usable:
            self._events.append(Read(ticket, None))
            return

        def done(result: Any) -> None:
            if self._settle(row, result):
                self._counters.update(disk_read_objects=1, disk_read_bytes=group.object_bytes)
            self._events.append(Read(ticket, result if isinstance(result, Header) else None))

        steps = objects.read(self._hold(row), group, key, buffers)
        self._drive(row).workers.submit(Lane.READ, Job(steps, done, lambda: self._events.append(Stalled(ticket))))

    def can_write(self) -> bool:
        """True also when no drive is usable: writes then fail at once, and RAM need not keep objects for them."""
        usable = [drive.writing_pages for drive in self.drives if drive.usable]
        if self._writes >= _WRITES_IN_FLIGHT * len(self.drives) and usable:
            return False
        return sum(usable) <= _WRITE_PAGES_IN_FLIGHT * len(usable)

    def write(self, ticket: int, header: Header, buffers: Sequence[memoryview], retries: int = 1) -> None:
        if (row := self._row(header.key)) >= 0:
            if int(self.catalog.generation[row]) == header.generation and self._ready[row]:
                self._events.append(Written(ticket, "stored"))
                return
            # An engine computes an object again only if it could not use the old one, which may be damaged unnoticed.
            self._forget(np.array([row]))
        pages = objects.most_pages(header.group, self._compress)
        group = self._group_id(header.group)
        room = None if group is None else self._make_room(pages)
        if group is None or room is None:
            self._fail(ticket)
            return
        drive, first = room
        rows = self._add(
            np.array([first]),
            key=as_keys(header.key),
            parent=as_keys(header.parent),
            generation=header.generation,
            group=group,
            block=header.block,
            priority=header.priority,
            arena=self.drives.index(drive),
        )
        self.catalog.publish(rows)
        self._eviction.admit(rows)
        row = int(rows[0])
        self._writes += 1
        drive.writing_pages += pages

        def done(result: Any) -> None:
            self._writes -= 1
            drive.writing_pages -= pages
            kept = isinstance(result, int) and self.catalog.state[row] == VISIBLE
            if kept:
                self._sequence += 1
                drive.record(first, header, result, self._sequence)
                self._ready[row] = True
                self._counters.update(disk_written_objects=1, disk_written_bytes=header.group.object_bytes)
                self._counters["disk_stored_bytes"] += result * PAGE_BYTES
            else:
                self.catalog.hide(rows)
            self._release(row)
            if isinstance(result, BadSource):
                self._events.append(Written(ticket, "corrupt"))
            elif isinstance(result, Exception):
                drive.note_error(result)
                if retries:  # on another drive, or in room that a full one has already
                    self.write(ticket, header, buffers, retries - 1)
                else:
                    self._fail(ticket)
            else:
                self._events.append(Written(ticket, "stored" if kept or drive.usable else "failed"))

        steps = objects.write(self._hold(row), drive.limit_pages, header, buffers, self._compress)
        drive.workers.submit(Lane.WRITE, Job(steps, done))

    def drop(self, key: bytes, generation: int) -> None:
        if (row := self._row(key)) >= 0 and int(self.catalog.generation[row]) == generation:
            self._forget(np.array([row]))

    def evict(self, namespace: str | None) -> None:
        self._forget(self.catalog.visible_rows(namespace))

    def pin(self, namespace: str, pinned: bool) -> None:
        (self._eviction.pinned.add if pinned else self._eviction.pinned.discard)(namespace)

    def sync(self, ticket: int) -> None:
        answers: list[bool] = []

        def done(ok: bool) -> None:
            answers.append(ok)
            if len(answers) == len(self.drives):
                self._events.append(Synced(ticket, all(answers)))

        for drive in self.drives:
            drive.sync(done)

    def scrub(self, ticket: int, cursor: int) -> None:
        catalog, end = self.catalog, self.catalog.numbers.end
        rows = (
            cursor + np.flatnonzero((catalog.state[cursor:end] == VISIBLE) & self._ready[cursor:end])[:_SCRUB_OBJECTS]
        )
        rows = rows[: np.searchsorted(np.cumsum(catalog.pages(rows)), _SCRUB_PAGES) + 1]
        if not len(rows):
            self._events.append(Scrubbed(ticket, None, 0, 0))
        good: dict[int, bool] = {}

        def answer(row: int, ok: bool) -> None:
            if row not in good:
                good[row] = ok
                if len(good) == len(rows):
                    self._events.append(Scrubbed(ticket, int(rows[-1]) + 1, len(rows), len(rows) - sum(good.values())))

        def done(row: int, result: Any) -> None:
            answer(row, self._settle(row, result))

        for row in rows.tolist():
            steps = objects.scrub(self._hold(row), catalog.groups[catalog.group[row]], catalog.key[row].tobytes())
            self._drive(row).workers.submit(Lane.WRITE, Job(steps, partial(done, row), partial(answer, row, False)))

    def poll(self, now_s: float) -> list[Event]:
        for number, drive in enumerate(self.drives):
            drive.poll(now_s, partial(self._forget_drive, number))
        events, self._events = self._events, []
        return events

    def status(self) -> list[TierStatus]:
        return [
            TierStatus(
                tier=TIER_NAMES[DISK],
                location=str(drive.files.path),
                capacity_bytes=drive.size_bytes,
                used_bytes=drive.used_pages * PAGE_BYTES,
                objects=drive.objects,
                healthy=drive.usable and not drive.failing and not drive.full,
            )
            for drive in self.drives
        ]

    def counters(self) -> dict[str, int]:
        return {name: count + sum(d.counters[name] for d in self.drives) for name, count in self._counters.items()}

    def close(self) -> None:
        """Gives the writes under way a moment to end and to reach the index."""
        deadline_s = time.monotonic() + _CLOSE_S
        while time.monotonic() < deadline_s and any(
            drive.usable and (drive.writing_pages or not drive.idle) for drive in self.drives
        ):
            time.sleep(0.002)
            self.poll(time.monotonic())
        self.abort()

    def abort(self) -> None:
        for drive in self.drives:
            if drive.workers.close(0 if drive.workers.stalled else _CLOSE_S):
                drive.files.close()

    def _row(self, key: bytes) -> int:
        return int(self.catalog.find(as_keys(key))[0])

    def _drive(self, row: int) -> Drive:
        return self.drives[self.catalog.arena[row]]

    def _read_groups(self, drive: Drive, records: np.ndarray, firsts: np.ndarray) -> np.ndarray:
        """Each object's group, or -1. The index has only its tag, but any head of the group describes it."""
        groups, tags = np.full(len(firsts), -1), records["tag"][firsts]
        order = np.argsort(tags[:, 0], kind="stable")
        for members in np.split(order, np.flatnonzero(np.diff(tags[order, 0])) + 1):
            for first in firsts[members[:: -1 - len(members) // _HEADS_TRIED]].tolist():
                with suppress(Damaged, OSError):
                    group = objects.read_group(drive.place(first), records["key"][first].tobytes())
                    if len(self.catalog.groups) < _MAX_GROUPS:
                        groups[members[(tags[members] == as_keys(group.tag)).all(axis=1)]] = self.catalog.group_id(
                            group
                        )
                    break
        return groups

    def _group_id(self, group: GroupInfo) -> int | None:
        catalog = self.catalog
        if catalog.find_group(group.tag) is None:
            if len(unused := np.flatnonzero(catalog.group_rows == 0)):
                catalog.replace_group(int(unused[0]), group)
            elif len(catalog.groups) == _MAX_GROUPS:
                return None
        return catalog.group_id(group)

    def _add(self, firsts: np.ndarray, **columns: Any) -> np.ndarray:
        rows = self.catalog.add(len(firsts), **columns)
        end = self.catalog.numbers.end
        self._first_slot, self._ready = grown(self._first_slot, end), grown(self._ready, end)
        self._first_slot[rows], self._ready[rows] = firsts, False
        return rows

    def _make_room(self, pages: int) -> tuple[Drive, int] | None:
        """A drive and the first slot of `pages` on it, after evicting as needed."""
        drives = [drive for drive in self.drives if drive.usable and pages <= drive.limit_pages]
        drives = [drive for drive in drives if not drive.failing] or drives
        drives.sort(key=lambda drive: (drive.writing_pages, drive.used_pages / drive.limit_pages))
        evictable = True
        while drives:
            for drive in drives:
                # Some room stays free, so that holes can merge and objects are not cut into ever smaller pieces.
                roomy = drive.space.pages >= pages + _slack_pages(drive)
                if (roomy or not evictable) and (first := drive.allocate(pages)) is not None:
                    return drive, first
            if not evictable:
                break
            victims = self._eviction.victims(_slack_pages(drives[0]) + 1, arena=self.drives.index(drives[0]))
            self._counters["disk_evicted_objects"] += len(victims)
            self._forget(victims)
            evictable = bool(len(victims))
        return None

    def _fail(self, ticket: int) -> None:
        self._counters["disk_failed_writes"] += 1
        self._events.append(Written(ticket, "failed"))

    def _hold(self, row: int) -> objects.Place:
        self.catalog.holds[row] += 1
        return self._drive(row).place(int(self._first_slot[row]))

    def _release(self, row: int) -> None:
        self.catalog.holds[row] -= 1
        if self.catalog.state[row] == HIDDEN:
            self._forget(np.array([row]))

    def _settle(self, row: int, result: Any) -> bool:
        """Ends a read, and drops the object if it is bad."""
        if not isinstance(result, Header | Abandoned):
            if not isinstance(result, Damaged):
                self._drive(row).note_error(result)
            elif self.catalog.state[row] == VISIBLE:
                self._counters["disk_corrupt_objects"] += 1
                if (count := self._counters["disk_corrupt_objects"]).bit_count() == 1:
                    log.warning("%s: dropped an object because %s (%d so far)", self._drive(row), result, count)
            self.catalog.hide(np.array([row]))
        self._release(row)
        return isinstance(result, Header)

    def _forget(self, rows: np.ndarray) -> None:
        """Hides rows. Their space is free at once, or when the last job that uses it ends."""
        self.catalog.hide(rows)
        rows = rows[self.catalog.holds[rows] == 0]
        for number, drive in enumerate(self.drives):
            drive.free(self._first_slot[rows[self.catalog.arena[rows] == number]])
        self.catalog.remove(rows)

    def _forget_drive(self, number: int) -> None:
        rows = self.catalog.visible_rows()
        self._forget(rows[self.catalog.arena[rows] == number])


def _slack_pages(drive: Drive) -> int:
    return min(drive.limit_pages // 64, (1 << 30) // PAGE_BYTES)
