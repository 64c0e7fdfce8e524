"""From the daemon's extents to a job for a copier. Nothing that the daemon says is used before it is checked here."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numba
import numpy as np

from kvd import protocol
from kvd.client.copying.pool import Pinner, Pool
from kvd.client.groups import VECTOR_BYTES, Layout
from shm.checksum import part_seed

MAX_JOB_BYTES = 512 << 20
MAX_JOB_PARTS = 8192


class Job(NamedTuple):
    """Objects of one group to copy. Their local parts, one after the other, are the job's stream of bytes."""

    layout: Layout
    keys: np.ndarray
    """uint64 [objects, 2]: block keys."""
    generations: np.ndarray
    slots: np.ndarray
    """int64 [objects, slots per object]. The parts of a slot of -1 are left out, and keep their seed as checksum."""
    seeds: np.ndarray
    """uint64 [objects, local parts]."""
    spans: np.ndarray
    """int64 [any, 2]: the addresses and sizes in the pool that make up the stream."""
    pinned: bool


Running = Callable[[], np.ndarray]
"""Waits for a copy, and returns the checksums of what was copied, shaped like the seeds."""


class Event(Protocol):
    """A recorded CUDA event, which lasts as long as this object."""

    ptr: int


class Copier(Pinner, Protocol):
    """`after` is a CUDA event's handle. If `load` or `store` raises, nothing of that job is running."""

    def load(self, job: Job, after: int | None) -> Running: ...

    def store(self, job: Job, after: int | None) -> Running: ...

    def mark_stores(self) -> Event | None:
        """The event after which the stores started so far read the engine's memory no more. None means now."""

    def make_wait(self, stream: int, event: Event) -> None: ...


class ExtentError(Exception):
    """The daemon named memory that the client must not touch."""


def objects_per_job(layout: Layout) -> int:
    most = min(MAX_JOB_BYTES // layout.local_bytes, MAX_JOB_PARTS // layout.local_parts, protocol.MAX_BATCH_OBJECTS)
    return max(1, most)


# These loops keep the GIL: they take microseconds, and getting it back from a busy engine can take milliseconds.


@numba.njit("int64(int64[::1], int64[::1], int64[:, ::1], int64[:, ::1], int64, int64, int64[::1])", cache=True)
def _first_bad_object(
    indices: Any, counts: Any, extents: Any, segments: Any, object_bytes: int, index_limit: int, starts: Any
) -> int:
    """Returns -1 if all is well, and leaves in `starts` the row of each object's first extent."""
    row = 0
    for number in range(len(indices)):
        starts[number] = row
        lowest = indices[number - 1] + 1 if number else 0
        if not (lowest <= indices[number] < index_limit and 0 < counts[number] <= len(extents) - row):
            return number
        missing_bytes = object_bytes
        for _ in range(counts[number]):
            segment, offset, size = extents[row, 0], extents[row, 1], extents[row, 2]
            if not (0 <= segment < len(segments) and 0 < size <= missing_bytes):
                return number
            if not 0 <= offset <= segments[segment, 1] - size or (offset | size) % VECTOR_BYTES:
                return number
            missing_bytes -= size
            row += 1
        if missing_bytes:
            return number
    return -1


@numba.njit("int64(int64[::1], int64[::1], int64[:, ::1], int64[:, ::1], int64, int64, int64[:, ::1])", cache=True)
def _fill_spans(
    picks: Any, starts: Any, extents: Any, segments: Any, first_byte: int, end_byte: int, spans: Any
) -> int:
    """The same range of bytes of each picked object, with neighbours merged. Returns the number of spans."""
    count = 0
    for pick in picks:
        row, position = starts[pick], 0
        while position < end_byte:
            low, high = max(first_byte, position), min(end_byte, position + extents[row, 2])
            address = segments[extents[row, 0], 0] + extents[row, 1] + low - position
            # Two segments may be mapped side by side, but they are pinned apart.
            joins = count > 0 and spans[count - 1, 0] + spans[count - 1, 1] == address
            if low < high and joins and address != segments[extents[row, 0], 0]:
                spans[count - 1, 1] += high - low
            elif low < high:
                spans[count, 0], spans[count, 1] = address, high - low
                count += 1
            position += extents[row, 2]
            row += 1
    return count


@numba.njit("void(uint64[:, ::1], uint64[::1], uint64[::1], int64, int64, uint64[:, ::1])", cache=True)
def _fill_seeds(keys: Any, tag: Any, generations: Any, first_part: int, part_bytes: int, seeds: Any) -> None:
    for row in range(seeds.shape[0]):
        low, high = keys[row, 0] ^ tag[0], keys[row, 1] ^ tag[1]
        for part in range(seeds.shape[1]):
            seeds[row, part] = part_seed(low, high, generations[row], first_part + part, part_bytes)


@numba.njit("int64(int64[::1], int64[::1], int64[::1], int64[:, ::1])", cache=True)
def _pair(ascending: Any, indices: Any, labels: Any, pairs: Any) -> int:
    count = 0
    for number, index in enumerate(indices):
        row = np.searchsorted(ascending, index)
        if row < len(ascending) and ascending[row] == index:
            pairs[0, count], pairs[1, count] = labels[number], row
            count += 1
    return count


class Placement:
    """Where some objects lie in the pool. `indices` are their positions in the request, all below `index_limit`."""

    def __init__(self, objects: protocol.Objects, layout: Layout, pool: Pool, index_limit: int) -> None:
        self._layout = layout
        self._pool = pool
        self._checksums = objects.checksums
        self.indices = np.frombuffer(objects.indices, "<i4").astype(np.int64)
        self._generations = np.frombuffer(objects.generations, "<u8")
        self._counts = np.frombuffer(objects.extent_counts, "<i4").astype(np.int64)
        self._extents = np.frombuffer(bytearray(objects.extents), "<i8").reshape(-1, 3)
        self._starts = np.empty(len(self.indices), np.int64)
        if not len(self.indices) == len(self._generations) == len(self._counts):
            raise ExtentError("the daemon's columns differ in length")
        size_bytes = layout.spec.object_bytes
        bad = _first_bad_object(
            self.indices, self._counts, self._extents, pool.segments, size_bytes, index_limit, self._starts
        )
        if bad >= 0:
            extents = self._extents[self._starts[bad] :][: min(self._counts[bad], 8)].tolist()
            raise ExtentError(
                f"object {self.indices[bad]} of {size_bytes} bytes cannot lie at (segment, offset, length) {extents} "
                f"in segments of {pool.segments[:, 1].tolist()} bytes"
            )

    def find(self, indices: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each of the indices that is here: its label, and its row of this placement."""
        pairs = np.empty((2, len(indices)), np.int64)
        count = _pair(self.indices, indices, labels, pairs)
        return pairs[0, :count], pairs[1, :count]

    def checksums(self, rows: np.ndarray) -> np.ndarray:
        first = self._layout.first_part
        table = np.frombuffer(self._checksums, "<u8").reshape(len(self.indices), self._layout.spec.parts)
        return table[rows, first : first + self._layout.local_parts]

    def job(self, rows: np.ndarray, keys: np.ndarray, slots: np.ndarray) -> Job:
        layout = self._layout
        first_byte = layout.first_part * layout.part_bytes
        spans = np.empty((self._counts.take(rows).sum(), 2), np.int64)
        count = _fill_spans(
            rows, self._starts, self._extents, self._pool.segments, first_byte, first_byte + layout.local_bytes, spans
        )
        generations = self._generations.take(rows)
        seeds = np.empty((len(rows), layout.local_parts), np.uint64)
        _fill_seeds(keys, layout.tag, generations, layout.first_part, layout.part_bytes, seeds)
        slots = slots.reshape(len(rows), layout.slots_per_object)
        return Job(layout, keys, generations, slots, seeds, spans[:count], self._pool.pinned.is_set())


def rehearse(copier: Copier, layout: Layout) -> None:
    """Copy nothing, both ways. numba's first calls take 10 ms, which would fall on the first hit after a start."""
    pool, none = Pool(Path(), [], copier), np.zeros(0, np.int64)
    job = Placement(protocol.Objects(), layout, pool, 0).job(none, np.zeros((0, 2), np.uint64), none)
    pool.close(wait=True)
    copier.load(job, None)()
    copier.store(job, None)()
