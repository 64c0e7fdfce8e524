"""The operators' requests."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np

from kvd import protocol
from kvd.core.catalog import VISIBLE
from kvd.core.machine import Machine
from kvd.core.requests.sessions import Call, Session, refusal
from kvd.core.tier import Scrubbed, Synced
from kvd.protocol import Error, Message, Ok, ProtocolError
from kvd.scope import Scope
from shm.headers import PAGE_BYTES, Header

COUNTERS = (
    *("lookups", "lookup_blocks", "hit_blocks_engine", "hit_blocks_ram", "hit_blocks_disk", "hit_blocks_remote"),
    *("miss_blocks_new", "miss_blocks_evicted", "miss_blocks_no_snapshot", "fetch_misses"),
    *("promoted_objects_disk", "promoted_objects_remote", "stored_objects", "stored_bytes", "refused_objects"),
    *("evicted_objects", "evicted_bytes", "checksum_failures", "expired_leases", "departed_clients"),
    *("refused_requests", "recovered_objects", "damaged_headers", "table_full"),
)
MAX_PENDING = 64
FLUSH_PATIENCE_S = 30.0
_SCRUB_PAGES, _SCRUB_ROWS = 1 << 16, 1024
_CURSOR_BITS = 48  # above them: 0 for RAM, then each tier

InBackground = Callable[[Callable[[], list[bool]]], Future[list[bool]]]


@dataclass(eq=False)
class _Flush:
    call: Call
    rows: np.ndarray
    generations: np.ndarray
    checked_s: float = 0.0
    failed: int = 0
    syncing: int | None = None  # tiers that have not answered, once all is written


def _is_intact(header: Header, pages: list[memoryview]) -> bool:
    from shm.checksum import object_checksums  # slow to load, and seldom needed

    padding = header.group.pages * PAGE_BYTES - header.group.object_bytes
    pieces = [*pages[:-1], pages[-1][: len(pages[-1]) - padding]]
    return object_checksums(header.key, header.generation, header.group.parts, pieces).tobytes() == header.checksums


class Admin:
    def __init__(self, machine: Machine, in_background: InBackground) -> None:
        self._machine, self._store, self._in_background = machine, machine.store, in_background
        self._flushes: list[_Flush] = []
        self._scrubs: list[tuple[Call, np.ndarray, int, Future[list[bool]]]] = []

    def handle(self, call: Call, request: protocol.AdminRequest) -> None:
        """Serves all but `GetStatus`, which needs facts about the process."""
        try:
            reply = self._serve(call, request)
        except ProtocolError as error:
            reply = error.error
        if reply is not None:
            self._machine.outbox.append((call, reply))

    def _serve(self, call: Call, request: protocol.AdminRequest) -> Message | None:
        machine, namespaces = self._machine, self._machine.namespaces
        match request:
            case protocol.ListNamespaces():
                return protocol.Namespaces(self.namespaces())
            case protocol.ListClients():
                return protocol.Clients([_describe(session, call.began_s) for session in machine.sessions.values()])
            case protocol.Evict():
                return self._evict(request)
            case protocol.Pin():
                rule = namespaces.rule(request.namespace)
                rule.pinned = request.pinned
                namespaces.set_rule(rule)
                for tier in machine.tiers:
                    tier.pin(request.namespace, request.pinned)
            case protocol.SetQuota():
                rule = namespaces.rule(request.namespace)
                rule.quota_bytes = request.quota_bytes
                namespaces.set_rule(rule)
                if request.quota_bytes is not None:
                    self._store.fit_quota(request.namespace)
            case protocol.Flush() | protocol.Verify():
                if len(self._flushes) + len(self._scrubs) >= MAX_PENDING:
                    raise refusal("limit", f"{MAX_PENDING} flushes and scrubs are under way already")
                if isinstance(request, protocol.Flush):
                    self._flush(call)
                else:
                    self._verify(call, request.cursor)
                return None
        return Ok()

    def status(self, version: str, pid: int, uptime_s: float, locked_bytes: int, huge_pages: str) -> protocol.Status:
        machine, store, catalog = self._machine, self._store, self._store.catalog
        used_bytes = (sum(store.usable_pages) - store.free_pages) * PAGE_BYTES
        ram = protocol.TierStatus("ram", "shared memory", store.capacity_pages * PAGE_BYTES, used_bytes, len(catalog))
        leases = [lease for session in machine.sessions.values() for lease in session.leases.values()]
        counters = {name: machine.counters[name] for name in COUNTERS}
        for tier in machine.tiers:
            counters |= tier.counters()
        return protocol.Status(
            version=version,
            pid=pid,
            uptime_s=uptime_s,
            tiers=[ram, *(status for tier in machine.tiers for status in tier.status())],
            segments=machine.segments,
            payload_bytes=int(self._objects() @ np.array([group.object_bytes for group in catalog.groups], np.int64)),
            locked_bytes=locked_bytes,
            huge_pages=huge_pages,
            clients=len(machine.sessions),
            leases=len(leases),
            leased_objects=sum(len(lease.rows) for lease in leases),
            reserved_objects=len(machine.reservations) + sum(map(len, machine.set_aside.values())),
            counters=counters,
        )

    def _objects(self) -> np.ndarray:
        """How many visible objects each group has."""
        catalog = self._store.catalog
        return catalog.group_rows - np.bincount(catalog.group[catalog.hidden_rows()], minlength=len(catalog.groups))

    def namespaces(self) -> list[protocol.NamespaceInfo]:
        store, known = self._store, self._machine.namespaces
        infos = {
            name: protocol.NamespaceInfo(
                name=name,
                model=model,
                objects=0,
                used_bytes=0,
                quota_bytes=store.quota_bytes.get(name),
                pinned=name in store.eviction.pinned,
                lookup_blocks=known.lookup_blocks[name],
                hit_blocks=known.hit_blocks[name],
            )
            for name, model in sorted(known.models().items())
        }
        for group, objects, rows in zip(store.catalog.groups, self._objects(), store.catalog.group_rows, strict=True):
            infos[group.namespace].objects += int(objects)
            infos[group.namespace].used_bytes += int(rows) * group.pages * PAGE_BYTES
        return list(infos.values())

    def _evict(self, request: protocol.Evict) -> Message:
        tiers = () if request.ram_only else self._machine.tiers
        if request.namespace is not None and not tiers:  # after a reboot, a disk has namespaces that RAM has not
            self._machine.namespaces.rule(request.namespace)
        rows = self._store.catalog.visible_rows(request.namespace)
        size_bytes = int(self._store.catalog.pages(rows).sum()) * PAGE_BYTES
        self._store.drop(rows)
        for tier in tiers:
            if tier.code == protocol.DISK:
                self._machine.awaited[ticket := next(self._machine.tickets)] = lambda _: None
                tier.erase(ticket, Scope(request.namespace))
        return protocol.Evicted(len(rows), size_bytes)

    def _flush(self, call: Call) -> None:
        for level in self._machine.levels:
            level.retry()
        rows = self._store.catalog.visible_rows()
        self._flushes.append(_Flush(call, rows, self._store.catalog.generation[rows]))

    def _advance_flush(self, flush: _Flush, now_s: float) -> None:
        catalog, levels = self._store.catalog, self._machine.levels
        if flush.syncing is not None or (now_s - flush.checked_s < 0.1 and not all(level.idle for level in levels)):
            return
        flush.checked_s = now_s
        rows = flush.rows
        rows = rows[(catalog.state[rows] == VISIBLE) & (catalog.generation[rows] == flush.generations)]
        waiting = np.zeros(len(rows), bool)
        for level in levels:
            unsaved = level.unsaved[rows] != 0
            if unsaved.any() and now_s - max(level.progress_s, flush.call.began_s) > FLUSH_PATIENCE_S:
                name = protocol.TIER_NAMES[level.tier.code]
                return self._end_flush(flush, f"the {name} tier has written nothing for {FLUSH_PATIENCE_S:.0f} s")
            waiting |= unsaved
        flush.failed += sum(level.failed(rows[~waiting]) for level in levels)
        flush.rows, flush.generations = rows[waiting], catalog.generation[rows[waiting]]
        if not len(flush.rows):
            self._sync(flush)

    def _sync(self, flush: _Flush) -> None:
        machine = self._machine
        problem = f"{flush.failed} writes failed; `kvd status` shows the tiers" if flush.failed else None
        flush.syncing = len(machine.tiers)

        def synced(event: Synced) -> None:
            assert flush.syncing is not None
            flush.syncing -= 1
            if flush in self._flushes and not (event.ok and flush.syncing):
                self._end_flush(flush, problem if event.ok else "a tier could not make its writes durable")

        for tier in machine.tiers:
            machine.awaited[ticket := next(machine.tickets)] = synced
            tier.sync(ticket)
        if not machine.tiers:
            self._end_flush(flush, None)

    def _end_flush(self, flush: _Flush, problem: str | None) -> None:
        self._flushes.remove(flush)
        self._machine.outbox.append((flush.call, Error("failed", problem) if problem else Ok()))

    def _verify(self, call: Call, cursor: int) -> None:
        machine, catalog = self._machine, self._store.catalog
        level, start = divmod(cursor, 1 << _CURSOR_BITS)
        if level > len(machine.tiers):
            raise refusal("malformed", f"{cursor} is not a cursor that this daemon gave")
        if level:

            def scrubbed(event: Scrubbed) -> None:
                self._verified(call, level, event.cursor, event.checked, event.bad)

            machine.awaited[ticket := next(machine.tickets)] = scrubbed
            machine.tiers[level - 1].scrub(ticket, start)
            return
        rows = start + np.flatnonzero(catalog.state[start : catalog.numbers.end] == VISIBLE)[:_SCRUB_ROWS]
        rows = catalog.first_reaching(rows, _SCRUB_PAGES)
        self._store.hold(rows)
        views = [self._store.view(row, machine.memory) for row in rows.tolist()]
        stop = int(rows[-1]) + 1 if len(rows) else catalog.numbers.end
        self._scrubs.append((call, rows, stop, self._in_background(lambda: [_is_intact(*view) for view in views])))

    def _verified(self, call: Call, level: int, position: int | None, checked: int, bad: int) -> None:
        tiers = self._machine.tiers
        level += position is None
        cursor = level << _CURSOR_BITS | (position or 0) if level <= len(tiers) else None
        total = len(self._store.catalog) + sum(status.objects for tier in tiers for status in tier.status())
        self._machine.outbox.append((call, protocol.Verified(cursor, checked, bad, total)))

    def advance(self, now_s: float) -> None:
        for flush in list(self._flushes):
            self._advance_flush(flush, now_s)
        for index in reversed(range(len(self._scrubs))):
            call, rows, stop, outcome = self._scrubs[index]
            if outcome.done():
                del self._scrubs[index]
                bad = rows[~np.array(outcome.result(), bool)]
                self._machine.counters["checksum_failures"] += len(bad)
                self._store.drop(bad)
                self._store.release(rows)
                self._verified(call, 0, stop if stop < self._store.catalog.numbers.end else None, len(rows), len(bad))


def _describe(session: Session, now_s: float) -> protocol.ClientInfo:
    hello = session.hello
    return protocol.ClientInfo(
        id=f"{session.client:016x}",
        team=f"{hello.team:016x}",
        pid=hello.pid,
        namespace=hello.namespace,
        model=hello.model,
        node=hello.node,
        idle_s=now_s - session.heard_s,
        leases=len(session.leases),
        leased_objects=sum(len(lease.rows) for lease in session.leases.values()),
        reserved_objects=sum(len(rows) for _, rows in session.reservations.values()),
    )
