"""Schedule a step, then commit its result. One step may be scheduled before the last one's result is known."""

import time
from collections import deque

from inferd.engine.commands import Prefill, StepResult
from inferd.engine.limits import STEPS_IN_FLIGHT, Limits
from inferd.engine.messages import Logprobs, Output, Stats
from inferd.engine.scheduling.admission import Admission
from inferd.engine.scheduling.batching import Batch, Batcher, Entry
from inferd.engine.scheduling.caching.cache import Cache
from inferd.engine.scheduling.caching.publisher import Publisher
from inferd.engine.scheduling.sequence import Phase, Sequence
from inferd.engine.scheduling.slow_tiers.costs import Costs
from inferd.engine.scheduling.transfers import Transfers
from inferd.models.cache_groups import BLOCK_TOKENS
from inferd.text.grammars.matcher import GrammarError


class Scheduler:
    def __init__(self, limits: Limits, cache: Cache, transfers: Transfers | None, always_loads: bool = False) -> None:
        self.cache = cache
        self.costs = Costs(cache.groups, limits.max_batched_tokens, always_loads)
        self.publisher = Publisher(cache, transfers)
        self.admission = Admission(cache, self.publisher, transfers, limits.max_seqs, self.costs)
        self.in_flight: deque[Batch] = deque()
        self._transfers = transfers
        self._batcher = Batcher(limits, cache, self.publisher, self.admission.running)
        self._sequences: dict[int, Sequence] = {}
        self._steps = self._step_tokens = 0
        self._decode_is_due = False
        self._preemptions = self._drafted_tokens = self._accepted_tokens = 0

    @property
    def is_idle(self) -> bool:
        return not (self.admission.waiting or self.admission.running or self._transfers or self.publisher.is_storing)

    def add(self, seq: Sequence) -> None:
        self._sequences[seq.request.id] = seq
        self.admission.enqueue(seq)

    def stop(self, request_id: int, kept_tokens: int) -> None:
        if seq := self._sequences.get(request_id):
            self._end(seq, kept_tokens)
            self.publisher.flush()

    def schedule(self) -> Batch | None:
        batch = None
        while batch is None and len(self.in_flight) < STEPS_IN_FLIGHT:
            self.admission.admit()
            batch = self._next_batch()
            if batch is None and not self._make_room():
                break
        self.publisher.flush()
        if batch:
            self._count(batch)
            batch.step.number = self._steps
            self._decode_is_due = not batch.entries[-1].decodes
            if batch.work and self.in_flight:
                may_delay = self._batcher.pace.note_launch(batch.work, self.in_flight[-1].work)
                batch.awaits_earlier_steps = may_delay and batch.is_paced
            self.in_flight.append(batch)
        return batch

    def learn_launch(self, seconds: float) -> None:
        """Of the newest step. A launch behind another also waits for room in the GPU's queue, and tells nothing."""
        if len(self.in_flight) == 1 and (batch := self.in_flight[0]).is_paced:
            batch.was_slow_to_launch = not self._batcher.pace.fits_two_launches(seconds)

    def commit(self, result: StepResult) -> list[tuple[Sequence, Output]]:
        """Takes the result of the oldest step in flight. Its stores start with `schedule`, once its tokens are out."""
        batch = self.in_flight.popleft()
        if self._transfers is not None:
            self._transfers.finished_step = batch.step.number
            self._transfers.stores_are_urgent = len(self._sequences) > 1
        self._batcher.learn(batch, result.seconds)
        self.costs.learn_step(batch.work, result.seconds)
        outputs = []
        for index, entry in enumerate(batch.entries):
            seq, home = entry.seq, entry.seq.home
            home.steps_in_flight -= 1
            home.samples_in_flight -= entry.samples
            home.ahead -= entry.tokens
            self.cache.release_state(entry.state_source)
            output = None
            if not result.finite[index]:
                seq.error = "the model's output was not finite"
            if seq.phase is Phase.ENDED or seq.error:
                if not entry.decodes:
                    self.cache.release_state(*entry.snapshots.values())
                if seq.phase is not Phase.ENDED:
                    output = Output(seq.request.id, [], "error", seq.error)
            else:
                output = self._advance(entry, result, index)
            if output:
                outputs.append((seq, output))
            if seq.phase is Phase.ENDED:
                self._move_out_if_still(seq)
            elif output and output.finish:
                self._end(seq, seq.generated)
            elif seq.phase is Phase.PAUSED:
                self.admission.requeue_if_still(seq)
        return outputs

    def stats(self, kvd_attached: bool) -> Stats:
        pools = {group.name: pool for group, pool in zip(self.cache.groups, self.cache.pools, strict=True)}
        paged_units = [pools[group.name].units for group in self.cache.groups if group.kind == "paged"]
        return Stats(
            running=len(self.admission.running),
            waiting=len(self.admission.waiting),
            transfers=len(self._transfers or ()),
            kvd_attached=kvd_attached,
            units_total={name: pool.units for name, pool in pools.items()},
            units_in_use={name: pool.units - pool.available for name, pool in pools.items()},
            cache_blocks=min(paged_units, default=0),
            cached_tokens=dict(self.admission.cached_tokens),
            lookup_stops=dict(self.admission.lookup_stops),
            preemptions=self._preemptions,
            failed_loads=self.admission.failed_loads,
            drafted_tokens=self._drafted_tokens,
            accepted_tokens=self._accepted_tokens,
            steps=self._steps,
            step_tokens=self._step_tokens,
        )

    def _count(self, batch: Batch) -> None:
        """The clock is read for reports alone, and decides nothing."""
        self._steps += 1
        for entry in batch.entries:
            self._step_tokens += entry.tokens
            if entry.seq.first_step_s is None:
                entry.seq.first_step_s = time.monotonic()

    def _next_batch(self) -> Batch | None:
        """Prefill and decode take turns, so that neither holds up the other for more than a step."""
        self._batcher.short_of_pages = False
        is_due = self._decode_is_due or any(batch.was_slow_to_launch for batch in self.in_flight)
        if is_due and (batch := self._batcher.decode()):
            return batch
        prefilling = any(isinstance(batch.step, Prefill) for batch in self.in_flight)
        return self._batcher.prefill(more_will_come_free=prefilling) or self._batcher.decode()

    def _make_room(self) -> bool:
        """Preempts the youngest sequence of the last priority, but only when nothing under way will free a page."""
        if not self._batcher.short_of_pages or self.in_flight or self.publisher.is_storing:
            return False
        if any(seq.load for seq in self.admission.running):
            return False
        victim = self.admission.running[-1]
        self.publisher.conclude(victim, victim.generated)
        self.admission.requeue(victim)
        self._preemptions += 1
        return True

    def _advance(self, entry: Entry, result: StepResult, index: int) -> Output | None:
        seq, home, tokens = entry.seq, entry.seq.home, result.tokens[index]
        snapshots = entry.snapshots
        if not entry.decodes:
            home.computed += entry.tokens
            seq.prompt_logprobs += _trimmed(result.prompt_logprobs.get(index, []), seq.request.prompt_logprobs)
            if tokens:
                self.admission.prompt_computed(seq)
        else:
            before = home.computed // BLOCK_TOKENS
            home.computed += len(tokens)
            self._drafted_tokens += entry.tokens - 1
            self._accepted_tokens += len(tokens) - 1
            if home.computed // BLOCK_TOKENS > before and before + 1 in snapshots:
                home.next_snapshot_slot = 0
            else:
                snapshots = {}
        output = self._emit(seq, tokens, result.logprobs[index]) if tokens else None
        self.publisher.advance(seq, snapshots)
        return output

    @staticmethod
    def _emit(seq: Sequence, tokens: list[int], logprobs: list[Logprobs]) -> Output:
        """Appends tokens one by one, so that a reply can end in the middle of an accepted run."""
        request = seq.request
        output = Output(request.id, [])
        if not seq.generated:
            assert seq.first_step_s is not None
            output.prefill_s = time.monotonic() - seq.first_step_s
            output.cached, output.hit_end = seq.cached, seq.hit_end
            output.prompt_logprobs = seq.prompt_logprobs if seq.scores_prompt else None
        for token in tokens:
            seq.tokens.append(token)
            output.tokens.append(token)
            if token in request.stop_token_ids:
                output.finish = "stop"
            elif seq.matcher:
                try:
                    seq.matcher.accept(token)
                except GrammarError as error:
                    output.finish, output.error = "error", str(error)
                else:
                    output.finish = "stop" if seq.matcher.finished else None
            if not output.finish and seq.generated == request.max_tokens:
                output.finish = "length"
            if output.finish:
                break
        seq.extend_keys()
        if request.logprobs is not None:
            output.logprobs = _trimmed(logprobs[: len(output.tokens)], request.logprobs)
        return output

    def _end(self, seq: Sequence, kept_tokens: int) -> None:
        del self._sequences[seq.request.id]
        computing = seq.phase in (Phase.PREFILL, Phase.PAUSED, Phase.DECODE)
        if computing:
            self.publisher.conclude(seq, kept_tokens)
        else:
            self.admission.withdraw(seq)
        seq.phase = Phase.ENDED
        if computing:
            self._move_out_if_still(seq)

    def _move_out_if_still(self, seq: Sequence) -> None:
        if not seq.home.steps_in_flight:
            self.admission.move_out(seq)


def _trimmed(logprobs: list[Logprobs], top: int | None) -> list[Logprobs]:
    """A step reports as many alternatives as any of its requests asked for."""
    return [Logprobs(entry.chosen, entry.top_tokens[:top], entry.top_values[:top]) for entry in logprobs]
