"""How long it would take to compute a stretch of a prompt, or to read it from kvd's disk or remote tier."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from inferd.engine.commands import TierReport
from inferd.engine.scheduling.caching.hits import Hit, first_needed_blocks
from inferd.engine.scheduling.pace import Pace, Work
from inferd.models.cache_groups import BLOCK_TOKENS, CacheGroup
from kvd.client import TIER_NAMES, TierSpeed

RAM, DISK, REMOTE = map(TIER_NAMES.index, ("ram", "disk", "remote"))
FRESH_S = 1.0
"""A tier that has delivered nothing for so long may have become faster."""
_TELLING_TOKENS = 128
"""A shorter step's time is mostly that of reading the weights, which says little about a long prompt."""
_SHARING_OTHERS = 4
"""With so many other requests in the engine, the device's time counts double: they wait for it too."""


@dataclass(frozen=True)
class Crowd:
    """The other requests, as one that is about to be admitted meets them."""

    count: int = 0
    ahead_s: float = 0.0
    """The prompts that are computed first. A read is free while they are."""

    @property
    def weight(self) -> float:
        return 1 + min(1, self.count / _SHARING_OTHERS)


@dataclass(frozen=True)
class Option:
    """One place to resume."""

    blocks: int
    cost_s: float
    """The time to the first token, in which computing is weighted by the crowd."""
    slow_bytes: dict[int, float]
    """What it needs of each tier below RAM."""
    allowed_read_s: float
    """With a longer read, it would be better to use no such tier."""


class Costs:
    """RAM is taken to be free, since it beats a recompute on any device. All times come from outside."""

    def __init__(self, groups: Sequence[CacheGroup], step_tokens: int, always_loads: bool) -> None:
        self.always_loads = always_loads
        self._groups = groups
        self._step_tokens = step_tokens
        self._pace = Pace()
        self._step_s = self._token_s = self._pair_s = 0.0
        self.report = TierReport()
        self.speeds: dict[int, TierSpeed] = {}
        self.queued_bytes: dict[int, float] = {}
        """By tier: what this engine's loads still wait for."""
        self.version = 0
        """Rises whenever an estimate may have changed."""
        self._delivered_s: dict[int, float] = {}
        self._stalled_s: dict[int, float] = {}

    @property
    def now_s(self) -> float:
        return self.report.now_s

    def observe(self, report: TierReport) -> None:
        if report.speeds and not report.object_bytes:  # The daemon went away while the report was being made.
            report = replace(report, speeds=())
        if report.speeds != self.report.speeds:
            self.version += 1
            self.speeds = {speed.tier: speed for speed in report.speeds}
            self._delivered_s = {s.tier: report.speeds_at_s - s.age_s for s in report.speeds if s.age_s is not None}
        self.report = report

    def learn_step(self, work: Work | None, seconds: float) -> None:
        if self.speeds and work is not None and work.tokens >= _TELLING_TOKENS:
            self.learn_prefill(work, seconds)

    def learn_prefill(self, work: Work, seconds: float) -> None:
        self._pace.learn(work, seconds)
        self._step_s = self._pace.seconds(Work())
        self._token_s = self._pace.seconds(Work(tokens=1)) - self._step_s
        self._pair_s = self._pace.seconds(Work(pairs=1)) - self._step_s
        self.version += 1

    def note_stall(self, tier: int) -> None:
        """Nothing waits for this tier until it delivers again."""
        self._stalled_s[tier] = self.now_s

    def bytes_per_s(self, tier: int) -> float:
        """0 for a tier that is stalled, or has never been read."""
        delivers = self._delivered_s.get(tier, -math.inf) > self._stalled_s.get(tier, -math.inf)
        return self.speeds[tier].bytes_per_s if delivers else 0.0

    def is_fresh(self, tier: int) -> bool:
        return self.bytes_per_s(tier) > 0 and self.now_s - self._delivered_s[tier] < FRESH_S

    def compute_s(self, start: int | np.ndarray, end: int) -> np.ndarray:
        """Between two token positions. A prompt's last block is a step of its own."""
        tokens = np.asarray(end - start)
        steps = np.ceil(tokens / self._step_tokens) + (tokens > BLOCK_TOKENS)
        return steps * self._step_s + tokens * (self._token_s + self._pair_s * (start + tokens / 2))

    def read_s(self, tier: int, size_bytes: float | np.ndarray) -> np.ndarray:
        """Behind the reads that are under way."""
        if not (bytes_per_s := self.bytes_per_s(tier)):
            return np.where(size_bytes, math.inf, 0)
        speed = self.speeds[tier]
        queued_bytes = max(speed.backlog_bytes, self.queued_bytes.get(tier, 0))
        return np.where(size_bytes, speed.latency_s + (queued_bytes + size_bytes) / bytes_per_s, 0)

    def bytes_in(self, tier: int, hit: Hit, positions: np.ndarray, optional: bool = False) -> np.ndarray:
        """What a resume at each position takes from a tier, in the required groups or else in the optional one."""
        total = np.zeros(len(positions))
        for group, own, tiers, size in zip(self._groups, hit.units, hit.tiers, self.report.object_bytes, strict=False):
            if (group.kind == "optional") == optional and tier in tiers:
                before = np.r_[0, np.cumsum((np.frombuffer(tiers, np.uint8) == tier) & np.logical_not(own))]
                total += size * (before[positions] - before[first_needed_blocks(group, positions)])
        return total

    def best(self, hit: Hit, length: int, crowd: Crowd) -> Option:
        """For a prompt of `length` tokens. It is never shorter than the hit that the device and RAM have."""
        positions = np.r_[0, hit.positions]
        sizes = {tier: self.bytes_in(tier, hit, positions) for tier in self.speeds}
        read_s = sum((self.read_s(tier, size) for tier, size in sizes.items()), np.zeros(len(positions)))
        compute_s = crowd.weight * self.compute_s(positions * BLOCK_TOKENS, length)
        cost_s = np.maximum(read_s, crowd.ahead_s) + compute_s
        free = np.flatnonzero(read_s == 0)[-1]
        at = free + cost_s[free:].argmin()
        slow_bytes = {tier: float(size[at]) for tier, size in sizes.items() if size[at]}
        return Option(int(positions[at]), float(cost_s[at]), slow_bytes, float(cost_s[free] - compute_s[at]))
