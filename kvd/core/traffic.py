"""Keeps the engines' last requests for other processes to study, so that no request waits for that."""

import weakref
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from kvd import protocol
from kvd.core.requests.lookup import Survey
from kvd.core.requests.sessions import Session, SessionGroup
from kvd.sizing.events import Asked, Event, Model, Noted

MAX_BYTES = 16 << 20
_REPLY_BYTES = 256 << 10
_ENTRY_BYTES = 128  # what Python adds to each event


class _View(NamedTuple):
    model: Model
    followed: tuple[int, ...]  # the groups that stand for all blocks and for all snapshots


def _view(groups: Sequence[SessionGroup]) -> _View:
    specs = [group.spec for group in groups]
    kinds = [spec.kind for spec in specs]
    lead = kinds.index("paged") if "paged" in kinds else 0
    markers = [kinds.index(kind) for kind in ("state", "window") if kind in kinds]
    tokens = specs[lead].block_tokens
    block_bytes = sum(s.object_bytes * tokens // s.block_tokens for s in specs if s.kind in ("paged", "optional"))
    snapshot_bytes = sum(s.object_bytes * {"state": 1, "window": s.window_blocks}.get(s.kind, 0) for s in specs)
    info = groups[lead].info
    return _View(Model(info.namespace, info.tag, tokens, max(block_bytes, 1), snapshot_bytes), (lead, *markers[:1]))


class TrafficLog:
    """Events are numbered from 0. The oldest are dropped, read or not."""

    def __init__(self) -> None:
        self.counters = dict.fromkeys(("lookup_tokens", "hit_tokens", "saved_tokens"), 0)
        self._events: dict[int, bytes] = {}
        self._first = self._end = self._bytes = 0
        self._views: weakref.WeakKeyDictionary[Session, _View] = weakref.WeakKeyDictionary()

    def looked_up(self, now_s: float, session: Session, survey: Survey) -> None:
        model, (fork_blocks, engine_blocks) = self._view_of(session).model, survey.fork_and_engine_blocks()
        self.counters["lookup_tokens"] += survey.blocks * model.block_tokens
        self.counters["hit_tokens"] += survey.hit_blocks * model.block_tokens
        self.counters["saved_tokens"] += (survey.hit_blocks - engine_blocks) * model.block_tokens
        if survey.blocks:
            self._add(Asked(now_s, model, survey.chain.tobytes(), survey.hit_blocks, fork_blocks, engine_blocks))

    def note(self, now_s: float, session: Session, request: protocol.Message) -> None:
        """Takes any request that has passed its checks."""
        if not isinstance(request, protocol.Reserve | protocol.Touch | protocol.Supersede):
            return
        model, followed = self._view_of(session)
        if request.group not in followed:
            return
        kind = session.groups[request.group].spec.kind
        if isinstance(request, protocol.Reserve):
            self._add(Noted(now_s, model, "offered", kind, request.keys, request.parents, request.priorities))
        elif isinstance(request, protocol.Supersede):
            self._add(Noted(now_s, model, "superseded", kind, request.keys))
        elif request.retain_s != 0:
            self._add(Noted(now_s, model, "touched", kind, request.keys))

    def read(self, cursor: int | None) -> protocol.Traffic:
        wanted = self._end if cursor is None else min(cursor, self._end)
        start = stop = max(wanted, self._first)
        size_bytes = 0
        while stop < self._end and size_bytes < _REPLY_BYTES:
            size_bytes += len(self._events[stop]) + _ENTRY_BYTES
            stop += 1
        return protocol.Traffic(stop, start - wanted, [self._events[number] for number in range(start, stop)])

    def _view_of(self, session: Session) -> _View:
        if (view := self._views.get(session)) is None:
            view = self._views[session] = _view(session.groups)
        return view

    def _add(self, event: Event) -> None:
        self._events[self._end] = data = msgspec.msgpack.encode(event)
        self._end += 1
        self._bytes += len(data) + _ENTRY_BYTES
        while self._bytes > MAX_BYTES:
            self._bytes -= len(self._events.pop(self._first)) + _ENTRY_BYTES
            self._first += 1
