"""Brings objects from the lower tiers into RAM, one window of a hit at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from kvd.core.catalog import as_keys
from kvd.core.ram.store import ALGORITHM, RamStore
from kvd.core.requests.sessions import Call, Session, SessionGroup
from kvd.core.tier import Read
from kvd.core.write_behind import WriteBehind
from kvd.protocol import TIER_NAMES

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
    reading: int = 0
    answered: bool = False


@dataclass
class _Promotion:
    name: tuple[int, bytes]  # group and key
    row: int  # held until the tier gives the pages back
    level: int = 0
    waiters: list[tuple[Window, int]] = field(default_factory=list)


class Promotions:
    def __init__(
        self, store: RamStore, levels: Sequence[WriteBehind], memory: Sequence[memoryview], tickets: Iterator[int]
    ) -> None:
        self._store, self._levels, self._memory, self._tickets = store, levels, memory, tickets
        self.windows: list[Window] = []
        self._by_name: dict[tuple[int, bytes], _Promotion] = {}
        self._by_ticket: dict[int, _Promotion] = {}

    def open(self, call: Call, session: Session, group: SessionGroup, keys: np.ndarray) -> None:
        self.windows.append(Window(call, session, group, keys, np.full(len(keys), -1), np.arange(len(keys))))

    def advance(self, now_s: float, spare: Callable[[], np.ndarray | None]) -> list[Window]:
        """Start what there is room for, and return the windows that are to be answered."""
        for window in self.windows:
            waited_s = now_s - window.call.began_s
            wanted = window.call.request in window.session.unanswered
            if wanted and len(window.unplaced):
                self._place(window, spare() if waited_s < ROOM_WAIT_S / 2 else None)
            settled = not window.reading and (not len(window.unplaced) or waited_s > ROOM_WAIT_S)
            window.answered = settled or not wanted or waited_s > FETCH_WAIT_S
        finished = [window for window in self.windows if window.answered]
        self.windows = [window for window in self.windows if not window.answered]
        return finished

    def _place(self, window: Window, spare: np.ndarray | None) -> None:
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
                self._read(self._by_name[name])
        for index, name in missing.items():
            if name in self._by_name:
                self._by_name[name].waiters.append((window, index))
                window.reading += 1
        window.unplaced = np.array([index for index, name in missing.items() if name not in self._by_name], np.int64)

    def _read(self, promotion: _Promotion) -> None:
        ticket = next(self._tickets)
        self._by_ticket[ticket] = promotion
        header, pages = self._store.view(promotion.row, self._memory)
        self._levels[promotion.level].tier.read(ticket, header.group, header.key, pages)

    def stalled(self, ticket: int) -> None:
        self._answer(self._by_ticket[ticket], -1)

    def arrived(self, event: Read) -> None:
        store, catalog = self._store, self._store.catalog
        promotion, header = self._by_ticket.pop(event.ticket), event.header
        rows = np.array([promotion.row])
        number, key = promotion.name
        group = catalog.groups[number]
        expected = key, group.tag, 8 * group.parts, ALGORITHM
        if header is not None and (header.key, header.group.tag, len(header.checksums), header.algorithm) == expected:
            catalog.parent[rows], catalog.generation[rows] = as_keys(header.parent), header.generation
            catalog.block[rows], catalog.priority[rows] = header.block, header.priority
            published = store.commit(rows, np.frombuffer(header.checksums, np.uint64)[None])
            for level, behind in enumerate(self._levels):
                (behind.add if level < promotion.level else behind.mark_saved)(published)
            store.counters[f"promoted_objects_{TIER_NAMES[self._levels[promotion.level].tier.code]}"] += 1
        elif promotion.level + 1 < len(self._levels) and any(not window.answered for window, _ in promotion.waiters):
            promotion.level += 1
            self._read(promotion)
            return
        self._answer(promotion, int(catalog.find_in(number, as_keys(key))[0]))
        store.release(rows)

    def _answer(self, promotion: _Promotion, row: int) -> None:
        if self._by_name.get(promotion.name) is promotion:
            del self._by_name[promotion.name]
        for window, index in promotion.waiters:
            window.reading -= 1
            if row >= 0 and not window.answered:
                window.rows[index] = row
                self._store.hold(np.array([row]))
        promotion.waiters = []
