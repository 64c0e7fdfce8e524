"""The copier for an engine whose cache lies in host memory."""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba

from kvd.client.copying.job import Event, Job, Running
from shm.checksum import copy_range

MAX_THREADS = 4
THREAD_BYTES = 4 << 20
"""The least that is worth starting a thread for."""


@numba.njit(
    "void(int64[:, ::1], int64[:, ::1], int64[:, ::1], uint64[:, ::1], boolean, int64, int64)", nogil=True, cache=True
)
def _copy(runs: Any, slots: Any, spans: Any, sums: Any, is_load: bool, first: int, stop: int) -> None:
    """Copies these parts of the job's stream. `sums` holds their seeds at first and their checksums in the end."""
    span, span_used = 0, first * runs[-1, 0]
    while span_used and span_used >= spans[span, 1]:
        span, span_used = span + 1, span_used - spans[span, 1]
    for number in range(first, stop):
        row, part = divmod(number, sums.shape[1])
        seed = sums[row, part]
        local_part, slot = part // slots.shape[1], slots[row, part % slots.shape[1]]
        position = 0
        for run in range(len(runs)):
            end = runs[run, 0]
            engine = runs[run, 2] + slot * runs[run, 3] + local_part * runs[run, 4]
            while position < end:
                size = min(end - position, spans[span, 1] - span_used)
                pool = spans[span, 0] + span_used
                target, source = (engine, pool) if is_load else (pool, engine)
                if slot >= 0:
                    sums[row, part] += copy_range(target, source, size, seed, position)
                position += size
                engine += size
                span_used += size
                if span_used == spans[span, 1]:
                    span, span_used = span + 1, 0


class CpuCopier:
    """Copies at once, without the GIL. There is nothing to pin and no event to wait for.

    One core cannot copy and checksum as fast as memory moves, so a large job is divided among a few.
    """

    node = -1

    def load(self, job: Job, after: int | None) -> Running:
        return self._run(job, is_load=True)

    def store(self, job: Job, after: int | None) -> Running:
        return self._run(job, is_load=False)

    def mark_stores(self) -> Event | None:
        return None

    def make_wait(self, stream: int, event: Event) -> None:
        pass

    def enter_thread(self) -> None:
        pass

    def pin(self, address: int, size_bytes: int) -> None:
        pass

    def unpin(self, address: int) -> None:
        pass

    def _run(self, job: Job, *, is_load: bool) -> Running:
        sums = job.seeds.copy()
        worthwhile = sums.size * job.layout.part_bytes // THREAD_BYTES
        count = max(1, min(MAX_THREADS, len(os.sched_getaffinity(0)), sums.size, worthwhile))

        def copy(share: int) -> None:
            first, stop = sums.size * share // count, sums.size * (share + 1) // count
            _copy(job.layout.runs, job.slots, job.spans, sums, is_load, first, stop)

        with ThreadPoolExecutor(count, "kvd-copy") as threads:
            others = threads.map(copy, range(1, count))
            copy(0)
            list(others)
        return lambda: sums
