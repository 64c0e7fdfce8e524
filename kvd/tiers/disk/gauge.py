"""Times a few reads of what the drives hold, so that the first hit on disk meets a known rate."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from kvd.core.tier import Gauged
from kvd.tiers.disk.files import DriveFiles
from kvd.tiers.disk.holdings import Holdings
from kvd.tiers.disk.objects import Place, page_buffer
from kvd.tiers.workers import Job, Lane, Steps, side_by_side
from shm.headers import PAGE_BYTES

_LEAST_PAGES = (1 << 20) // PAGE_BYTES
_ENOUGH_PAGES = (64 << 20) // PAGE_BYTES
_PIECE_PAGES = (4 << 20) // PAGE_BYTES
_MOST_OBJECTS = 256
_GROWTH = 4
"""Few bytes understate a drive's rate, so it is timed again whenever it holds so many times more."""


class Gauge:
    def __init__(self, holdings: Holdings, report: Callable[[Gauged], None]) -> None:
        self._holdings, self._report = holdings, report
        self._timed_pages = 0

    def advance(self) -> None:
        """For a moment without writes."""
        holdings = self._holdings
        pages = sum(drive.used_pages for drive in holdings.drives)
        if self._timed_pages >= _ENOUGH_PAGES or pages < max(_LEAST_PAGES, _GROWTH * self._timed_pages):
            return
        self._timed_pages, rows = pages, holdings.catalog.visible_rows()[:_MOST_OBJECTS]
        if len(rows := rows[holdings.readable(rows)]):
            # Nothing is held, since it does not matter which bytes arrive.
            places = [holdings.drive(row).place(int(holdings.first_slot[row])) for row in rows.tolist()]
            holdings.drive(rows[0]).workers.submit(Lane.READ, Job(_time_reads(places), self._timed))

    def _timed(self, result: Any) -> None:
        if not isinstance(result, Exception):
            self._report(Gauged(result))


def _time_reads(places: list[Place]) -> Steps[float]:
    """Runs on a worker thread, and returns bytes a second."""
    scrap = page_buffer(_PIECE_PAGES)
    np.frombuffer(scrap, np.uint8).fill(0)  # Page faults are not the drive's.

    def read(files: DriveFiles, page: int, pages: int) -> Steps[None]:
        files.read(page * PAGE_BYTES, [scrap[: pages * PAGE_BYTES]])
        yield

    tasks, total_pages = [], 0
    for place in places:
        for start, length in place.extents:
            for done in range(0, min(length, _ENOUGH_PAGES - total_pages), _PIECE_PAGES):
                tasks.append(read(place.files, start + done, pages := min(length - done, _PIECE_PAGES)))
                total_pages += pages
    began_s = time.perf_counter()
    yield from side_by_side(tasks)
    return total_pages * PAGE_BYTES / (time.perf_counter() - began_s)
