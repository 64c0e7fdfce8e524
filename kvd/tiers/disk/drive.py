"""One drive: its free space, its index, and the upkeep that notices when its files are gone or it is full."""

import logging
import math
from collections import Counter, deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from kvd.core.columns import RowNumbers, grown
from kvd.core.residue import Residue
from kvd.core.space import FreeSpace, gaps
from kvd.errors import KvdError
from kvd.tiers.disk import index
from kvd.tiers.disk.files import FULL, DriveFiles
from kvd.tiers.disk.objects import Place
from kvd.tiers.workers import Abandoned, Job, Lane, Steps, Workers
from shm.headers import PAGE_BYTES, Header

log = logging.getLogger(__name__)

MAX_SLOTS = 1 << 24
_BYTES_PER_SLOT = 16 << 10
_INDEX_INTERVAL_S = 0.02
_CHECK_INTERVAL_S = 1.0
_REST_S = 5.0  # after an error, other drives take the writes for this long
_WIPE_STEP_PAGES = (32 << 20) // PAGE_BYTES
_PROBE_PAGES = 256  # a full drive counts as having room again once it can grow by this much


def geometry(size_bytes: int) -> tuple[int, int]:
    """The index's slots and the data's pages. Together with the file system's own blocks they stay under the cap."""
    slots = min(size_bytes // _BYTES_PER_SLOT, MAX_SLOTS)
    spare_bytes = (32 << 10) + size_bytes // 4096
    return slots, (size_bytes - spare_bytes - slots * index.RECORD_BYTES) // PAGE_BYTES


class Drive:
    """An object's extents are a list of index slots, named by the first. Only the control thread calls this."""

    def __init__(self, files: DriveFiles, size_bytes: int, workers: Workers) -> None:
        self.files, self.size_bytes, self.workers = files, size_bytes, workers
        self.slot_limit, self.capacity_pages = geometry(size_bytes)
        self.limit_pages = self.capacity_pages  # lower while the file system is full
        self.used_pages = self.objects = self.writing_pages = self.writing_objects = 0
        self.counters: Counter[str] = Counter()
        self.space = FreeSpace()
        self._residue = Residue(self.capacity_pages)
        self.found_groups = self._groups = self._written_groups = b""
        self._slots = RowNumbers()
        self._extent = np.zeros((0, 2), np.int64)
        self._next = np.zeros(0, np.int32)  # 0 ends the list
        self._unwritten = {0: index.label()}
        self._syncs: list[Callable[[bool], None]] = []
        self._frees = self._erased_frees = 0  # how often records were dropped, and of those, how often durably
        self._held_writes: deque[tuple[int, Job]] = deque()  # each with the `_frees` that it waits for
        self.lost = False  # from when its files are missed until new ones stand
        self._busy = False
        self._now_s = 0.0
        self._kept_at_s = self._checked_at_s = self._failed_at_s = -math.inf

    def load(self) -> index.Contents:
        """Reads the index and takes on its objects; call it once, before anything else."""
        index_bytes = self.slot_limit * index.RECORD_BYTES
        pages = min(self.files.data_bytes // PAGE_BYTES, self.capacity_pages)
        try:
            contents = index.parse(self.files.read_index(index_bytes), pages)
        except index.UnknownVersion as error:
            raise KvdError(
                f"{self.files.path} holds a disk cache of format {error}, and this kvd reads format {index.VERSION}. "
                "Run the kvd that wrote it, or delete the kvd-* files there."
            ) from None
        self.files.shrink(pages * PAGE_BYTES, index_bytes)
        self.suspect_all_space()
        self.found_groups = self._groups = self._written_groups = self.files.read_groups()
        records, slots, discarded = contents
        taken = np.zeros(max(len(records), 1), bool)
        taken[0] = taken[slots] = True
        self._slots = RowNumbers(taken)
        self._extent, self._next = np.zeros((len(taken), 2), np.int64), np.zeros(len(taken), np.int32)
        self._extent[slots] = np.stack([records["start"][slots], records["pages"][slots]], axis=1)
        follows = records["before"][slots] > 0
        self._next[slots[:-1]] = np.where(follows[1:], slots[1:], 0)
        self.objects, self.used_pages = int(np.count_nonzero(~follows)), int(self._extent[:, 1].sum())
        self._set_limit(self.capacity_pages)
        self._unwritten.update(dict.fromkeys(discarded.tolist(), index.EMPTY))
        if len(discarded):
            self._frees += 1
            self.counters["disk_discarded_records"] += len(discarded)
            log.warning("%s: dropped %d index records that are damaged or out of bounds", self, len(discarded))
        return contents

    def __str__(self) -> str:
        return f"disk {str(self.files.path)!r}"

    @property
    def usable(self) -> bool:
        return not self.workers.stalled and not self.lost

    @property
    def failing(self) -> bool:
        return self._now_s - self._failed_at_s < _REST_S

    @property
    def full(self) -> bool:
        return self.limit_pages < self.capacity_pages

    @property
    def idle(self) -> bool:
        return not self._has_news and not self._busy

    @property
    def _has_news(self) -> bool:
        return bool(self._unwritten) or self._groups != self._written_groups

    @property
    def free_slots(self) -> int:
        return self.slot_limit - self._slots.in_use

    def allocate(self, sizes: Sequence[int]) -> np.ndarray | None:
        """The first slots of new objects of these many pages, or None if there is too little room or too few slots."""
        if sum(sizes) > self.space.pages:
            return None
        taken = self.space.take(sum(sizes))
        holes, firsts = taken.tolist()[::-1], []
        extents: list[tuple[int, int]] = []
        for pages in sizes:
            firsts.append(len(extents))
            while pages:
                start, length = holes.pop()
                if length > pages:
                    holes.append((start + pages, length - pages))
                extents.append((start, min(length, pages)))
                pages -= extents[-1][1]
        if len(extents) > self.free_slots:
            self.space.release(taken)
            return None
        slots = self._slots.take(len(extents))
        self._extent, self._next = grown(self._extent, self._slots.end), grown(self._next, self._slots.end)
        self._extent[slots], self._next[slots[:-1]] = extents, slots[1:]
        self._next[slots[[first - 1 for first in firsts]]] = 0
        self.objects += len(sizes)
        self.used_pages += sum(sizes)
        return slots[firsts]

    def place(self, first: int) -> Place:
        return Place(self.files, [self._extent[slot].tolist() for slot in self._list(first)])

    def record(self, first: int, header: Header, sequence: int) -> None:
        """Enters a written object into the index."""
        place, before = self.place(first), 0
        for slot, (start, pages) in zip(self._list(first), place.extents, strict=True):
            self._unwritten[slot] = index.record(slot, header, sequence, start, pages, before, place.pages)
            before += pages

    def free(self, firsts: np.ndarray) -> None:
        if slots := [slot for first in firsts.tolist() for slot in self._list(first)]:
            self.objects -= len(firsts)
            self.used_pages -= int(self._extent[slots, 1].sum())
            self.space.release(self._within_limit(self._extent[slots]))
            self._residue.mark(self._extent[slots])
            self._extent[slots] = 0
            self._slots.give_back(np.array(slots))
            self._unwritten.update(dict.fromkeys(slots, index.EMPTY))
            self._frees += 1

    def write(self, job: Job) -> None:
        """Runs a write once the index no longer names the former owners of its pages.

        After a crash, such a record would hide the new bytes from an erasure, which wipes only free space.
        """
        self._held_writes.append((self._frees, job))
        self._release_writes()

    def _release_writes(self, error: Exception | None = None) -> None:
        """With an error, those that would have to wait end with it."""
        while self._held_writes and (error or self._held_writes[0][0] <= self._erased_frees):
            frees, job = self._held_writes.popleft()
            if frees <= self._erased_frees and not self.workers.stalled:
                self.workers.submit(Lane.WRITE, job)
            else:
                job.done(error or Abandoned())

    def save_groups(self, data: bytes) -> None:
        self._groups = data

    def suspect_all_space(self) -> None:
        """Any free page may hold old bytes, after a start or a failed wipe."""
        self._residue.mark(np.array([[0, self.files.data_bytes // PAGE_BYTES]]))

    def wipe(self, done: Callable[[bool], None]) -> None:
        """Zeroes what objects have left in the free space. Nothing may be placed here until `done` is called."""
        if not self.usable:
            return done(False)
        holes = self.space.holes
        if self.full:  # Pages beyond its limit may have been in use before that was lowered.
            holes = gaps(self._extent[self._extent[:, 1] > 0], 0, self.capacity_pages)
        waiting = [done]

        def zeroed(error: Exception | None) -> None:
            if error:
                self.note_error(error)
            _answer(waiting, error is None)

        job = Job(self._zero(self._residue.take_all(holes)), zeroed, partial(_answer, waiting, False))
        self.workers.submit(Lane.READ, job)  # In the lane of writes, each step would wait for reads.

    def _zero(self, extents: np.ndarray) -> Steps[None]:
        """Runs on a worker thread."""
        for first, pages in extents.tolist():
            for done in range(0, pages, _WIPE_STEP_PAGES):
                self.files.zero((first + done) * PAGE_BYTES, min(pages - done, _WIPE_STEP_PAGES) * PAGE_BYTES)
                yield

    def note_error(self, error: Exception) -> None:
        """Counts an I/O error. A full drive goes on, within the space that it has been granted."""
        if isinstance(error, Abandoned):
            return
        if isinstance(error, OSError) and error.errno in FULL:
            self.counters["disk_full_errors"] += 1
            if not self.full and not self.failing:
                log.warning("%s is full; kvd evicts to stay within what it has, until there is room again", self)
            if (granted_pages := self.files.data_bytes // PAGE_BYTES) < self.limit_pages:
                self._set_limit(granted_pages)
        else:
            self.counters["disk_io_errors"] += 1
            if not self.failing:
                log.warning("%s: %s", self, error if isinstance(error, OSError | KvdError) else repr(error))
        self._failed_at_s = self._now_s

    def sync(self, done: Callable[[bool], None]) -> None:
        self._syncs.append(done)

    def poll(self, now_s: float) -> None:
        """Calls finished jobs back."""
        self._now_s, was_stalled = now_s, self.workers.stalled
        self.workers.poll(now_s)
        if self.workers.stalled:
            if not was_stalled:
                self.counters["disk_stalls"] += 1
                log.warning("%s does not answer; its objects are misses until it does", self)
            _answer(self._syncs, False)
            self._release_writes(Abandoned())

    def keep_up(self, forget_all: Callable[[], None]) -> None:
        """Starts the upkeep that is due. `forget_all` must drop every object here."""
        now_s = self._now_s
        check = bool(self._syncs) or now_s - self._checked_at_s >= _CHECK_INTERVAL_S
        changed = self._has_news and now_s - self._kept_at_s >= _INDEX_INTERVAL_S
        if self._busy or self.workers.stalled or not (check or changed or self._held_writes):
            return
        records, syncs, self._unwritten, self._syncs = self._unwritten, self._syncs, {}, []
        self._busy, self._kept_at_s = True, now_s
        self._checked_at_s = now_s if check else self._checked_at_s
        groups = self._groups if self.lost or self._groups != self._written_groups else None
        steps = self._upkeep(records, self._frees, groups, check, self.lost, bool(syncs), self.limit_pages)
        done = partial(self._kept, records, self._groups, syncs, forget_all)
        self.workers.submit(Lane.QUICK, Job(steps, done, partial(_answer, syncs, False)))

    def _upkeep(
        self,
        records: dict[int, bytes],
        frees: int,
        groups: bytes | None,
        check: bool,
        lost: bool,
        sync: bool,
        limit_pages: int,
    ) -> Steps[str]:
        """Runs on a worker thread, so it touches nothing but the files and `_erased_frees`."""
        if lost:
            self.files.start_anew()
            records = {0: index.label()}
        elif not self.files.intact():
            return "lost"
        # In this order, no crash or power cut leaves a record that names another object's bytes.
        yield from self._write_records({slot: data for slot, data in records.items() if data == index.EMPTY})
        if frees > self._erased_frees:
            self.files.sync_index()
            self._erased_frees = frees
        if entered := {slot: data for slot, data in records.items() if data != index.EMPTY}:
            self.files.sync_data()
            yield from self._write_records(entered)
        if groups:
            self.files.write_groups(groups)
        if sync:
            self.files.sync()
        if check and limit_pages < self.capacity_pages:
            wanted_bytes = min(limit_pages + _PROBE_PAGES, self.capacity_pages) * PAGE_BYTES
            try:
                self.files.grow(wanted_bytes, wanted_bytes)
            except OSError:
                return "kept"
            return "has room"
        return "kept"

    def _write_records(self, records: dict[int, bytes]) -> Steps[None]:
        for slots in _runs(sorted(records)):
            self.files.write_index(slots[0] * index.RECORD_BYTES, b"".join(records[slot] for slot in slots))
            yield

    def _kept(
        self,
        records: dict[int, bytes],
        groups: bytes,
        syncs: list[Callable[[bool], None]],
        forget_all: Callable[[], None],
        result: Any,
    ) -> None:
        self._busy = False
        if isinstance(result, Exception):
            self.note_error(result)
            self._unwritten = records | self._unwritten
            self._kept_at_s += _CHECK_INTERVAL_S
        elif result == "lost":
            self.counters["disk_losses"] += 1
            log.warning("%s: its files were removed or cut, so it starts anew", self)
            self.lost, self._checked_at_s = True, -math.inf
            forget_all()
        else:
            self.lost, self._written_groups = False, groups
            if result == "has room":
                log.info("%s has room again", self)
                self._set_limit(self.capacity_pages)
        self._release_writes(result if isinstance(result, Exception) else Abandoned() if self.lost else None)
        _answer(syncs, result in ("kept", "has room"))

    def _list(self, slot: int) -> list[int]:
        slots = [slot]
        while slot := int(self._next[slot]):
            slots.append(slot)
        return slots

    def _set_limit(self, limit_pages: int) -> None:
        self.limit_pages, self.space = limit_pages, FreeSpace()
        self.space.release(gaps(self._within_limit(self._extent), 0, limit_pages))

    def _within_limit(self, extents: np.ndarray) -> np.ndarray:
        lengths = np.minimum(extents[:, 1], self.limit_pages - extents[:, 0])
        return np.stack([extents[:, 0], lengths], axis=1)[lengths > 0]


def _answer(syncs: list[Callable[[bool], None]], ok: bool) -> None:
    while syncs:
        syncs.pop()(ok)


def _runs(slots: list[int]) -> list[list[int]]:
    runs: list[list[int]] = []
    for slot in slots:
        if runs and runs[-1][-1] == slot - 1:
            runs[-1].append(slot)
        else:
            runs.append([slot])
    return runs
