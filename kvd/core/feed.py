"""A bounded record of what enters and leaves RAM and the disk, for the clients that watch."""

from collections import deque
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from kvd import protocol
from kvd.core.catalog import VISIBLE, Catalog
from kvd.core.requests.sessions import Session, refusal

KEPT_KEYS = 1 << 18
KEYS_AT_ONCE = 1 << 14
_ENTRY_KEYS = 16  # what an entry weighs beside its keys
_ROW_BITS = 40


class _Entry(NamedTuple):
    tier: int
    present: bool
    tag: bytes
    keys: np.ndarray


class Feed:
    """It keeps nothing for any one watcher: a watcher that has fallen behind the record starts again with a listing."""

    def __init__(self, catalogs: Mapping[int, Catalog]) -> None:
        """`catalogs` are by tier. Nothing is recorded until somebody watches."""
        self._catalogs = list(catalogs.items())
        self._entries: deque[_Entry] = deque()
        self._first = 0  # the number of the oldest entry
        self._weight = 0

    def answer(self, session: Session, request: protocol.Watch) -> protocol.Changed:
        """Changes come first, and a page of the listing only once they are up to date, so that order is time."""
        for tier, catalog in self._catalogs:
            catalog.on_change = partial(self._record, tier, catalog)
        end = self._first + len(self._entries)
        is_reset = request.since is None or not self._first <= request.since <= end
        since, listing = (end, 0) if request.since is None or is_reset else (request.since, request.listing)
        entries, weight = [], 0
        while since < end and weight < KEYS_AT_ONCE:
            entries.append(self._entries[since - self._first])
            since, weight = since + 1, weight + len(entries[-1].keys) + _ENTRY_KEYS
        if listing is not None and since == end:
            page, listing = self._list(listing)
            entries += page
        numbers = {group.info.tag: number for number, group in enumerate(session.groups)}
        changes = [
            protocol.Change(number, entry.tier, entry.present, session.groups[number].object_keys(entry.keys).tobytes())
            for entry in entries
            if (number := numbers.get(entry.tag)) is not None
        ]
        return protocol.Changed(changes, since, listing, is_reset, is_current=since == end and listing is None)

    def _list(self, listing: int) -> tuple[list[_Entry], int | None]:
        level, start = divmod(listing, 1 << _ROW_BITS)
        if level >= len(self._catalogs):
            raise refusal("malformed", "listing is not from this daemon's last answer")
        tier, catalog = self._catalogs[level]
        stop = min(start + KEYS_AT_ONCE, catalog.numbers.end)
        entries = _by_group(tier, catalog, start + np.flatnonzero(catalog.state[start:stop] == VISIBLE), True)
        if stop < catalog.numbers.end:
            return entries, listing + KEYS_AT_ONCE
        return entries, (level + 1) << _ROW_BITS if level + 1 < len(self._catalogs) else None

    def _record(self, tier: int, catalog: Catalog, rows: np.ndarray, present: bool) -> None:
        for start in range(0, len(rows), KEYS_AT_ONCE):
            for entry in _by_group(tier, catalog, rows[start : start + KEYS_AT_ONCE], present):
                self._entries.append(entry)
                self._weight += len(entry.keys) + _ENTRY_KEYS
        while self._weight > KEPT_KEYS:
            self._weight -= len(self._entries.popleft().keys) + _ENTRY_KEYS
            self._first += 1


def _by_group(tier: int, catalog: Catalog, rows: np.ndarray, present: bool) -> list[_Entry]:
    groups = catalog.group[rows]
    return [
        _Entry(tier, present, catalog.groups[group].tag, catalog.key[rows[groups == group]])
        for group in set(groups.tolist())
    ]
