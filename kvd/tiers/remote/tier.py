"""Valkey or Redis behind RAM and disk. The server is shared with other machines, so it alone decides what to evict."""

import logging
import math
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np

from kvd.core.catalog import Catalog
from kvd.core.tier import Event, Located, Read, Scrubbed, Stalled, Synced, Written
from kvd.protocol import REMOTE, TIER_NAMES, TierStatus
from kvd.scope import Scope
from kvd.tiers.remote import values
from kvd.tiers.remote.address import parse_address
from kvd.tiers.remote.gauge import Gauge
from kvd.tiers.remote.servers import Servers, Unavailable, is_full
from kvd.tiers.remote.sweeps import Sweeps
from kvd.tiers.remote.values import Gone, Lifetime, Offered, Wanted
from kvd.tiers.stored import BadSource, Damaged
from kvd.tiers.workers import Abandoned, Job, Lane, Workers
from shm.headers import GroupInfo, Header

log = logging.getLogger(__name__)

THREADS = {Lane.READ: 4, Lane.WRITE: 2, Lane.QUICK: 2}

_STALL_TIMEOUTS = 4  # a bound on one step catches a server that trickles, which no socket timeout does
_REST_S = 1.0  # after a lookup that timed out, the next ones do not wait at all for this long
_BATCH_BYTES = 8 << 20
_BATCH_OBJECTS = 256
_WRITE_BYTES_IN_FLIGHT = 32 << 20
_WRITES_IN_FLIGHT = 1024
_MAX_DROPS = 4096
_COUNTERS = (
    *("read_objects", "read_bytes", "written_objects", "written_bytes", "stored_bytes", "failed_writes"),
    *("corrupt_objects", "missing_objects", "errors", "full_errors", "timeouts", "disconnects"),
)

Item = TypeVar("Item", Wanted, Offered)


@dataclass
class _Search:
    job: Job
    present: np.ndarray
    deadline_s: float | None = None


class RemoteTier:
    """Reads and writes gather until the next `poll`, which sends them off in batches."""

    code = REMOTE
    catalog: Catalog | None = None

    def __init__(
        self, url: str, compress: bool, timeout_s: float, max_age_s: int | None, wake: Callable[[], None]
    ) -> None:
        self._servers = Servers(parse_address(url), timeout_s)
        self._servers.watch()
        self._workers = Workers("remote", THREADS, _STALL_TIMEOUTS * timeout_s, wake)
        self._timeout_s = timeout_s
        self._compress, self._wake = compress, wake
        self._searches: dict[int, _Search] = {}
        self._wanted: list[Wanted] = []
        self._offered: list[Offered] = []
        self._bad: list[tuple[bytes, int]] = []
        self._dropping = False
        self._writes: dict[int, Header] = {}  # by ticket
        self._write_bytes = 0
        self._now_s, self._resting_until_s = 0.0, -math.inf
        self._events: deque[Event] = deque()  # Workers append their reads' progress.
        self._counters = Counter({f"remote_{name}": 0 for name in _COUNTERS})
        self._lifetime = Lifetime(max_age_s)
        sweeper = Workers("remote-sweep", {Lane.QUICK: 1}, _STALL_TIMEOUTS * timeout_s, wake)
        self._sweeps = Sweeps(self._servers, sweeper, self._lifetime, self._writes.values(), self._events.append)
        self._gauge = Gauge(self._servers, self._workers, self._events.append)

    def find(self, ticket: int, keys: np.ndarray) -> np.ndarray | None:
        present = np.zeros(len(keys), bool)
        if not self._usable or self._now_s < self._resting_until_s:
            return present
        job = Job(values.find(self._servers, keys.tobytes(), present), lambda _: self._end_search(ticket))
        self._searches[ticket] = _Search(job, present)
        self._workers.submit(Lane.QUICK, job)
        return None

    def read(self, ticket: int, group: GroupInfo, key: bytes, buffers: Sequence[memoryview]) -> None:
        if self._usable:
            self._wanted.append(Wanted(ticket, group, key, buffers))
            if len(self._wanted) == 1:
                self._wake()
        else:
            self._events.append(Read(ticket, None))

    def can_write(self) -> bool:
        """True also while the server is away: writes then fail at once, and RAM need not keep objects for them."""
        has_room = len(self._writes) < _WRITES_IN_FLIGHT and self._write_bytes < _WRITE_BYTES_IN_FLIGHT
        return has_room or not self._usable

    def write(self, ticket: int, header: Header, buffers: Sequence[memoryview]) -> None:
        offered = Offered(ticket, header, buffers)
        self._writes[ticket] = header
        self._write_bytes += header.group.object_bytes
        if self._usable:
            self._offered.append(offered)
        else:
            self._end_writes([offered], Unavailable())

    def drop(self, key: bytes, generation: int) -> None:
        if len(self._bad) < _MAX_DROPS:  # One that is forgotten here is dropped when it is next read.
            self._bad.append((key, generation))

    def use(self, keys: np.ndarray, resume_point: bool) -> None:
        pass

    def supersede(self, keys: np.ndarray) -> None:
        pass

    def erase(self, ticket: int, scope: Scope) -> None:
        self._sweeps.erase(ticket, scope)

    def saved_groups(self) -> list[bytes]:
        return []

    def save_groups(self, data: bytes) -> None:
        pass

    def pin(self, namespace: str, pinned: bool) -> None:
        pass

    def sync(self, ticket: int) -> None:
        """A write ends only when the server has it."""
        self._events.append(Synced(ticket, True))

    def scrub(self, ticket: int, cursor: int) -> None:
        self._events.append(Scrubbed(ticket, None, 0, 0))

    def poll(self, now_s: float) -> list[Event]:
        self._now_s, was_stalled = now_s, self._workers.stalled
        for reads in _batches(self._wanted):
            reading = values.read(self._servers, reads, self._lifetime, self._events.append)
            overdue = partial(self._give_up_on, reads)
            self._workers.submit(Lane.READ, Job(reading, partial(self._end_reads, reads), overdue))
        for writes in _batches(self._offered):
            steps = values.write(self._servers, writes, self._compress, self._lifetime)
            self._workers.submit(Lane.WRITE, Job(steps, partial(self._end_writes, writes)))
        if self._bad and not self._dropping:
            self._workers.submit(Lane.QUICK, Job(values.drop(self._servers, self._bad), self._end_drop))
            self._bad, self._dropping = [], True
        if self._usable and not self._writes:
            self._gauge.advance(now_s)
        self._workers.poll(now_s)
        self._sweeps.poll(now_s)
        self._counters["remote_timeouts"] += self._workers.stalled and not was_stalled
        for ticket, search in list(self._searches.items()):
            if search.deadline_s is None:
                search.deadline_s = now_s + self._timeout_s
            elif now_s > search.deadline_s:
                search.job.abandoned = True
                self._counters["remote_timeouts"] += 1
                self._resting_until_s = now_s + _REST_S
                self._end_search(ticket)
        return [self._events.popleft() for _ in range(len(self._events))]

    def status(self) -> list[TierStatus]:
        """The figures are the whole server's."""
        usages = self._servers.usages
        status = TierStatus(
            tier=TIER_NAMES[REMOTE],
            location=str(self._servers.address),
            capacity_bytes=sum(usage.limit_bytes for usage in usages),
            used_bytes=sum(usage.used_bytes for usage in usages),
            objects=sum(usage.keys for usage in usages),
            healthy=self._servers.healthy and not self._workers.stalled,
        )
        return [status]

    def counters(self) -> dict[str, int]:
        return {**self._counters, "remote_disconnects": self._servers.disconnects}

    def close(self) -> None:
        self._servers.close()
        self._workers.close(0.5)
        self._sweeps.close()

    @property
    def _usable(self) -> bool:
        return self._servers.reachable and not self._workers.stalled

    def _end_search(self, ticket: int) -> None:
        if search := self._searches.pop(ticket, None):
            self._events.append(Located(ticket, search.present.copy()))

    def _end_drop(self, _: object) -> None:
        self._dropping = False

    def _give_up_on(self, batch: list[Wanted]) -> None:
        self._events += [Stalled(wanted.ticket) for wanted in batch]

    def _end_reads(self, batch: list[Wanted], results: Any) -> None:
        for wanted, result in zip(batch, _each(results, len(batch)), strict=True):
            if isinstance(result, Header):
                self._counters.update(remote_read_objects=1, remote_read_bytes=wanted.group.object_bytes)
            else:
                self._count(result)
            self._events.append(Read(wanted.ticket, result if isinstance(result, Header) else None))

    def _end_writes(self, batch: list[Offered], results: Any) -> None:
        for offered, result in zip(batch, _each(results, len(batch)), strict=True):
            del self._writes[offered.ticket]
            self._write_bytes -= offered.group.object_bytes
            if isinstance(result, BadSource):
                self._events.append(Written(offered.ticket, "corrupt"))
            elif isinstance(result, Exception):
                self._count(result)
                self._counters["remote_failed_writes"] += 1
                self._events.append(Written(offered.ticket, "failed"))
            else:
                if result:
                    self._counters.update(remote_written_objects=1, remote_written_bytes=offered.group.object_bytes)
                    self._counters["remote_stored_bytes"] += result
                self._events.append(Written(offered.ticket, "stored"))

    def _count(self, error: Exception) -> None:
        if isinstance(error, Gone):
            self._counters["remote_missing_objects"] += 1
            return
        name = "corrupt_objects" if isinstance(error, Damaged) else "full_errors" if is_full(error) else "errors"
        self._counters[f"remote_{name}"] += 1
        # At each power of two, so that a lasting fault cannot flood the log. `Servers` reports outages itself.
        if (count := self._counters[f"remote_{name}"]).bit_count() == 1 and not isinstance(
            error, Unavailable | Abandoned
        ):
            text = self._servers.address.redact(str(error))
            log.warning("remote tier: an object failed: %s (remote_%s is now %d)", text, name, count)


def _each(results: Any, count: int) -> list[Any]:
    return [results] * count if isinstance(results, Exception) else results


def _batches(queue: list[Item]) -> Iterator[list[Item]]:
    """Empties the queue."""
    batch: list[Item] = []
    size_bytes = 0
    for item in queue:
        batch.append(item)
        size_bytes += item.group.object_bytes
        if size_bytes >= _BATCH_BYTES or len(batch) == _BATCH_OBJECTS:
            yield batch
            batch, size_bytes = [], 0
    queue.clear()
    if batch:
        yield batch
