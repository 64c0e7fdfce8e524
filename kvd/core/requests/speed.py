"""Measures how fast a lower tier delivers, from the reads that pass through the daemon."""

from dataclasses import dataclass
from typing import NamedTuple

from kvd.protocol import TierSpeed

_TICK_S = 0.001
"""The daemon's clock is read once a round, so nothing shorter can be timed."""
_TELLING_S = 0.01
"""A quicker read was too small to fill the tier. It only shows that the tier is at least so fast."""
_MOST_READS_AT_ONCE = 8
"""Up to so many reads share a tier, and those that end cannot see how far the others have come."""
_SPAN_S = 2.0
"""A busy tier's rate is taken over between one and two such spans, since reads end in clumps."""
_LATENCY_MEMORY = 0.75


class _Mark(NamedTuple):
    at_s: float
    delivered_bytes: int
    """The tier's total by then."""


@dataclass
class _Read:
    began: _Mark
    size_bytes: int
    missing_bytes: int


class Speedometer:
    """It counts all that the tier delivers while it is busy, so the rate holds however many reads overlap.

    Reads under way leave a range of possible rates, and the last rate stands as long as it lies in that range.
    """

    def __init__(self, tier: int) -> None:
        self._tier = tier
        self._reads: dict[int, _Read] = {}
        self._backlog_bytes = self._delivered_bytes = 0
        self._older = self._newer = _Mark(0, 0)
        self._bytes_per_s = self._latency_s = self._measured_s = 0.0
        self._clump_bytes, self._bytes_per_s_before_clump = 0, 0.0
        """A clump is the reads that end in one round."""

    def searched(self, seconds: float) -> None:
        """One slow answer raises the latency a little, and one quick answer lowers it at once."""
        blend = _LATENCY_MEMORY * self._latency_s + (1 - _LATENCY_MEMORY) * seconds
        self._latency_s = min(seconds, blend) if self._latency_s else seconds

    def gauged(self, bytes_per_s: float, now_s: float) -> None:
        """The tier's own estimate stands in until it has delivered something."""
        if not self._delivered_bytes:
            self._bytes_per_s, self._measured_s = bytes_per_s, now_s

    def began(self, ticket: int, size_bytes: int, now_s: float) -> None:
        now = _Mark(now_s, self._delivered_bytes)
        if not self._reads:
            self._older = self._newer = now
        elif now_s - self._newer.at_s > _SPAN_S:
            self._older, self._newer = self._newer, now
        self._reads[ticket] = _Read(now, size_bytes, size_bytes)
        self._backlog_bytes += size_bytes

    def progressed(self, ticket: int, size_bytes: int) -> None:
        """A snapshot takes its share of the tier for as long as many blocks do, so it counts piece by piece."""
        if (read := self._reads.get(ticket)) is None:
            return
        size_bytes = min(size_bytes, read.missing_bytes)
        read.missing_bytes -= size_bytes
        self._backlog_bytes -= size_bytes
        self._delivered_bytes += size_bytes

    def ended(self, ticket: int, arrived: bool, now_s: float) -> None:
        """A stalled read is ended early, or an idle tier would seem busy. Later news of it is ignored."""
        if (read := self._reads.pop(ticket, None)) is None:
            return
        self._backlog_bytes -= read.missing_bytes
        if not arrived:
            return
        self._delivered_bytes += read.missing_bytes
        if now_s != self._measured_s:
            self._clump_bytes, self._bytes_per_s_before_clump = 0, self._bytes_per_s
        self._clump_bytes += read.size_bytes
        unseen_bytes = min(self._backlog_bytes, (_MOST_READS_AT_ONCE - 1) * self._clump_bytes)
        start = min(self._older, read.began)
        bytes_per_s = max(self._bytes_per_s_before_clump, self._rate_since(start, now_s, 0))
        for mark in (start, read.began):  # The read's own time shows sooner that the tier has turned slow.
            if now_s - mark.at_s >= max(_TELLING_S, 3 * self._latency_s):
                bytes_per_s = min(bytes_per_s, self._rate_since(mark, now_s, unseen_bytes))
        self._bytes_per_s, self._measured_s = bytes_per_s, now_s

    def report(self, now_s: float) -> TierSpeed:
        age_s = now_s - self._measured_s if self._bytes_per_s else None
        return TierSpeed(self._tier, self._bytes_per_s, self._latency_s, self._backlog_bytes, age_s)

    def _rate_since(self, mark: _Mark, now_s: float, unseen_bytes: int) -> float:
        took_s = now_s - mark.at_s
        size_bytes = self._delivered_bytes - mark.delivered_bytes + unseen_bytes
        return size_bytes / max(took_s - self._latency_s, took_s / 2, _TICK_S)
