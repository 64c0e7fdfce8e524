"""Takes a waiting sequence through lookup and load to its first chunk."""

import bisect
import itertools
import operator
from collections import Counter, deque

from inferd.engine.commands import CancelLoad, Done, Join, Release
from inferd.engine.messages import HitEnd, HitReason
from inferd.engine.scheduling.caching.cache import Cache
from inferd.engine.scheduling.caching.hits import Hit, block_sources, held_ranges, tokens_by_tier
from inferd.engine.scheduling.caching.publisher import Publisher
from inferd.engine.scheduling.caching.snapshots import Keep
from inferd.engine.scheduling.sequence import Phase, Sequence
from inferd.engine.scheduling.slow_tiers.costs import Costs
from inferd.engine.scheduling.slow_tiers.read_ahead import ReadAhead
from inferd.engine.scheduling.slow_tiers.slow_hits import SlowHits
from inferd.engine.scheduling.transfers import Transfers
from inferd.models.cache_groups import BLOCK_TOKENS

_PRIORITY = operator.attrgetter("request.priority")
_LOOK_AHEAD = 64
_LOAD_ATTEMPTS = 3
"""After so many failed loads a sequence uses the device's cache alone."""


class Admission:
    def __init__(
        self, cache: Cache, publisher: Publisher, transfers: Transfers | None, rows: int, costs: Costs
    ) -> None:
        self._cache = cache
        self._publisher = publisher
        self._transfers = transfers
        self._free_rows = list(range(rows, 0, -1))
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        """Like `waiting`, by priority and then the oldest first."""
        self.slow_hits = SlowHits(cache, costs, transfers, self.running)
        self._read_ahead = ReadAhead(cache, costs, transfers)
        self.cached_tokens: Counter[str] = Counter()
        self.lookup_stops: Counter[str] = Counter()
        self.failed_loads = 0

    def enqueue(self, seq: Sequence) -> None:
        bisect.insort(self.waiting, seq, key=_PRIORITY)

    def admit(self) -> None:
        for seq in [seq for seq in self.running if seq.phase is Phase.PREFILL and self.slow_hits.should_pause(seq)]:
            seq.phase = Phase.PAUSED
            self.requeue_if_still(seq)
        self._admit_waiting()
        self._read_ahead.advance(seq for seq in itertools.islice(self.waiting, _LOOK_AHEAD) if seq.lookup is None)

    def _admit_waiting(self) -> None:
        """In the queue's order. A lookup starts only once there is room, so that its leases are short."""
        promised = [0] * len(self._cache.pools)
        looking = 0
        for seq in list(itertools.islice(self.waiting, _LOOK_AHEAD)):
            if looking == len(self._free_rows):
                return
            if seq.lookup is None or seq.tiers is not None:
                hit = self._cache.find(seq, seq.tiers or [])
                if self._awaits_twin(seq, hit):
                    self._forget_lookup(seq)
                    continue
                chosen = self.slow_hits.choose(seq, hit) if seq.tiers else hit
                seq.demand = self._cache.demand(seq, chosen or hit)
                if not self._make_room([sum(pair) for pair in zip(promised, seq.demand, strict=True)]):
                    self._forget_lookup(seq)
                    return
                if chosen and (seq.tiers is not None or not self._look_up(seq, hit)):
                    self._move_in(seq, chosen)
                    continue
            looking += 1
            promised = [sum(pair) for pair in zip(promised, seq.demand, strict=True)]

    def withdraw(self, seq: Sequence) -> None:
        """Gives up a sequence that is waiting or loading."""
        if seq.phase is Phase.WAITING:
            self.waiting.remove(seq)
            self._read_ahead.end(seq)
            self._forget_lookup(seq)
        else:
            assert self._transfers is not None and seq.load is not None
            self._transfers.send(CancelLoad(seq.load))

    def move_out(self, seq: Sequence) -> None:
        self.running.remove(seq)
        self._cache.move_out(seq.home)
        self._free_rows.append(seq.home.row)
        del seq.home

    def requeue(self, seq: Sequence) -> None:
        self.move_out(seq)
        seq.phase = Phase.WAITING
        bisect.insort_left(self.waiting, seq, key=_PRIORITY)

    def requeue_if_still(self, seq: Sequence) -> None:
        """A paused sequence goes back for a longer hit, once its steps have ended."""
        if not seq.home.steps_in_flight:
            self._publisher.conclude(seq, seq.generated)
            self.requeue(seq)

    def prompt_computed(self, seq: Sequence) -> None:
        """Until now, its hit could still have grown."""
        passed_over = self.slow_hits.close_case(seq)
        if seq.hit_end and not seq.generated:
            if passed_over and seq.hit_end.reason in ("new_text", "no_snapshot"):
                seq.hit_end.reason = "slow_tier"
            self.lookup_stops[seq.hit_end.reason] += 1

    def _make_room(self, demand: list[int]) -> bool:
        """Whether the pools have so many units now. State slots are taken from replies' snapshots if need be."""
        cache = self._cache
        # A page of room for each running sequence, or the newcomer would be preempted at once.
        if any(demand[index] + len(self.running) > cache.pools[index].available for index in cache.paged):
            return False
        while cache.state is not None and demand[cache.state] > cache.pools[cache.state].available:
            if not self._publisher.free_a_state_slot(self.running, may_store=not self._publisher.is_storing):
                return False
        return True

    def _awaits_twin(self, seq: Sequence, hit: Hit) -> bool:
        """Whether a running prompt is about to bring more of this prefix. It is asked for a snapshot at the fork."""
        keys = seq.resumable_keys
        for other in self.running:
            if other.phase is Phase.ENDED or hit.blocks >= (most := min(len(keys), len(other.keys))):
                continue
            if other.keys[hit.blocks] != keys[hit.blocks]:
                continue
            shared = bisect.bisect(range(most), False, key=lambda block: keys[block] != other.keys[block])
            if other.home.computed < shared * BLOCK_TOKENS < len(other.tokens):
                other.snapshots.want(shared, Keep.FORK)
                return True
        return False

    def _look_up(self, seq: Sequence, own: Hit) -> bool:
        """Whether the sequence has to wait for kvd's answer."""
        transfers = self._transfers
        if transfers is None or not own.units[0] or seq.failed_loads >= _LOAD_ATTEMPTS:
            return False

        def answered(done: Done) -> None:
            if seq.lookup == done.id:
                seq.tiers = done.tiers
            else:
                transfers.send(Release(done.id))

        def remote_answered(done: Done) -> None:
            slow_hits.heard_remote(done.id)
            if seq.lookup == lookup:
                self._forget_lookup(seq)
                seq.lookup, seq.tiers, slow_hits.case(seq).awaits_remote = done.id, done.tiers, False
                return
            transfers.send(Release(done.id))
            if seq.phase is not Phase.WAITING:
                slow_hits.offer_late(seq, done.tiers)

        slow_hits, keys, held = self.slow_hits, seq.resumable_keys, held_ranges(self._cache.groups, own)
        slow_hits.asked(seq)
        counts = not slow_hits.case(seq).changes_of_mind
        # The remote tier gets a lookup of its own, so that the sequence can go on without its answer.
        if slow_hits.weighs_remote and not slow_hits.remote_is_overdue:
            slow_hits.asked_remote(transfers.lookup(keys, held, remote_answered, counts))
            counts = False
        seq.lookup = lookup = transfers.lookup(keys, held, answered, counts, asks_remote=not slow_hits.weighs_remote)
        return True

    def _forget_lookup(self, seq: Sequence) -> None:
        if self._transfers is not None and seq.lookup is not None and seq.tiers is not None:
            self._transfers.send(Release(seq.lookup))
        seq.lookup = seq.tiers = None

    def _move_in(self, seq: Sequence, hit: Hit) -> None:
        self.waiting.remove(seq)
        bisect.insort(self.running, seq, key=_PRIORITY)
        if (sources := self._read_ahead.end(seq)) is not None:
            self.slow_hits.case(seq).note_sources(sources)
        loads = self._cache.move_in(seq, hit, self._free_rows.pop())
        if not any(loads):
            self._start(seq, hit)
            return
        assert self._transfers is not None and seq.lookup is not None
        seq.phase = Phase.LOADING
        seq.load = self._transfers.load(seq.lookup, loads, lambda done: self._loaded(seq, hit, loads, set(done.failed)))
        self.slow_hits.load_began(seq, seq.load)
        seq.lookup = None

    def _loaded(
        self, seq: Sequence, hit: Hit, loads: list[list[tuple[int, int]]], failed: set[tuple[int, int]]
    ) -> None:
        gave_up = self.slow_hits.load_ended(seq)
        seq.load = None
        for index in self._cache.paged:
            lost = {block for group, block in failed if group == index}
            for block in sorted(lost):
                self._cache.drop_page(seq.home, index, block)
            self._publisher.publish_pages(seq, index, [block for block, _ in loads[index] if block not in lost])
        if seq.phase is Phase.ENDED:
            self.move_out(seq)
        elif any(index != self._cache.drafts for index, _ in failed):
            if gave_up:
                self.slow_hits.case(seq).note_sources(block_sources(self._cache.groups, hit))
            else:  # kvd has dropped the bad objects, so a new lookup finds the best hit without them.
                self.failed_loads += 1
                seq.failed_loads += 1
            self._forget_lookup(seq)
            self.requeue(seq)
        else:
            self._start(seq, hit)

    def _start(self, seq: Sequence, hit: Hit) -> None:
        home, request = seq.home, seq.request
        seq.phase = Phase.PREFILL
        home.computed = hit.blocks * BLOCK_TOKENS
        self._publisher.arrived(seq, hit)
        if not seq.generated:
            seq.prompt_logprobs = []
            self._count_hit(seq, hit)
        self._forget_lookup(seq)

        draft_page = 0
        if self._cache.drafts is not None and hit.blocks:
            draft_page = home.pages[self._cache.drafts][hit.blocks - 1]
            if not draft_page:
                home.tainted_block = hit.blocks
        sampling = request.sampling
        penalised = sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1
        home.join = Join(
            row=home.row,
            sampling=sampling,
            seed=seq.seed,
            prompt=list(request.prompt) if penalised else [],
            output=seq.tokens[len(request.prompt) :].tolist() if penalised else [],
            banned_tokens=request.stop_token_ids if request.min_tokens else [],
            banned_before=len(request.prompt) + request.min_tokens,
            draft_page=draft_page,
        )

    def _count_hit(self, seq: Sequence, hit: Hit) -> None:
        """A sequence that comes back after a preemption finds its own work, which does not count."""
        case = self.slow_hits.case(seq)
        was_paused, case.was_paused = case.was_paused, False
        if seq.cached is None or (was_paused and not seq.generated):
            sources = case.note_sources(block_sources(self._cache.groups, hit))
            cached = tokens_by_tier(sources[case.settled_blocks : hit.blocks])
            self.cached_tokens.update(cached)
            seq.cached = dict(Counter(seq.cached) + Counter(cached))
            seq.hit_end = HitEnd(self._why_it_stopped(seq, hit), hit.fork * BLOCK_TOKENS)

    def _why_it_stopped(self, seq: Sequence, hit: Hit) -> HitReason:
        if seq.scores_prompt:
            return "prompt_logprobs"
        if hit.blocks == len(hit.units[0]):
            return "complete"
        if seq.failed_loads:
            return "failed_load"
        if self._transfers is not None and not seq.tiers:
            return "kvd_absent"
        return "no_snapshot" if hit.fork > hit.blocks else "new_text"
