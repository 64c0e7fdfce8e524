"""The real disk tier over files in memory, with its I/O run one seeded step at a time and faults between the steps."""

import errno
import random
from pathlib import Path

import numpy as np

from kvd.core.catalog import FREE
from kvd.tiers.disk import index
from kvd.tiers.disk.drive import Drive
from kvd.tiers.disk.tier import THREADS, DiskTier
from kvd.tiers.stored import Damaged
from kvd.tiers.workers import Lane, Workers
from shm.headers import PAGE_BYTES

STALL_S = 1.0


class Medium:
    """What outlives the daemon."""

    def __init__(self):
        self.index, self.data = bytearray(), bytearray()
        self.durable = b"", b""
        self.groups = self.durable_groups = b""
        self.full = self.broken = self.removed = False


class MemoryFiles:
    """`DriveFiles`, on a `Medium`."""

    def __init__(self, medium):
        self.path, self.medium = Path("/simulated"), medium
        if medium.removed:
            self.start_anew()
        self.data_bytes, self._index_bytes = len(medium.data), len(medium.index)

    def read_index(self, limit_bytes):
        return bytes(self.medium.index[:limit_bytes])

    def read_groups(self):
        return self.medium.groups

    def write_groups(self, data):
        self._work()
        self.medium.groups = data

    def zero(self, offset, length):
        self._work()
        self.medium.data[offset : offset + length] = bytes(len(self.medium.data[offset : offset + length]))

    def shrink(self, data_bytes, index_bytes):
        del self.medium.data[data_bytes:], self.medium.index[index_bytes:]
        self.data_bytes, self._index_bytes = len(self.medium.data), len(self.medium.index)

    def write_index(self, offset, data):
        self._put(self.medium.index, offset, data)
        self._index_bytes = max(self._index_bytes, offset + len(data))

    def grow(self, needed_bytes, limit_bytes):
        assert needed_bytes <= limit_bytes
        if needed_bytes > self.data_bytes:
            self._put(self.medium.data, needed_bytes, b"")
            self.data_bytes = needed_bytes

    def read(self, offset, buffers):
        self._work()
        for buffer in buffers:
            if offset + len(buffer) > len(self.medium.data):
                raise Damaged("its file is cut short")
            buffer[:] = self.medium.data[offset : offset + len(buffer)]
            offset += len(buffer)

    def write(self, offset, buffers):
        assert offset % PAGE_BYTES == 0 and all(len(buffer) % PAGE_BYTES == 0 for buffer in buffers)
        self._put(self.medium.data, offset, b"".join(buffers))

    def sync_index(self):
        self._work()
        self.medium.durable = bytes(self.medium.index), self.medium.durable[1]

    def sync_data(self):
        self._work()
        self.medium.durable = self.medium.durable[0], bytes(self.medium.data)

    def sync(self):
        self._work()
        self.medium.durable = bytes(self.medium.index), bytes(self.medium.data)
        self.medium.durable_groups = self.medium.groups

    def intact(self):
        medium = self.medium
        return not medium.removed and len(medium.data) >= self.data_bytes and len(medium.index) >= self._index_bytes

    def start_anew(self):
        self.medium.removed, self.medium.durable = False, (b"", b"")
        self.shrink(0, 0)

    def close(self):
        pass

    def _work(self):
        if self.medium.broken:
            raise OSError(errno.EIO, "Input/output error")

    def _put(self, file, offset, data):
        self._work()
        if offset + len(data) > len(file) and self.medium.full:
            raise OSError(errno.ENOSPC, "No space left on device")
        file.extend(bytes(max(offset - len(file), 0)))
        file[offset : offset + len(data)] = data


class SteppedWorkers(Workers):
    """The real queues and stall detection, without threads."""

    def __init__(self):
        super().__init__("simulated", {}, STALL_S, lambda: None)
        self.frozen = False

    def step(self, rng):
        for lane in Lane:
            while self._waiting[lane] and list(self._running.values()).count(lane) < THREADS[lane]:
                self._running[self._waiting[lane].popleft()] = lane
        if self.frozen or not self._running:
            return False
        job = rng.choice(list(self._running))
        if not self._advance(job) and isinstance(job.result, Exception):
            # The tier takes any exception for a failed disk, which here would hide a bug.
            assert isinstance(job.result, OSError) or type(job.result).__module__.startswith("kvd."), repr(job.result)
        return True


class SimulatedDisk:
    """One or two drives. `rng` is a `random.Random` or a numpy generator."""

    def __init__(self, rng, size_bytes=1 << 20):
        self._rng = random.Random(rng.random())
        self._size_bytes = size_bytes
        self.media = [Medium() for _ in range(self._rng.choice([1, 1, 2]))]
        self.tier = None

    def open(self):
        """The daemon was killed and starts again, perhaps after a power cut, perhaps with other settings."""
        rng = self._rng
        self.tier = DiskTier(self._size_bytes * len(self.media), compress=rng.random() < 0.25)
        for medium in self.media:
            medium.broken = False
            if rng.random() < 0.2:
                self._lose_unsynced(medium.index, medium.durable[0], 512)
                self._lose_unsynced(medium.data, medium.durable[1], PAGE_BYTES)
                medium.groups = medium.durable_groups
            size_bytes = self._size_bytes // rng.choice([1, 1, 1, 2])
            self.tier.holdings.add_drive(Drive(MemoryFiles(medium), size_bytes, SteppedWorkers()))
        return self.tier

    def step(self):
        """Runs one piece of I/O. False if there was none to run."""
        drives = self._rng.sample(self.tier.drives, len(self.media))
        return any(drive.workers.step(self._rng) for drive in drives)

    def fault(self):
        """Damages a drive, or begins or ends a lasting fault."""
        rng = self._rng
        drive = rng.choice(self.tier.drives)
        medium = drive.files.medium
        file = rng.choice([medium.data, medium.data, medium.index])
        kind = rng.choice(["flip", "flip", "zero", "truncate", "delete", "full", "broken", "stall", "heal", "heal"])
        if kind == "flip" and file:
            file[rng.randrange(len(file))] ^= 1 << rng.randrange(8)
        elif kind == "zero" and file:
            start = rng.randrange(len(file))
            file[start : start + PAGE_BYTES] = bytes(len(file[start : start + PAGE_BYTES]))
        elif kind == "truncate":
            del file[rng.randrange(len(file) + 1) :]
        elif kind == "heal":
            self.heal()
        medium.removed |= kind == "delete"
        medium.full |= kind == "full"
        medium.broken |= kind == "broken"
        drive.workers.frozen |= kind == "stall"

    def heal(self):
        """Ends stalls, full disks and I/O errors; call it before waiting for the daemon to go quiet."""
        for drive in self.tier.drives:
            drive.files.medium.full = drive.files.medium.broken = drive.workers.frozen = False

    def audit(self):
        """The cap holds, every page is free or belongs to just one object, and no row is held without a job."""
        catalog = self.tier.holdings.catalog
        rows = np.flatnonzero(catalog.state[: catalog.numbers.end] != FREE)
        jobs = 0
        for number, drive in enumerate(self.tier.drives):
            medium, workers = drive.files.medium, drive.workers
            assert len(medium.data) + len(medium.index) <= drive.size_bytes
            assert len(medium.index) <= drive.slot_limit * index.RECORD_BYTES
            owners = np.zeros(drive.capacity_pages, int)
            firsts = self.tier.holdings.first_slot[rows[catalog.arena[rows] == number]].tolist()
            extents = [extent for first in firsts for extent in drive.place(first).extents]
            for start, pages in [*extents, *drive.space.holes.tolist()]:
                owners[start : start + pages] += 1
            assert (owners[: drive.limit_pages] == 1).all() and (owners <= 1).all()
            assert drive.used_pages == sum(pages for _, pages in extents) and drive.objects == len(firsts)
            assert drive.free_slots == drive.slot_limit - 1 - len(extents) >= 0
            jobs += len(workers._running) + len(workers._finished) + sum(map(len, workers._waiting.values()))
            jobs += len(drive._held_writes)
        assert catalog.holds[rows].sum() <= jobs
        assert len(rows) - len(catalog) <= jobs

    def _lose_unsynced(self, file, durable, sector_bytes):
        for start in range(0, len(file), sector_bytes):
            if self._rng.random() < 0.3:
                length = min(sector_bytes, len(file) - start)
                file[start : start + length] = durable[start : start + length].ljust(length, b"\0")
