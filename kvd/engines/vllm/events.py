"""Tells vLLM where kvd has the objects that its requests stored or found, for the KV events that routers read."""

import time
from collections.abc import Iterable

from vllm.v1.kv_offload.base import Locality, Medium, OffloadingEvent, OffloadKey

from kvd.client import KEY_BYTES, Index

MAX_FOLLOWED = 1 << 18
"""vLLM keeps an object's tokens for as long as it is announced."""
_READ_EVERY_S = 0.05
MEDIA = {
    "ram": (Medium.CPU, Locality.LOCAL),
    "disk": (Medium.STORAGE, Locality.LOCAL),
    "remote": (Medium.STORAGE, Locality.REMOTE),
}
Name = tuple[str, bytes]
"""A group and a key."""


class Announcer:
    """vLLM can describe only objects whose tokens it has seen, so the rest of kvd's feed is passed over."""

    def __init__(self, index: Index) -> None:
        self._feed = index.watch()
        self._update, self._read_s = self._feed.read(), 0.0
        self._followed: dict[Name, tuple[OffloadKey, set[str]]] = {}
        """vLLM's key for each object, and the tiers that it was announced in. The oldest is first."""
        self._events: list[OffloadingEvent] = []

    def follow(self, name: Name, key: OffloadKey) -> None:
        self._followed.setdefault(name, (key, set()))
        if len(self._followed) > MAX_FOLLOWED:
            self._withdraw([next(iter(self._followed))])

    def settle(self, name: Name, tier: str) -> None:
        """A followed object was stored in a tier or found there, or neither. kvd's feed leaves out the remote tier."""
        if tier in ("ram", "disk"):
            self._change(name, tier, present=True)
        elif name in self._followed and not self._followed[name][1]:
            self._withdraw([name])

    def clear(self) -> None:
        """vLLM has told the routers that it has nothing."""
        self._followed, self._events = {}, []

    def take(self) -> list[OffloadingEvent]:
        if self._update.done() and time.monotonic() > self._read_s + _READ_EVERY_S:
            update, self._update, self._read_s = self._update.result(), self._feed.read(), time.monotonic()
            if update.is_reset:
                self._withdraw([name for name, (_, tiers) in self._followed.items() if tiers])
            for change in update.changes:
                for start in range(0, len(change.keys), KEY_BYTES):
                    self._change((change.group, change.keys[start : start + KEY_BYTES]), change.tier, change.present)
        events, self._events = self._events, []
        return events

    def _change(self, name: Name, tier: str, present: bool) -> None:
        if name not in self._followed:
            return
        key, tiers = self._followed[name]
        if present != (tier in tiers):
            tiers ^= {tier}
            self._emit(key, tier, removed=not present)
            if not tiers:
                self._withdraw([name])

    def _withdraw(self, names: Iterable[Name]) -> None:
        for name in names:
            key, tiers = self._followed.pop(name)
            for tier in sorted(tiers):
                self._emit(key, tier, removed=True)
            if "ram" not in tiers:  # vLLM counts every object that it has looked up or offered as in RAM.
                self._emit(key, "ram", removed=True, metadata_only=True)

    def _emit(self, key: OffloadKey, tier: str, **fields: bool) -> None:
        medium, locality = MEDIA[tier]
        self._events.append(OffloadingEvent([key], medium, locality=locality, removal_expected=True, **fields))
