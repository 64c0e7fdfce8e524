"""The queue of objects on their way to disk. They are placed in order and in runs, and the runs spread over drives."""

from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from kvd.core.catalog import VISIBLE
from kvd.core.tier import Written
from kvd.scope import Scope
from kvd.tiers.disk import objects
from kvd.tiers.disk.drive import Drive
from kvd.tiers.disk.holdings import Holdings
from kvd.tiers.stored import BadSource
from kvd.tiers.workers import Job, Lane
from shm.headers import PAGE_BYTES, Header

_WINDOW_PAGES = (128 << 20) // PAGE_BYTES  # under way, for each drive
_WINDOW_OBJECTS = 256
_RUN_PAGES = (32 << 20) // PAGE_BYTES


@dataclass(eq=False)
class _Write:
    ticket: int
    header: Header
    buffers: Sequence[memoryview]
    pages: int  # on disk
    frames: list[memoryview] | None = None  # compressed
    compressing: bool = False
    cancelled: bool = False
    retried: bool = False


class Writes:
    def __init__(self, holdings: Holdings, compress: bool, ended: Callable[[Written], None]) -> None:
        self.counters: Counter[str] = Counter()
        self._holdings, self._compress, self._ended = holdings, compress, ended
        self._queue: deque[_Write] = deque()
        self._queued_pages = 0
        self._open = True

    @property
    def idle(self) -> bool:
        return not self._queue and not any(drive.writing_objects for drive in self._holdings.drives if drive.usable)

    def has_room(self) -> bool:
        """Once the window is full it stays shut until half is free: one run costs little more than one object."""
        drives = self._holdings.writable_drives()
        if not drives:
            return True  # Writes then fail at once, and RAM need not keep objects for them.
        # What is being written cannot be evicted, so on a small drive too much of it would push out chains' starts.
        window_pages = sum(min(_WINDOW_PAGES, drive.limit_pages // 8) for drive in drives)
        pages = self._queued_pages + sum(drive.writing_pages for drive in drives)
        count = len(self._queue) + sum(drive.writing_objects for drive in drives)
        fullness = max(pages / (window_pages + 1), count / (_WINDOW_OBJECTS * len(drives)))
        self._open = fullness < (1 if self._open else 0.5)
        return self._open

    def add(self, ticket: int, header: Header, buffers: Sequence[memoryview]) -> None:
        write = _Write(ticket, header, buffers, objects.stored_pages(header.group, None))
        self._enqueue(write)
        if self._compress and (drives := self._holdings.writable_drives()):
            write.compressing = True
            job = Job(objects.compress(header, buffers), partial(self._compressed, write))
            drives[ticket % len(drives)].workers.submit(Lane.WRITE, job)

    def cancel(self, scope: Scope) -> None:
        for write in self._queue:
            write.cancelled |= scope.covers(write.header)

    def start(self) -> None:
        while self._queue and not self._queue[0].compressing:
            run = self._take_run()
            rows = self._holdings.place([w.header for w in run], [w.pages for w in run]) if run else None
            for number, write in enumerate(run):
                if rows is None:
                    self._end(write, "failed")
                else:
                    self._submit(write, int(rows[number]))

    def _enqueue(self, write: _Write) -> None:
        self._queue.append(write)
        self._queued_pages += write.header.group.pages

    def _take_run(self) -> list[_Write]:
        queue, group, run, pages = self._queue, self._queue[0].header.group, [], 0
        run_pages = min([_RUN_PAGES, *(drive.limit_pages // 16 for drive in self._holdings.writable_drives())])
        while queue and not queue[0].compressing and queue[0].header.group.tag == group.tag:
            if pages and pages + queue[0].pages > run_pages:
                break
            write = queue.popleft()
            self._queued_pages -= group.pages
            if write.cancelled:
                self._end(write, "stored")
            else:
                run.append(write)
                pages += write.pages
        return run

    def _compressed(self, write: _Write, result: Any) -> None:
        """After a failure the object goes on uncompressed, where a bad source is noticed again."""
        write.compressing = False
        write.frames = None if isinstance(result, Exception) else result
        write.pages = objects.stored_pages(write.header.group, write.frames)

    def _submit(self, write: _Write, row: int) -> None:
        drive, place = self._holdings.drive(row), self._holdings.hold(row)
        drive.writing_objects += 1
        drive.writing_pages += write.pages
        steps = objects.write(place, drive.limit_pages, write.header, write.buffers, write.frames)
        drive.write(Job(steps, partial(self._written, write, row, drive)))

    def _written(self, write: _Write, row: int, drive: Drive, error: Exception | None) -> None:
        drive.writing_objects -= 1
        drive.writing_pages -= write.pages
        wanted = self._holdings.catalog.state[row] == VISIBLE
        if wanted and error is None:
            self._holdings.commit(row, write.header)
            self.counters["disk_written_objects"] += 1
            self.counters["disk_written_bytes"] += write.header.group.object_bytes
            self.counters["disk_stored_bytes"] += write.pages * PAGE_BYTES
        self._holdings.release(row, keep=error is None)
        if error is None:
            self._end(write, "stored" if wanted or drive.usable else "failed")
        elif isinstance(error, BadSource):
            self._end(write, "corrupt")
        else:
            drive.note_error(error)
            if write.retried or not wanted:
                self._end(write, "failed")
            else:  # Another drive may take it, or a full one in the room that it has already.
                write.retried = True
                self._enqueue(write)

    def _end(self, write: _Write, outcome: Literal["stored", "failed", "corrupt"]) -> None:
        self.counters["disk_failed_writes"] += outcome == "failed"
        self._ended(Written(write.ticket, outcome))
