"""The daemon's state machine, as engines see it.

Give it requests with `handle`, send what `outbox` holds, call `advance`, and send again. Time, the lives of clients and
the tiers' I/O all come from outside.
"""

import itertools
import logging
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from kvd import protocol
from kvd.core import tier as events
from kvd.core.columns import NO_ROWS
from kvd.core.eviction import Eviction
from kvd.core.feed import Feed
from kvd.core.forgetting.bans import Bans
from kvd.core.ram.namespaces import Namespaces
from kvd.core.ram.store import RamStore
from kvd.core.requests.lookup import Survey
from kvd.core.requests.promotion import Promotions
from kvd.core.requests.reservations import Batch, Reservations
from kvd.core.requests.sessions import Call, Lease, Session, SessionGroup, block_keys, column, describe_groups, refusal
from kvd.core.traffic import TrafficLog
from kvd.core.write_behind import WriteBehind
from kvd.protocol import Message, Ok, ProtocolError, SegmentInfo
from shm.headers import PAGE_BYTES, stored_at_s

log = logging.getLogger(__name__)

RESERVE_WAIT_S = 1.0
MAX_CLIENTS = 1024
_DISK_PATIENCE_S = 2.0  # a disk that has finished no write for so long is not waited for
_URGENCY_S = 2.0  # after an urgent store, nothing waits for the disk's writes for so long
_CHORES_S = 0.1
_RANKING_DELAY_S = 0.002  # the thread that sends a store's last reply may be waiting for this one's core
_WINDOW_BYTES = 128 << 20
_NEVER_REFUSED = (protocol.Release, protocol.Commit, protocol.Invalid, protocol.Forgotten, protocol.Ping)


class Machine:
    def __init__(
        self,
        store: RamStore,
        namespaces: Namespaces,
        segments: list[SegmentInfo],
        random: np.random.Generator,
        tiers: Sequence[events.Tier] = (),
        lease_timeout_s: float = 60.0,
        wall_clock: Callable[[], float] = time.time,
    ) -> None:
        self.epoch = int(random.integers(1, 1 << 63))
        self.store, self.namespaces, self.segments = store, namespaces, segments
        self.tiers, self.wall_clock = tiers, wall_clock
        self.counters = store.counters
        self.now_s = 0.0
        self.outbox: list[tuple[Call, Message]] = []
        self.send: Callable[[], None] = lambda: None
        """Empties the outbox, where a reply should not wait for the rest of `handle`."""
        self.sessions: dict[int, Session] = {}
        self.tickets = itertools.count(1)
        self.awaited: dict[int, Callable[[Any], None]] = {}  # what to do with the event that ends each ticket
        self.reservations = Reservations(store, random, wall_clock)
        self.bans = Bans()
        self.traffic = TrafficLog()
        self.has_work = False  # an erasure can go on at once
        self.levels = [WriteBehind(store, tier, self.tickets) for tier in tiers]
        self.set_aside: dict[int, np.ndarray] = {}
        self.survivors: dict[int, int] = {}  # the last daemon's clients that have not said Hello, with their teams
        self._holders: list[Eviction | events.Tier] = [store.eviction, *tiers]
        self._promotions = Promotions(store, self.levels, self.bans, self.tickets)
        lower = {tier.code: tier.catalog for tier in tiers if tier.catalog is not None}
        self._feed = Feed({protocol.RAM: store.catalog} | lower)
        self._reserving: deque[tuple[Call, Session, Batch]] = deque()
        self._lease_timeout_s = lease_timeout_s
        self._chores_s = self._ranking_s = self._urgent_until_s = 0.0

    def inherit(self, reservations: dict[int, np.ndarray], survivors: Mapping[int, int]) -> None:
        """Set aside the last daemon's reservations, by team, for the clients that outlived it, each with its team."""
        self.set_aside, self.survivors = reservations, dict(survivors)
        self._free_set_aside()

    def _free_set_aside(self) -> None:
        for team in self.set_aside.keys() - set(self.survivors.values()):
            self.store.release(self.set_aside.pop(team))

    def client_gone(self, client: int) -> None:
        """The client's lock is free, so it copies no more."""
        self._drained(client)
        self.bans.client_gone(client)
        if session := self.sessions.pop(client, None):
            self._end_all(session)
            if all(other.hello.team != session.hello.team for other in self.sessions.values()):
                self.reservations.forget_team(session.hello.team)

    def _drained(self, client: int) -> None:
        if self.survivors.pop(client, None) is not None:
            self._free_set_aside()

    def _end_all(self, session: Session) -> None:
        self._end(session, [*session.leases, *session.reservations, *session.unanswered])

    def _end(self, session: Session, requests: Sequence[int]) -> None:
        for request in requests:
            if lease := session.leases.pop(request, None):
                self.store.release(lease.rows)
            self.reservations.end(session, request, self.now_s)
            session.unanswered.discard(request)
            session.replies.pop(request, None)

    def take_back(self, rows: np.ndarray) -> None:
        """Ends the leases on these rows, whose readers then fail validation, and the waits for late ranks."""
        self._expire_leases(lambda lease: bool(np.isin(lease.rows, rows).any()))
        self.reservations.stop_waiting(rows)

    def handle(self, call: Call, epoch: int, request: protocol.EngineRequest) -> None:
        self.now_s = call.began_s
        self.store.admit_commits()
        session = self.sessions.get(call.client)
        try:
            if epoch != self.epoch and not isinstance(request, protocol.Hello):
                raise refusal("stale_epoch", "kvd has restarted; say Hello again")
            if session and call.request <= session.last_request and not isinstance(request, protocol.Release):
                self._repeat(call, session)
            elif isinstance(request, protocol.Hello):
                self._hello(call, request)
            elif session is None:
                raise refusal("unknown_client", "this client has not said Hello")
            else:
                session.last_request, session.heard_s = max(session.last_request, call.request), self.now_s
                self._serve(call, session, request)
        except ProtocolError as error:
            self.counters["refused_requests"] += 1
            self.outbox.append((call, error.error))

    def _repeat(self, call: Call, session: Session) -> None:
        if call.request in session.replies:
            self.outbox.append((call, session.replies[call.request]))
        elif call.request not in session.unanswered:
            raise refusal("duplicate", f"request {call.request} is not above {session.last_request}, and is over")

    def _reply(self, call: Call, session: Session, reply: Message) -> None:
        session.unanswered.discard(call.request)
        session.remember(call.request, reply)
        self.outbox.append((call, reply))

    def _hello(self, call: Call, hello: protocol.Hello) -> None:
        if len(self.sessions) >= MAX_CLIENTS and call.client not in self.sessions:
            raise refusal("limit", f"kvd serves at most {MAX_CLIENTS} clients")
        specs, infos, rule = describe_groups(hello, list(self.sessions.values()))
        in_use = [group.id for session in self.sessions.values() for group in session.groups]
        groups = list(map(SessionGroup, specs, infos, self.namespaces.register(infos, in_use)))
        self._drained(call.client)
        if call.client in self.sessions:
            self._end_all(self.sessions[call.client])
        arena = next((index for index, segment in enumerate(self.segments) if segment.node == hello.node), None)
        session = Session(call.client, call.route, hello, groups, rule, arena, self.now_s, call.request)
        self.sessions[call.client] = session
        self.bans.greeted(session)
        for problem in filter(None, map(self.store.why_no_room, infos)):
            log.warning("nothing can be stored for the namespace %r: %s", hello.namespace, problem)
        window_bytes = min(_WINDOW_BYTES, self.store.capacity_pages * PAGE_BYTES // 8)
        sizes = [spec.object_bytes for spec in specs]
        self._reply(call, session, protocol.Welcome(self.segments, window_bytes, sizes, self._speeds()))

    def _speeds(self) -> list[protocol.TierSpeed]:
        return [speedometer.report(self.now_s) for speedometer in self._promotions.speedometers]

    def _serve(self, call: Call, session: Session, request: protocol.EngineRequest) -> None:
        if not isinstance(request, _NEVER_REFUSED):
            if len(session.unanswered) >= protocol.MAX_IN_FLIGHT:
                raise refusal("limit", f"a client may have {protocol.MAX_IN_FLIGHT} unanswered requests")
            if len(session.leases) + len(session.reservations) >= protocol.MAX_OPEN:
                raise refusal("limit", f"a client may have {protocol.MAX_OPEN} leases and reservations; release some")
        reply: Message = Ok()
        match request:
            case protocol.Lookup():
                survey = Survey(session.groups, session.rule, request)
                session.unanswered.add(call.request)
                return self._search(call, session, survey, 0)
            case protocol.Fetch():
                group = session.group(request.group)
                self._promotions.open(
                    call, session, group, group.object_keys(block_keys(request.keys)), request.partial
                )
                return session.unanswered.add(call.request)
            case protocol.Reserve():
                self._reserving.append((call, session, Batch.parse(session, request)))
                if request.urgent:
                    self._urgent_until_s = self.now_s + _URGENCY_S
                self.traffic.note(self.now_s, session, request)
                session.unanswered.add(call.request)
                return self._place_reservations()
            case protocol.Commit():
                reply = self._commit(session, request)
                session.replies.pop(request.reservation, None)
            case protocol.Release():
                self._end(session, request.requests)
            case protocol.Invalid():
                self._invalid(session.group(request.group), request)
            case protocol.Supersede():
                keys = session.group(request.group).object_keys(block_keys(request.keys))
                for holder in self._holders:
                    holder.supersede(keys)
            case protocol.Forgotten():
                self.bans.confirm(session.client, request.notice)
            case protocol.Watch():
                reply = self._feed.answer(session, request)
            case protocol.Touch():
                self._touch(session.group(request.group), request)
        self.traffic.note(self.now_s, session, request)
        self._reply(call, session, reply)

    def _commit(self, session: Session, request: protocol.Commit) -> protocol.Committed:
        catalog = self.store.catalog
        if reservation := session.reservations.get(request.reservation):
            row = reservation.rows[0]
            if self._is_banned(session, int(catalog.tenant[row]), stored_at_s(int(catalog.generation[row]))):
                self.reservations.end(session, request.reservation, self.now_s)
                return protocol.Committed(0)
        rows = self.reservations.commit(session, request, self.now_s)
        self._ranking_s = self.now_s + _RANKING_DELAY_S
        if len(rows):
            self.counters["stored_objects"] += len(rows)
            self.counters["stored_bytes"] += len(rows) * catalog.groups[catalog.group[rows[0]]].object_bytes
        for level in self.levels:
            level.add(rows)
        return protocol.Committed(len(rows))

    def _is_banned(self, session: Session, label: int, time_s: int) -> bool:
        return self.bans.applies(session.hello.namespace, label, time_s, session.client)

    def _search(self, call: Call, session: Session, survey: Survey, level: int) -> None:
        """Ask the tiers from `level` on, then answer."""
        if call.request not in session.unanswered:
            self.outbox.append((call, protocol.Error("not_found", "the lookup was released before its answer")))
            return
        survey.match(self.store.catalog)
        if level == len(self.tiers) or not len(asked := survey.worth_asking(self.tiers[level].code, self.store)):
            found, rows = survey.answer(self.store)
            found.speeds = self._speeds()
            self._grant(call, session, rows, found)
            if survey.request.count:
                self.send()  # recording takes about as long as answering
                self._record(survey)
                self.traffic.looked_up(self.now_s, session, survey)
            return
        tier, ticket = self.tiers[level], next(self.tickets)

        def go_on(event: events.Located) -> None:
            survey.below[asked[event.present]] = tier.code
            self._search(call, session, survey, level + 1)

        def after_a_wait(event: events.Located) -> None:
            self._promotions.speedometers[level].searched(self.now_s - call.began_s)
            go_on(event)

        if (present := tier.find(ticket, survey.keys.take(asked, axis=0))) is None:
            self.awaited[ticket] = after_a_wait
        else:
            go_on(events.Located(ticket, present))

    def _record(self, survey: Survey) -> None:
        """Count an answered lookup, and tell eviction of it."""
        survey.count(self.store.eviction, self.counters)
        namespace = survey.groups[0].info.namespace
        self.namespaces.lookup_blocks[namespace] += survey.blocks
        self.namespaces.hit_blocks[namespace] += survey.hit_blocks
        for keys, resume_point in survey.uses(self.store.eviction):
            for holder in self._holders:
                holder.use(keys, resume_point)

    def _grant(self, call: Call, session: Session, rows: np.ndarray, reply: Message) -> None:
        if len(rows):
            session.leases[call.request] = Lease(rows, self.now_s)
        self._reply(call, session, reply)

    def _touch(self, group: SessionGroup, request: protocol.Touch) -> None:
        keys = group.object_keys(block_keys(request.keys))
        for holder in self._holders if request.retain_s != 0 else ():
            holder.use(keys, group.info.resumes)
        if request.retain_s is not None:
            self.store.eviction.retain(keys, self.now_s + request.retain_s if request.retain_s else None)

    def _invalid(self, group: SessionGroup, request: protocol.Invalid) -> None:
        keys = group.object_keys(block_keys(request.keys))
        generations = column(request.generations, np.uint64, len(keys), "generations")
        rows = self.store.catalog.find(keys)
        rows, reported = rows[rows >= 0], generations[rows >= 0]
        self.store.drop(rows[self.store.catalog.generation[rows] == reported])
        self.counters["checksum_failures"] += len(keys)
        for tier, (key, generation) in itertools.product(self.tiers, zip(keys, generations.tolist(), strict=True)):
            tier.drop(key.tobytes(), generation)

    def _unsaved(self) -> np.ndarray | None:
        """The objects to keep from eviction, as they are about to reach a disk."""
        level = self.levels[0] if self.levels else None
        if level is None or level.tier.code != protocol.DISK or level.idle or self.now_s < self._urgent_until_s:
            return None
        return level.unsaved if self.now_s - level.progress_s < _DISK_PATIENCE_S else None

    def _place_reservations(self) -> None:
        while self._reserving:
            call, session, batch = self._reserving[0]
            reply: protocol.Reserved | None = protocol.Reserved(protocol.Objects())
            if self._is_banned(session, batch.label, int(self.wall_clock())):
                everything = np.arange(len(batch.keys), dtype=np.int32)
                reply = protocol.Reserved(protocol.Objects(), len(everything), everything.tobytes())
            elif call.request in session.unanswered:
                patient = self.now_s - call.began_s < RESERVE_WAIT_S
                reply = self.reservations.reserve(session, call.request, batch, self._unsaved(), patient)
            if reply is None:
                return
            self._reserving.popleft()
            self._reply(call, session, reply)

    @property
    def idle_s(self) -> float:
        """How long `advance` can wait if nothing happens."""
        if self.has_work or any(level.ready for level in self.levels):
            return 0
        return _RANKING_DELAY_S if self.now_s < self._ranking_s else _CHORES_S

    def advance(self, now_s: float) -> None:
        """Do what no reply had to wait for, and what has become possible or due."""
        self.now_s = now_s
        self.store.admit_commits()
        self._poll_tiers()
        self._answer_fetches()
        self._place_reservations()
        for level in self.levels:
            level.pump(now_s)
        if self._poll_tiers():
            self._answer_fetches()
        busy = len(self.reservations) or self._reserving or not self._promotions.idle
        if not busy and now_s >= self._ranking_s:
            self.store.prepare_eviction(self._unsaved())
        if now_s - self._chores_s >= _CHORES_S:
            self._chores_s = now_s
            self._do_chores()

    def _poll_tiers(self) -> bool:
        happened = [(level, event) for level in self.levels for event in level.tier.poll(self.now_s)]
        for level, event in happened:
            match event:
                case events.Written():
                    level.written(event, self.now_s)
                case events.Lost():
                    level.catch_up()
                case events.Gauged():
                    self._promotions.speedometers[self.levels.index(level)].gauged(event.bytes_per_s, self.now_s)
                case events.Read():
                    self._promotions.arrived(event, self.now_s)
                case events.Progressed():
                    self._promotions.progressed(event)
                case events.Stalled():
                    self._promotions.stalled(event.ticket, self.now_s)
                case _:
                    self.awaited.pop(event.ticket)(event)
        return bool(happened)

    def _answer_fetches(self) -> None:
        if self._promotions.idle:
            return
        for window in self._promotions.advance(self.now_s, self._unsaved):
            indices = np.flatnonzero(window.rows >= 0)
            postponed = window.unplaced if window.wanted and window.postpones else NO_ROWS
            if not window.wanted:
                self.store.release(window.rows[indices])
                indices = indices[:0]
            else:
                self.counters["fetch_misses"] += len(window.rows) - len(indices) - len(postponed)
            rows = window.rows[indices]
            leased = self.store.describe(window.group.info, indices, rows)
            reply = protocol.Fetched(leased, postponed.astype(np.int32).tobytes(), self._speeds())
            self._grant(window.call, window.session, rows, reply)

    def _expire_leases(self, is_due: Callable[[Lease], bool]) -> None:
        for session in self.sessions.values():
            due = [request for request, lease in session.leases.items() if is_due(lease)]
            self.counters["expired_leases"] += len(due)
            self._end(session, due)

    def _do_chores(self) -> None:
        self._expire_leases(lambda lease: lease.began_s < self.now_s - self._lease_timeout_s)
        self.reservations.expire(self.now_s)
        self.store.eviction.now_s = self.now_s
        for scope in self.store.quota_bytes:  # objects that were leased when it was set, or that a tenant has fetched
            self.store.fit_quota(scope, spare=self._unsaved())
        self.store.save_hints()
