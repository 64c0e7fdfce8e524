"""Decides how much of a hit in kvd's disk or remote tier is loaded, and changes its mind when the tier does."""

import dataclasses
import math
import weakref
from dataclasses import dataclass, field

import numpy as np

from inferd.engine.commands import CancelLoad, Done, TierReport
from inferd.engine.scheduling.caching.cache import Cache
from inferd.engine.scheduling.caching.hits import Hit, block_sources, blocks_in
from inferd.engine.scheduling.sequence import Phase, Sequence
from inferd.engine.scheduling.slow_tiers.costs import FRESH_S, RAM, REMOTE, Costs, Crowd, Option
from inferd.engine.scheduling.slow_tiers.load_watch import LoadWatch
from inferd.engine.scheduling.transfers import Transfers
from inferd.models.cache_groups import BLOCK_TOKENS

PATIENCE = 0.02
"""The share of its time to the first token that a request spends on finding out whether a tier would pay."""
PROBE_S = 0.25
_PAUSE_GAIN = 1.25
"""A prompt that is being computed turns to a load only if that is so many times as fast."""
_CHANGES_OF_MIND = 4
_REMOTE_OVERDUE_S = 0.25
_LATENCIES = 4
"""So many of its usual round trips may the remote tier take to answer."""


@dataclass
class Case:
    """One sequence's dealings with the slow tiers, up to its next token."""

    asked_s: float = 0.0
    awaits_remote: bool = False
    probe: int | None = None
    option: Option | None = None
    """The last choice."""
    declined: list[bytes] = field(default_factory=list)
    """A lookup's answer that has a longer hit than the sequence took."""
    weighed_version: int = -1
    changes_of_mind: int = 0
    gave_up: bool = False
    """Of the load under way."""
    sources: np.ndarray | None = None
    """By block: the slowest tier that it has been read from for this sequence, before the hit that it starts with."""
    was_paused: bool = False
    """Since it last started to compute."""
    settled_blocks: int = 0
    """The furthest that it had come when it was paused. No later hit counts for these."""

    def note_sources(self, sources: np.ndarray) -> np.ndarray:
        self.sources = sources if self.sources is None else np.maximum(self.sources, sources)
        return self.sources


class SlowHits:
    def __init__(self, cache: Cache, costs: Costs, transfers: Transfers | None, running: list[Sequence]) -> None:
        self._cache = cache
        self._costs = costs
        self._transfers = transfers
        self._running = running
        self._watch = LoadWatch(costs, keeps_what_arrived=not cache.needs_snapshots)
        self._cases: weakref.WeakKeyDictionary[Sequence, Case] = weakref.WeakKeyDictionary()
        self._remote_lookups: dict[int, float] = {}
        """When each unanswered one was sent, the oldest first."""
        self._probe: int | None = None
        self._probed_s = -math.inf
        self._alarm_s = math.inf

    @property
    def weighs(self) -> bool:
        return bool(self._costs.speeds) and not self._costs.always_loads

    @property
    def weighs_remote(self) -> bool:
        return self.weighs and REMOTE in self._costs.speeds

    @property
    def remote_is_overdue(self) -> bool:
        """Further questions would only fill the connection to kvd."""
        oldest_s = next(iter(self._remote_lookups.values()), math.inf)
        return self._costs.now_s - oldest_s > _REMOTE_OVERDUE_S + _LATENCIES * self._costs.speeds[REMOTE].latency_s

    def case(self, seq: Sequence) -> Case:
        return self._cases.setdefault(seq, Case())

    def close_case(self, seq: Sequence) -> bool:
        """Returns whether a slow tier has, or may have, more than the sequence took."""
        case = self._cases.pop(seq, Case())
        return bool(case.declined) or case.awaits_remote

    def observe(self, report: TierReport) -> bool:
        """Gives up the loads that have stopped paying. Returns whether a waiting sequence may now go on."""
        version = self._costs.version
        self._costs.observe(report)
        if hopeless := self._watch.hopeless():
            for seq in self._running:
                if seq.load is not None and seq.load in hopeless:
                    self.case(seq).gave_up = True
                    self._cancel(seq.load)
        if is_due := report.now_s >= self._alarm_s:
            self._alarm_s = math.inf
        return is_due or self._costs.version != version

    def asked(self, seq: Sequence) -> None:
        case = self.case(seq)
        case.asked_s, case.awaits_remote = self._costs.now_s, self.weighs_remote

    def asked_remote(self, lookup: int) -> None:
        self._remote_lookups[lookup] = self._costs.now_s

    def heard_remote(self, lookup: int) -> None:
        del self._remote_lookups[lookup]

    def offer_late(self, seq: Sequence, tiers: list[bytes]) -> None:
        """The remote tier has answered a sequence that did not wait for it."""
        if case := self._cases.get(seq):
            case.awaits_remote = False
            if any(REMOTE in of_group for of_group in tiers) and len(tiers[0]) == len(seq.resumable_keys):
                case.declined, case.weighed_version = tiers, -1

    def choose(self, seq: Sequence, hit: Hit) -> Hit | None:
        """The hit that gives the first token soonest. None while it is worth waiting to know more."""
        case, costs = self.case(seq), self._costs
        case.option, case.declined = None, []
        is_slow = any(tier in tiers for tier in costs.speeds for tiers in hit.tiers)
        if not (self.weighs and (is_slow or case.awaits_remote)):
            return hit
        crowd = self._crowd(seq)
        usable = hit if case.changes_of_mind < _CHANGES_OF_MIND else self._cache.find(seq, [*map(_in_ram, hit.tiers)])
        option = costs.best(usable, len(seq.tokens), crowd)
        patience_s = 0.0
        if option.blocks < hit.blocks:
            self._measure(seq, case, hit, option.blocks)
            patience_s = PATIENCE * option.cost_s if case.probe is not None else 0
        if case.awaits_remote and self._remote_may_answer() and hit.blocks < len(hit.units[0]):
            patience_s = self._patience_with_remote_s(seq, hit, option, crowd)
        if costs.now_s < case.asked_s + patience_s:
            self._alarm_s = min(self._alarm_s, case.asked_s + patience_s)
            return None
        case.option, case.weighed_version = option, costs.version
        case.declined = hit.tiers if option.blocks < hit.blocks else []
        return dataclasses.replace(hit, blocks=option.blocks, tiers=self._without_late_drafts(hit, option))

    def load_began(self, seq: Sequence, load: int) -> None:
        case = self.case(seq)
        if case.option and case.option.slow_bytes:
            self._watch.add(load, case.option)
            if case.probe is not None:
                self._cancel(case.probe)

    def load_ended(self, seq: Sequence) -> bool:
        """Returns whether it had been given up."""
        assert seq.load is not None
        self._watch.remove(seq.load)
        case = self.case(seq)
        gave_up, case.gave_up = case.gave_up, False
        case.changes_of_mind += gave_up
        return gave_up

    def should_pause(self, seq: Sequence) -> bool:
        """Whether a prompt that is being computed would by now do better to load what it declined."""
        case, costs = self._cases.get(seq), self._costs
        if not case or not case.declined or case.weighed_version == costs.version:
            return False
        case.weighed_version = costs.version
        hit, position = self._cache.find(seq, case.declined), seq.home.computed + seq.home.ahead
        if hit.blocks * BLOCK_TOKENS <= position or case.changes_of_mind >= _CHANGES_OF_MIND - 1:
            return False
        crowd = self._crowd(seq)
        option = costs.best(hit, len(seq.tokens), crowd)
        going_on_s = crowd.ahead_s + crowd.weight * costs.compute_s(position, len(seq.tokens))
        if option.slow_bytes and option.blocks * BLOCK_TOKENS > position and _PAUSE_GAIN * option.cost_s < going_on_s:
            case.changes_of_mind += 1
            case.was_paused, case.settled_blocks = True, max(case.settled_blocks, position // BLOCK_TOKENS)
            case.note_sources(block_sources(self._cache.groups, hit))
            return True
        self._measure(seq, case, hit, position // BLOCK_TOKENS)
        return False

    def _cancel(self, transfer: int) -> None:
        assert self._transfers is not None
        self._transfers.send(CancelLoad(transfer))

    def _remote_may_answer(self) -> bool:
        return self.weighs_remote and bool(self._remote_lookups) and not self.remote_is_overdue

    def _crowd(self, seq: Sequence) -> Crowd:
        others = [other for other in self._running if other is not seq]
        ahead = self._running[: self._running.index(seq)] if len(others) < len(self._running) else others
        ahead_s = sum(
            float(self._costs.compute_s(other.home.computed, len(other.tokens)))
            for other in ahead
            if other.phase is Phase.PREFILL and other.request.priority <= seq.request.priority
        )
        return Crowd(len(others), ahead_s)

    def _measure(self, seq: Sequence, case: Case, hit: Hit, first_block: int) -> None:
        """Reads a little of a declined hit into RAM, if its tier may be faster than it is thought to be."""
        costs = self._costs
        if self._probe is not None or costs.now_s - self._probed_s < FRESH_S:
            return
        unsure = [tier for tier in costs.speeds if not costs.is_fresh(tier)]
        blocks = [[b for b in group if b >= first_block] for group in blocks_in(self._cache.groups, hit, unsure)]
        candidates = [index for index, group in enumerate(blocks) if group]
        if not candidates:
            return
        smallest = min(candidates, key=lambda index: (index == self._cache.drafts, costs.report.object_bytes[index]))

        def measured(_: Done) -> None:
            self._probe = case.probe = None

        assert self._transfers is not None
        wanted = [group if index == smallest else [] for index, group in enumerate(blocks)]
        self._probe = case.probe = self._transfers.prefetch(seq.keys, wanted, measured, PROBE_S)
        self._probed_s = costs.now_s

    def _patience_with_remote_s(self, seq: Sequence, hit: Hit, option: Option, crowd: Crowd) -> float:
        """Its answer is worth a wait only as far as the whole prompt would come sooner from there."""
        whole = self._cache.find(seq, [tiers.replace(b"\0", bytes([REMOTE])) for tiers in hit.tiers])
        gain_s = option.cost_s - self._costs.best(whole, len(seq.tokens), crowd).cost_s
        usual_s = _LATENCIES * self._costs.speeds[REMOTE].latency_s
        return PATIENCE * option.cost_s + min(gain_s, usual_s + PATIENCE * gain_s)

    def _without_late_drafts(self, hit: Hit, option: Option) -> list[bytes]:
        """The MTP head's blocks come with the model's, but a hit does not wait for a slow tier for them alone."""
        costs, drafts, tiers = self._costs, self._cache.drafts, list(hit.tiers)
        if drafts is not None:
            end = np.array([option.blocks])
            others = costs.speeds.keys() - option.slow_bytes.keys()
            extra_s = sum(costs.read_s(tier, costs.bytes_in(tier, hit, end, optional=True))[0] for tier in others)
            if extra_s > PATIENCE * option.cost_s:
                tiers[drafts] = _in_ram(tiers[drafts])
        return tiers


def _in_ram(tiers: bytes) -> bytes:
    return bytes(tier if tier == RAM else 0 for tier in tiers)
