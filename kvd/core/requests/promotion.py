"""Brings objects from the lower tiers into RAM, one window of a hit at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from kvd.core.catalog import as_keys
from kvd.core.forgetting.bans import Bans
from kvd.core.ram.store import ALGORITHM, RamStore
from kvd.core.requests.sessions import Call, Session, SessionGroup
from kvd.core.requests.speed import Speedometer
from kvd.core.tier import Progressed, Read
from kvd.core.write_behind import WriteBehind
from kvd.protocol import TIER_NAMES
from shm.headers import Header, stored_at_s

ROOM_WAIT_S = 2.0
FETCH_WAIT_S = 5.0


@dataclass(eq=False)
class Window:
    """One `Fetch`."""

    call: Call
    session: Session
    group: SessionGroup
    keys: np.ndarray
    rows: np.ndarray  # held where the object has arrived, else -1
    unplaced: np.ndarray  # the indices that still wait for room
    partial: bool  # the client asks again for what is unplaced
    reading: int = 0
    arrived: int = 0  # of those, how many only wait to be published
    answered: bool = False

    @property
    def wanted(self) -> bool:
        return self.call.request in self.session.unanswered

    @property
    def postpones(self) -> bool:
        return self.partial and bool((self.rows >= 0).any())

    def is_given_up(self, now_s: float) -> bool:
        return not self.wanted or now_s - self.call.began_s > FETCH_WAIT_S

    def is_due(self, now_s: float) -> bool:
        """Whether to publish its arrivals now. Publishing them together costs little more than publishing one."""
        return self.is_given_up(now_s) or 0 < self.arrived == self.reading


@dataclass
class _Promotion:
    name: tuple[int, bytes]  # group and key
    row: int  # held until the tier gives the pages back
    level: int = 0
    arrived: bool = False
    waiters: list[tuple[Window, int]] = field(default_factory=list)


class Promotions:
    def __init__(self, store: RamStore, levels: Sequence[WriteBehind], bans: Bans, tickets: Iterator[int]) -> None:
        self._store, self._levels, self._bans, self._tickets = store, levels, bans, tickets
        self.speedometers = [Speedometer(level.tier.code) for level in levels]
        self.windows: list[Window] = []
        self._by_name: dict[tuple[int, bytes], _Promotion] = {}
        self._by_ticket: dict[int, _Promotion] = {}
        self._arrivals: dict[tuple[int, int], list[tuple[_Promotion, Header]]] = {}  # by group and level

    @property
    def idle(self) -> bool:
        return not (self.windows or self._arrivals)

    def open(self, call: Call, session: Session, group: SessionGroup, keys: np.ndarray, partial: bool) -> None:
        self.windows.append(Window(call, session, group, keys, np.full(len(keys), -1), np.arange(len(keys)), partial))

    def advance(self, now_s: float, spare: Callable[[], np.ndarray | None]) -> list[Window]:
        """Start what there is room for, and return the windows that are to be answered."""
        if not self.windows or any(window.is_due(now_s) for window in self.windows):
            self._publish_arrivals()
        short_of_room: set[Session] = set()  # A client copies its windows in order, so they get room in order.
        for window in self.windows:
            waited_s = now_s - window.call.began_s
            if window.wanted and len(window.unplaced) and window.session not in short_of_room:
                self._place(window, spare() if waited_s < ROOM_WAIT_S / 2 else None, now_s)
                if len(window.unplaced):
                    short_of_room.add(window.session)
            # The rest may be waiting for the very room that this window holds.
            settled = not len(window.unplaced) or window.postpones or waited_s > ROOM_WAIT_S
            window.answered = (settled and not window.reading) or window.is_given_up(now_s)
        finished = [window for window in self.windows if window.answered]
        self.windows = [window for window in self.windows if not window.answered]
        return finished

    def _place(self, window: Window, spare: np.ndarray | None, now_s: float) -> None:
        store, group, arena = self._store, window.group, window.session.arena
        rows = store.catalog.find_in(group.id, window.keys[window.unplaced])
        window.rows[window.unplaced] = rows
        store.hold(rows[rows >= 0])
        below = window.unplaced[rows < 0].tolist() if self._levels else []
        missing = {index: (group.id, window.keys[index].tobytes()) for index in below}
        new = [name for name in dict.fromkeys(missing.values()) if name not in self._by_name]
        if count := store.make_room(group.info, len(new), arena, spare):
            rows = store.allocate(group.id, count, arena, key=as_keys(b"".join(key for _, key in new[:count])))
            for name, row in zip(new, rows.tolist(), strict=False):
                self._by_name[name] = _Promotion(name, row)
                self._read(self._by_name[name], now_s)
        for index, name in missing.items():
            if name in self._by_name:
                self._by_name[name].waiters.append((window, index))
                window.reading += 1
                window.arrived += self._by_name[name].arrived
        unplaced = [index for index, name in missing.items() if name not in self._by_name]
        window.unplaced = np.array([] if unplaced and store.why_no_room(group.info) else unplaced, np.int64)

    def _read(self, promotion: _Promotion, now_s: float) -> None:
        ticket = next(self._tickets)
        self._by_ticket[ticket] = promotion
        header, pages = self._store.view(promotion.row)
        self.speedometers[promotion.level].began(ticket, header.group.object_bytes, now_s)
        self._levels[promotion.level].tier.read(ticket, header.group, header.key, pages)

    def progressed(self, event: Progressed) -> None:
        self.speedometers[self._by_ticket[event.ticket].level].progressed(event.ticket, event.size_bytes)

    def stalled(self, ticket: int, now_s: float) -> None:
        promotion = self._by_ticket[ticket]
        self.speedometers[promotion.level].ended(ticket, False, now_s)
        self._answer(promotion, -1)

    def arrived(self, event: Read, now_s: float) -> None:
        promotion, header = self._by_ticket.pop(event.ticket), event.header
        self.speedometers[promotion.level].ended(event.ticket, header is not None, now_s)
        number, key = promotion.name
        group = self._store.catalog.groups[number]
        expected = key, group.tag, 8 * group.parts, ALGORITHM
        if header is not None and (header.key, header.group.tag, len(header.checksums), header.algorithm) == expected:
            self._arrivals.setdefault((number, promotion.level), []).append((promotion, header))
            promotion.arrived = True
            for window, _ in promotion.waiters:
                window.arrived += 1
        elif promotion.level + 1 < len(self._levels) and any(not window.answered for window, _ in promotion.waiters):
            promotion.level += 1
            self._read(promotion, now_s)
        else:
            self._finish(number, [promotion])

    def _is_banned(self, header: Header) -> bool:
        return self._bans.applies(header.group.namespace, header.tenant, stored_at_s(header.generation))

    def _publish_arrivals(self) -> None:
        store, catalog = self._store, self._store.catalog
        while self._arrivals:
            (number, source), arrivals = self._arrivals.popitem()
            if banned := [promotion for promotion, header in arrivals if self._is_banned(header)]:
                self._finish(number, banned)
                if not (arrivals := [arrival for arrival in arrivals if not self._is_banned(arrival[1])]):
                    continue
            promotions, headers = zip(*arrivals, strict=True)
            rows = np.array([promotion.row for promotion in promotions])
            catalog.parent[rows] = as_keys(b"".join(header.parent for header in headers))
            for name in ("generation", "block", "priority"):
                getattr(catalog, name)[rows] = [getattr(header, name) for header in headers]
            store.label(rows, np.array([header.tenant for header in headers], np.uint64))
            checksums = np.frombuffer(b"".join(header.checksums for header in headers), np.uint64)
            published = store.commit(rows, checksums.reshape(len(rows), -1))
            store.admit_commits()
            for level, behind in enumerate(self._levels):
                (behind.add if level < source else behind.mark_saved)(published)
            store.counters[f"promoted_objects_{TIER_NAMES[self._levels[source].tier.code]}"] += len(rows)
            self._finish(number, promotions)

    def _finish(self, group: int, promotions: Sequence[_Promotion]) -> None:
        """Gives the waiters whatever is visible under each key now."""
        found = self._store.catalog.find_in(group, as_keys(b"".join(promotion.name[1] for promotion in promotions)))
        for promotion, row in zip(promotions, found.tolist(), strict=True):
            self._answer(promotion, row)
        self._store.release(np.array([promotion.row for promotion in promotions]))

    def _answer(self, promotion: _Promotion, row: int) -> None:
        if self._by_name.get(promotion.name) is promotion:
            del self._by_name[promotion.name]
        for window, index in promotion.waiters:
            window.reading -= 1
            window.arrived -= promotion.arrived
            if row >= 0 and not window.answered:
                window.rows[index] = row
                self._store.hold(np.array([row]))
        promotion.waiters = []
