"""Measures how fast a lower tier delivers, from the reads that pass through the daemon."""

from typing import NamedTuple

from kvd.protocol import TierSpeed

_TICK_S = 0.001
"""The daemon's clock is read once a round, so nothing shorter can be timed."""
_TELLING_S = 0.01
"""A quicker read was too small to fill the tier. It only shows that the tier is at least so fast."""
_SIDE_BY_SIDE = 4
"""About so many reads share a tier, and the first of them to end cannot see the others' progress."""
_LATENCY_MEMORY = 0.75


class _Read(NamedTuple):
    size_bytes: int
    began_s: float
    delivered_bytes: int
    """The tier's total when it began."""


class Speedometer:
    """A read's rate is all that the tier delivered while it was under way, so it holds however many reads overlap."""

    def __init__(self, tier: int) -> None:
        self._tier = tier
        self._reads: dict[int, _Read] = {}
        self._backlog_bytes = self._delivered_bytes = 0
        self._delivered_when_idle_bytes = 0
        self._bytes_per_s = self._latency_s = self._measured_s = 0.0

    def searched(self, seconds: float) -> None:
        """One slow answer raises the latency a little, and one quick answer lowers it at once."""
        blend = _LATENCY_MEMORY * self._latency_s + (1 - _LATENCY_MEMORY) * seconds
        self._latency_s = min(seconds, blend) if self._latency_s else seconds

    def gauged(self, bytes_per_s: float, now_s: float) -> None:
        """The tier's own estimate stands in until it has delivered an object."""
        if not self._delivered_bytes:
            self._bytes_per_s, self._measured_s = bytes_per_s, now_s

    def began(self, ticket: int, size_bytes: int, now_s: float) -> None:
        if not self._reads:
            self._delivered_when_idle_bytes = self._delivered_bytes
        self._reads[ticket] = _Read(size_bytes, now_s, self._delivered_bytes)
        self._backlog_bytes += size_bytes

    def ended(self, ticket: int, arrived: bool, now_s: float) -> None:
        read = self._reads.pop(ticket)
        self._backlog_bytes -= read.size_bytes
        if not arrived:
            return
        self._delivered_bytes += read.size_bytes
        took_s = now_s - read.began_s
        seconds = max(took_s - self._latency_s, took_s / 2, _TICK_S)
        least_bytes = most_bytes = self._delivered_bytes - read.delivered_bytes
        if read.delivered_bytes == self._delivered_when_idle_bytes:
            most_bytes = min(least_bytes + self._backlog_bytes, _SIDE_BY_SIDE * least_bytes)
        if took_s >= max(_TELLING_S, 3 * self._latency_s):
            self._bytes_per_s = min(self._bytes_per_s, most_bytes / seconds)
        self._bytes_per_s = max(self._bytes_per_s, least_bytes / seconds)
        self._measured_s = now_s

    def report(self, now_s: float) -> TierSpeed:
        age_s = now_s - self._measured_s if self._bytes_per_s else None
        return TierSpeed(self._tier, self._bytes_per_s, self._latency_s, self._backlog_bytes, age_s)
