"""The operators' requests."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

import numpy as np

from kvd import protocol
from kvd.core import usage
from kvd.core.catalog import VISIBLE
from kvd.core.forgetting.erasures import Erasure, Erasures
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
    *("unwritten_objects_disk", "unwritten_objects_remote", "erased_objects", "expired_objects", "failed_expiries"),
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
    losses_before: list[int]
    checked_s: float = 0.0
    failed: int = 0
    syncing: bool = False


def _is_intact(header: Header, pages: list[memoryview]) -> bool:
    from shm.checksum import object_checksums  # slow to load, and seldom needed

    padding = header.group.pages * PAGE_BYTES - header.group.object_bytes
    pieces = [*pages[:-1], pages[-1][: len(pages[-1]) - padding]]
    return object_checksums(header.key, header.generation, header.group.parts, pieces).tobytes() == header.checksums


class Admin:
    def __init__(self, machine: Machine, in_background: InBackground, max_age_s: int | None = None) -> None:
        self._machine, self._store, self._in_background = machine, machine.store, in_background
        self._erasures = Erasures(machine, max_age_s)
        self._flushes: list[_Flush] = []
        self._reported_losses = [0] * len(machine.levels)
        self._scrubs: list[tuple[Call, np.ndarray, int, Future[list[bool]]]] = []

    def handle(self, call: Call, request: protocol.AdminRequest) -> None:
        """Serves all but `GetStatus`, which needs facts about the process."""
        self._machine.now_s = call.began_s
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
            case protocol.ListTenants():
                return usage.list_tenants(machine, request.tenant)
        if len(self._flushes) + len(self._scrubs) + self._erasures.requested >= MAX_PENDING:
            raise refusal("limit", f"{MAX_PENDING} evictions, flushes and scrubs are under way already")
        match request:
            case protocol.Evict() | protocol.EvictTenant():
                return self._evict(call, request)
            case protocol.Pin():
                namespaces.set_pin(request.namespace, request.pinned)
                self._confirm_rule(call)
            case protocol.SetQuota():
                namespaces.set_quota(Scope(request.namespace), request.quota_bytes)
                self._confirm_rule(call)
            case protocol.SetTenantQuota():
                namespaces.set_quota(Scope(tenant=request.tenant), request.quota_bytes)
                self._confirm_rule(call)
            case protocol.Flush():
                self._flush(call)
            case protocol.Verify():
                self._verify(call, request.cursor)
        return None

    def status(self, version: str, pid: int, uptime_s: float, locked_bytes: int, huge_pages: str) -> protocol.Status:
        machine, store, catalog = self._machine, self._store, self._store.catalog
        used_bytes = (sum(store.usable_pages) - store.free_pages) * PAGE_BYTES
        ram = protocol.TierStatus("ram", "shared memory", store.capacity_pages * PAGE_BYTES, used_bytes, len(catalog))
        leases = [lease for session in machine.sessions.values() for lease in session.leases.values()]
        counters = {name: machine.counters[name] for name in COUNTERS}
        object_bytes = np.array([group.object_bytes for group in catalog.groups], np.int64)
        for tier in machine.tiers:
            counters |= tier.counters()
        return protocol.Status(
            version=version,
            pid=pid,
            uptime_s=uptime_s,
            tiers=[ram, *(status for tier in machine.tiers for status in tier.status())],
            segments=machine.segments,
            payload_bytes=int(usage.visible_objects(catalog) @ object_bytes),
            locked_bytes=locked_bytes,
            huge_pages=huge_pages,
            clients=len(machine.sessions),
            leases=len(leases),
            leased_objects=sum(len(lease.rows) for lease in leases),
            reserved_objects=len(machine.reservations) + sum(map(len, machine.set_aside.values())),
            counters=counters,
        )

    def namespaces(self) -> list[protocol.NamespaceInfo]:
        return usage.list_namespaces(self._machine)

    def _evict(self, call: Call, request: protocol.Evict | protocol.EvictTenant) -> Message | None:
        machine, catalog = self._machine, self._store.catalog
        if isinstance(request, protocol.EvictTenant):
            scope, with_remote = Scope(request.namespace, request.tenant, or_unlabelled=True), True
        else:
            scope, with_remote = Scope(request.namespace), request.remote
        if request.namespace is not None and not (with_remote and len(machine.tiers)):
            machine.namespaces.check_known(request.namespace)
        if isinstance(request, protocol.Evict) and request.ram_only:
            rows = catalog.rows_in(scope)
            evicted = protocol.Evicted(len(rows), int(catalog.pages(rows).sum()) * PAGE_BYTES)
            for level in machine.levels:
                level.count_losses(rows)
            self._store.drop(rows)
            return evicted

        def answer(erasure: Erasure) -> None:
            machine.counters["erased_objects"] += erasure.objects
            message = f"the objects are dropped, but may not be gone for good: {'; '.join(erasure.problems)}. Try again"
            machine.outbox.append((call, Error("failed", message) if erasure.problems else erasure.result))

        self._erasures.start(scope, with_remote, answer)
        return None

    def _confirm_rule(self, call: Call) -> None:
        """Answers once the disks have the rule as well."""
        for scope in self._store.quota_bytes:
            self._store.fit_quota(scope)
        failure = Error("failed", "this holds now, but a disk could not record it, so a reboot may undo it")
        self._sync(lambda ok: self._machine.outbox.append((call, Ok() if ok else failure)))

    def _flush(self, call: Call) -> None:
        for level in self._machine.levels:
            level.retry()
        rows = self._store.catalog.visible_rows()
        self._flushes.append(_Flush(call, rows, self._store.catalog.generation[rows], self._reported_losses))

    def _advance_flush(self, flush: _Flush, now_s: float) -> None:
        catalog, levels = self._store.catalog, self._machine.levels
        if flush.syncing or (now_s - flush.checked_s < 0.1 and not all(level.idle for level in levels)):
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
            flush.syncing = True
            self._sync(partial(self._conclude_flush, flush))

    def _sync(self, done: Callable[[bool], None]) -> None:
        """Makes every tier's writes durable."""
        machine, answers = self._machine, []

        def synced(event: Synced) -> None:
            answers.append(event.ok)
            if len(answers) == len(machine.tiers):
                done(all(answers))

        for tier in machine.tiers:
            machine.awaited[ticket := next(machine.tickets)] = synced
            tier.sync(ticket)
        if not machine.tiers:
            done(True)

    def _conclude_flush(self, flush: _Flush, durable: bool) -> None:
        problems = [] if durable else ["a tier could not make its writes durable"]
        if flush.failed:
            problems.append(f"{flush.failed} writes failed; `kvd status` shows the tiers")
        for level, before in zip(self._machine.levels, flush.losses_before, strict=True):
            if lost := level.losses - before:
                name = protocol.TIER_NAMES[level.tier.code]
                problems.append(f"since the last flush, {lost} objects left RAM before the {name} tier had them")
        self._reported_losses = [level.losses for level in self._machine.levels]
        self._end_flush(flush, "; ".join(problems))

    def _end_flush(self, flush: _Flush, problem: str) -> None:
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
        views = [self._store.view(row) for row in rows.tolist()]
        stop = int(rows[-1]) + 1 if len(rows) else catalog.numbers.end
        self._scrubs.append((call, rows, stop, self._in_background(lambda: [_is_intact(*view) for view in views])))

    def _verified(self, call: Call, level: int, position: int | None, checked: int, bad: int) -> None:
        tiers = self._machine.tiers
        level += position is None
        cursor = level << _CURSOR_BITS | (position or 0) if level <= len(tiers) else None
        total = len(self._store.catalog) + sum(status.objects for tier in tiers for status in tier.status())
        self._machine.outbox.append((call, protocol.Verified(cursor, checked, bad, total)))

    def advance(self, now_s: float) -> None:
        self._erasures.advance()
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
