"""The copier for an engine whose cache lies in host memory."""

from typing import Any

import numba

from kvd.client.copying.job import Job, Running
from shm.checksum import copy_range


@numba.njit("void(int64[:, ::1], int64[::1], int64[:, ::1], uint64[:, ::1], boolean)", nogil=True, cache=True)
def _copy(runs: Any, slots: Any, spans: Any, sums: Any, is_load: bool) -> None:
    """`sums` holds the seeds at first and the checksums in the end."""
    span = span_used = 0
    for row in range(sums.shape[0]):
        for part in range(sums.shape[1]):
            seed = sums[row, part]
            position = 0
            for run in range(len(runs)):
                end = runs[run, 0]
                engine = runs[run, 2] + slots[row] * runs[run, 3] + part * runs[run, 4]
                while position < end:
                    size = min(end - position, spans[span, 1] - span_used)
                    pool = spans[span, 0] + span_used
                    target, source = (engine, pool) if is_load else (pool, engine)
                    sums[row, part] += copy_range(target, source, size, seed, position)
                    position += size
                    engine += size
                    span_used += size
                    if span_used == spans[span, 1]:
                        span, span_used = span + 1, 0


class CpuCopier:
    """Copies in the calling thread, without the GIL. There is nothing to pin and no event to wait for."""

    node = -1

    def load(self, job: Job, after: int | None) -> Running:
        return self._run(job, is_load=True)

    def store(self, job: Job, after: int | None) -> Running:
        return self._run(job, is_load=False)

    def enter_thread(self) -> None:
        pass

    def pin(self, address: int, size_bytes: int) -> None:
        pass

    def unpin(self, address: int) -> None:
        pass

    def _run(self, job: Job, *, is_load: bool) -> Running:
        sums = job.seeds.copy()
        _copy(job.layout.runs, job.slots, job.spans, sums, is_load)
        return lambda: sums
