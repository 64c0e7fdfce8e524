"""Watches the loads from kvd's disk and remote tiers, and tells which have stopped paying."""

from dataclasses import dataclass

from inferd.engine.scheduling.slow_tiers.costs import Costs, Option

_MARGIN = 1.25
"""A load goes on until its rest takes so many times what it is allowed, as estimates waver."""
_IN_FLIGHT_S = 0.15
"""kvd's client asks for so much reading at a time, all of which may arrive together."""
_LATE = 2
_LEAST_SLACK_S = 0.02
_SLACK = 0.05
"""A tier has stalled when its next delivery takes `_LATE` times as long as it should, plus this share of the saving."""


@dataclass
class _Load:
    option: Option
    missing_bytes: float

    def left(self) -> dict[int, float]:
        """By tier. The part in RAM comes first."""
        share = min(1, self.missing_bytes / sum(self.option.slow_bytes.values()))
        return {tier: share * size for tier, size in self.option.slow_bytes.items()}


class LoadWatch:
    def __init__(self, costs: Costs, keeps_what_arrived: bool) -> None:
        """`keeps_what_arrived` is false for a model that cannot resume without the snapshot at the load's end."""
        self._costs = costs
        self._keeps_what_arrived = keeps_what_arrived
        self._loads: dict[int, _Load] = {}
        """By id, the oldest first, which is the order in which they are served."""
        self._moved_s: dict[int, float] = {}
        """By tier: when a load last got something from it, or began to wait for it."""

    def add(self, load: int, option: Option) -> None:
        for tier in option.slow_bytes.keys() - self._costs.queued_bytes.keys():
            self._moved_s[tier] = self._costs.now_s
        self._loads[load] = _Load(option, float("inf"))
        self._count()

    def remove(self, load: int) -> None:
        if watched := self._loads.pop(load, None):
            self._moved_s |= dict.fromkeys(watched.option.slow_bytes, self._costs.now_s)
            self._count()

    def hopeless(self) -> list[int]:
        """The loads to give up, after the latest report. They are watched no more."""
        costs = self._costs
        if not self._loads:
            return []
        for id, load in self._loads.items():
            if (missing_bytes := costs.report.missing_bytes.get(id, 0)) < load.missing_bytes:
                load.missing_bytes = missing_bytes
                self._moved_s |= dict.fromkeys(load.option.slow_bytes, costs.now_s)
        given_up = []
        ahead_bytes: dict[int, float] = {}
        for id, load in self._loads.items():
            queue = {tier: ahead_bytes.get(tier, 0) + size for tier, size in load.left().items()}
            if self._still_pays(load, queue):
                ahead_bytes |= queue
            else:
                given_up.append(id)
        for id in given_up:
            del self._loads[id]
        costs.queued_bytes = ahead_bytes
        return given_up

    def _still_pays(self, load: _Load, queue_bytes: dict[int, float]) -> bool:
        costs, option = self._costs, load.option
        rest_s, slack_s = 0.0, max(_LEAST_SLACK_S, _SLACK * option.allowed_read_s)
        for tier, size_bytes in queue_bytes.items():
            if not (bytes_per_s := costs.bytes_per_s(tier)):
                return False
            if not load.missing_bytes:  # Only other ranks are still loading, whose progress is not known.
                return costs.now_s - self._moved_s[tier] <= option.allowed_read_s + slack_s
            speed = costs.speeds[tier]
            asked_bytes = min(size_bytes, max(costs.report.object_bytes) + _IN_FLIGHT_S * bytes_per_s)
            due_s = 2 * speed.latency_s + (speed.backlog_bytes + asked_bytes) / bytes_per_s
            if costs.now_s - self._moved_s[tier] > _LATE * due_s + slack_s:
                costs.note_stall(tier)
                return False
            rest_s += size_bytes / bytes_per_s
        share = sum(load.left().values()) / sum(option.slow_bytes.values()) if self._keeps_what_arrived else 1
        return rest_s <= _MARGIN * share * option.allowed_read_s + slack_s

    def _count(self) -> None:
        queued = self._costs.queued_bytes = {}
        for load in self._loads.values():
            for tier, size_bytes in load.left().items():
                queued[tier] = queued.get(tier, 0) + size_bytes
