"""One rank's copies between vLLM's pages and kvd. It takes vLLM's objects by their fields, and runs without vLLM."""

import dataclasses
import queue
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

import numpy as np
import torch

from kvd.client import Client, Columns, Group, GroupRule, Outcome, Storing

FENCE_PATIENCE_S = 1.0
"""The longest that a step waits for kvd before it takes a store's pages back."""
_VECTOR_BYTES = 16
_NULL_BLOCK = 0
"""vLLM's placeholder for a page that a window has left behind."""


class Finished(NamedTuple):
    job: int
    succeeded: bool
    size_bytes: int
    duration_s: float


class _Job(NamedTuple):
    future: Future[Any]
    storing: Storing | None
    size_bytes: int
    whole: bool
    """False if objects were left out."""
    after: torch.cuda.Event | None


def cache_groups(caches: Any, rules: Sequence[GroupRule], blocks_per_chunk: int, rank: int, ranks: int) -> list[Group]:
    """From vLLM's `CanonicalKVCaches`. Each rank's pages are one part, without their padding."""
    groups = []
    for rule, references in zip(rules, caches.group_data_refs, strict=True):
        arrays = [
            caches.tensors[page.tensor_idx].tensor[:, None, : -(-page.page_size_bytes // _VECTOR_BYTES) * _VECTOR_BYTES]
            for page in references
        ]
        slots = 1 if rule.kind == "state" else blocks_per_chunk  # A chunk has only the state at its end.
        group = Group(rule.name, rule.kind, arrays, rule.window_blocks, parts=ranks, first_part=rank)
        groups.append(dataclasses.replace(group, block_tokens=rule.block_tokens, slots_per_object=slots))
    return groups


class Worker:
    """A job's objects come from the scheduler, as `Columns` without slots, and its pages as `DevicePointers`."""

    def __init__(self, client: Client, groups: Sequence[Group]) -> None:
        self._client = client
        self._groups = groups
        self._slot_bytes = {group.name: sum(array[0].numel() for array in group.arrays) for group in groups}
        self._device = groups[0].arrays[0].device
        self._jobs: dict[int, _Job] = {}
        self._done: queue.SimpleQueue[tuple[int, float]] = queue.SimpleQueue()

    def load(self, job: int, objects: Sequence[Columns], pointers: Any) -> None:
        start_s, after = time.monotonic(), self._compute_so_far()
        filled = [
            columns._replace(slots=np.where(slots == _NULL_BLOCK, -1, slots))
            for columns, slots in self._with_slots(objects, pointers)
        ]
        future = self._client.load_keys(filled, _handle(after)).future
        self._watch(job, _Job(future, None, self._size_bytes(filled), True, after), start_s)

    def store(self, job: int, objects: Sequence[Columns], pointers: Any, tenant: int) -> None:
        start_s, after = time.monotonic(), self._compute_so_far()
        filled, whole = [], True
        for columns, slots in self._with_slots(objects, pointers):
            # Another request may need just the page for which this one has a placeholder.
            complete = slots.min(axis=1) > _NULL_BLOCK
            whole &= bool(complete.all())
            filled.append(_rows(columns._replace(slots=slots), complete))
        storing = self._client.store_columns(filled, _handle(after), tenant=tenant)
        self._watch(job, _Job(storing.future, storing, self._size_bytes(filled), whole, after), start_s)

    def finished(self) -> list[Finished]:
        results = []
        while not self._done.empty():
            number, duration_s = self._done.get()
            job = self._jobs.pop(number)
            result = job.future.result()
            failed = any(Outcome.DROPPED in outcomes for outcomes in result.values()) if job.storing else bool(result)
            results.append(Finished(number, job.whole and not failed, job.size_bytes, duration_s))
        return results

    def wait(self, jobs: set[int]) -> None:
        wait([self._jobs[number].future for number in jobs & self._jobs.keys()])

    def make_compute_wait(self, jobs: set[int]) -> None:
        """What the engine computes next may write to these jobs' pages."""
        deadline_s = time.monotonic() + FENCE_PATIENCE_S
        stream = torch.cuda.current_stream(self._device).cuda_stream if self._device.type == "cuda" else 0
        for number in sorted(jobs & self._jobs.keys()):
            job = self._jobs[number]
            if job.storing:
                job.storing.make_wait(stream, max(0.0, deadline_s - time.monotonic()))
            else:
                job.future.result()

    def close(self) -> None:
        self._client.close()

    def _compute_so_far(self) -> torch.cuda.Event | None:
        return torch.cuda.current_stream(self._device).record_event() if self._device.type == "cuda" else None

    def _with_slots(self, objects: Sequence[Columns], pointers: Any) -> Iterator[tuple[Columns, np.ndarray]]:
        """Each group's pages, a row for each object, with -1 where the job begins or ends inside one."""
        by_name, start = {columns.group: columns for columns in objects}, 0
        for group, count, first in zip(self._groups, pointers.group_block_counts, pointers.block_indices, strict=True):
            if count:
                array, width = group.arrays[0], group.slots_per_object
                pages = (pointers.ptrs[start : start + count].astype(np.int64) - array.data_ptr()) // array.stride(0)
                slots = np.full(-(-(first % width + count) // width) * width, -1)
                slots[first % width :][:count] = pages
                yield by_name[group.name], slots.reshape(-1, width)
            start += count * len(group.arrays)

    def _size_bytes(self, objects: list[Columns]) -> int:
        return sum(int((np.asarray(one.slots) >= 0).sum()) * self._slot_bytes[one.group] for one in objects)

    def _watch(self, number: int, job: _Job, start_s: float) -> None:
        self._jobs[number] = job
        job.future.add_done_callback(lambda _: self._done.put((number, time.monotonic() - start_s)))


def _handle(event: torch.cuda.Event | None) -> int | None:
    return None if event is None else event.cuda_event


def _rows(columns: Columns, kept: np.ndarray) -> Columns:
    if kept.all():
        return columns
    keys, parents = (np.frombuffer(column, "V16")[kept].tobytes() for column in (columns.keys, columns.parents))
    return Columns(columns.group, keys, np.asarray(columns.slots)[kept], np.asarray(columns.blocks)[kept], parents)
