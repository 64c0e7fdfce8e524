"""Builds the next step from the running sequences. It is a decode, or a prefill with which the decodes ride."""

from dataclasses import dataclass, field

import numpy as np

from inferd.engine.commands import Chunk, Decode, Masks, Prefill
from inferd.engine.limits import Limits
from inferd.engine.messages import ImageSpan
from inferd.engine.scheduling.caching.cache import Cache
from inferd.engine.scheduling.caching.publisher import Publisher
from inferd.engine.scheduling.pace import Pace, Work
from inferd.engine.scheduling.sequence import Phase, Sequence
from inferd.models.cache_groups import BLOCK_TOKENS

_LONG_RUN_TOKENS = 2048
"""Where a prompt is best cut: the fastest attention kernel takes whole runs of so many tokens."""
_TILE_ROWS = 128
"""Matmuls take a step's tokens so many at a time."""


@dataclass
class Entry:
    """One sequence's part in a step."""

    seq: Sequence
    tokens: int
    samples: bool = True
    decodes: bool = False
    snapshots: dict[int, int] = field(default_factory=dict)
    """State slots that the step fills, by block count."""
    state_source: int = 0
    """A snapshot that stays held until the step has read it."""


@dataclass
class Batch:
    step: Prefill | Decode
    entries: list[Entry]
    work: Work | None = None
    """Of a prefill step."""
    is_paced: bool = False
    awaits_earlier_steps: bool = False
    """It is launched only once they are committed; see `Pace.note_launch`."""
    was_slow_to_launch: bool = False
    """Then only a decode is launched behind it. That takes no time, and keeps the GPU busy until the next launch."""

    def masks(self, drafts: list[list[int]]) -> Masks:
        """What the grammars allow, once all earlier steps are committed.

        `drafts` has a list for each entry but the riders, which have no grammar.
        """
        bits: list[np.ndarray] = []
        rows: list[int] = []
        for entry, drafted in zip(self.entries, drafts, strict=False):
            if entry.samples and (allowed := entry.seq.allowed_tokens(drafted)) is not None:
                rows += range(len(bits), len(bits) + len(allowed))
                bits += list(allowed)
            elif entry.samples:
                rows += [-1] * (len(drafted) + 1)
        return Masks(np.array(bits, np.int32).tobytes(), rows)


class Batcher:
    def __init__(self, limits: Limits, cache: Cache, publisher: Publisher, running: list[Sequence]) -> None:
        self._limits = limits
        self._cache = cache
        self._publisher = publisher
        self._running = running
        self.pace = Pace()
        self.short_of_pages = False
        """Set when a sequence could not go on for want of a page."""

    def learn(self, batch: Batch, seconds: float) -> None:
        """Long steps cost less for each token, so they would make the paced ones that follow too long."""
        if batch.is_paced or batch.work is None or seconds <= self.pace.gap_s:
            self.pace.learn(batch.work, seconds)

    def decode(self) -> Batch | None:
        ready = self._ready_to_decode()
        return self._decode(ready, self._limits.batch_size_for(len(ready))) if ready else None

    def _ready_to_decode(self) -> list[Sequence]:
        ready = [seq for seq in self._running if seq.phase is Phase.DECODE]
        return [seq for seq in ready if seq.generated + seq.home.samples_in_flight < seq.request.max_tokens]

    def _decode(self, ready: list[Sequence], size: int) -> Batch | None:
        drafts = self._limits.drafts_for(size)
        for seq in ready:
            end = seq.home.computed + seq.home.ahead + drafts + 1
            if end > self._cache.reach(seq.home):
                self.short_of_pages = True
                return None
            self._cache.grow(seq.home, end)

        step = Decode(rows=[], state_slots=[], snapshot_slots=[], size=size, drafts=drafts)
        step.awaits_masks = any(seq.matcher for seq in ready)
        entries = []
        for seq in ready:
            home, entry = seq.home, Entry(seq, drafts + 1, decodes=True)
            boundary = home.computed // BLOCK_TOKENS + 1
            # Only the device knows which step crosses the boundary, so each one that may do so gets the slot.
            if self._cache.state is not None and home.computed + home.ahead + entry.tokens >= boundary * BLOCK_TOKENS:
                home.next_snapshot_slot = home.next_snapshot_slot or self._snapshot_slot()
                if home.next_snapshot_slot:
                    entry.snapshots[boundary] = home.next_snapshot_slot
            step.rows.append(home.row)
            step.state_slots.append(home.state_slot)
            step.snapshot_slots.append(entry.snapshots.get(boundary, 0))
            entries.append(entry)
        return self._batch(step, entries)

    def prefill(self, more_will_come_free: bool) -> Batch | None:
        limits = self._limits
        ready = [seq for seq in self._running if seq.phase is Phase.PREFILL]
        if not ready:
            return None
        # Within a priority, a hit's few tokens go ahead of a long cold prompt. Otherwise the oldest goes first.
        few = limits.max_batched_tokens // 8
        ready.sort(key=lambda seq: (seq.request.priority, len(seq.tokens) - seq.home.computed - seq.home.ahead > few))
        decoding = self._ready_to_decode()
        size = self._rider_size(decoding, limits.batch_sizes, limits.max_batched_tokens // 2)
        work = Work(rider_tokens=limits.decode_tokens(size), rider_keys=_keys_read(decoding) if size else 0)
        step, entries = Prefill(joins=[], chunks=[]), []
        for seq in ready:
            start = seq.home.computed + seq.home.ahead
            room = limits.max_batched_tokens - work.tokens - work.rider_tokens
            if decoding:
                room = min(room, self._paced_room(work, start))
            if room <= 0:
                break
            if entry := self._chunk(seq, room, step, more_will_come_free):
                entries.append(entry)
                work.add_chunk(start, len(step.chunks[-1].tokens))
                if seq.snapshots.next_tail(start, len(seq.tokens)) > start + room:
                    break
        if not entries:
            return None
        batch = self._batch(step, entries)
        batch.work, batch.is_paced = work, bool(decoding)
        if len(entries) == 1 and work.tokens <= max(limits.short_prefill_sizes, default=0):
            size = self._rider_size(decoding, limits.rider_sizes, limits.max_batched_tokens - work.tokens) or size
        has_room = work.tokens + limits.decode_tokens(size) <= limits.max_batched_tokens
        if size and has_room and (riders := self._decode(decoding, size)):
            assert isinstance(riders.step, Decode)
            step.riders = riders.step
            batch.entries += riders.entries
        else:
            work.rider_tokens = work.rider_keys = 0
        return batch

    def _rider_size(self, decoding: list[Sequence], sizes: list[int], most_tokens: int) -> int:
        """To which of `sizes` the running sequences are padded to share a prefill's pass over the weights, or 0."""
        size = next((size for size in sizes if size >= len(decoding)), 0)
        # A grammar's masks depend on the step before, which may still be running.
        if not decoding or self._limits.decode_tokens(size) > most_tokens or any(seq.matcher for seq in decoding):
            return 0
        return size

    def _paced_room(self, work: Work, start: int) -> int:
        room = self.pace.room_tokens(work, start)
        ragged = (work.tokens + work.rider_tokens + room) % _TILE_ROWS
        return room - ragged if 4 * _TILE_ROWS < room < _LONG_RUN_TOKENS else room

    def _chunk(self, seq: Sequence, room: int, step: Prefill, more_will_come_free: bool) -> Entry | None:
        home = seq.home
        start = home.computed + home.ahead
        tail = seq.snapshots.next_tail(start, len(seq.tokens))
        end = min(tail, start + room)
        if end > (reach := self._cache.reach(home)):
            if reach <= start:
                self.short_of_pages |= not home.steps_in_flight
                return None
            end = reach
        if end != tail:
            if end - start >= _LONG_RUN_TOKENS:
                end -= end % _LONG_RUN_TOKENS
            elif end - start <= 4 * _TILE_ROWS and end - end % BLOCK_TOKENS > start:
                end -= end % BLOCK_TOKENS  # The next short chunk can then replay as a graph.
            elif end - start < BLOCK_TOKENS and step.chunks:
                return None
        through = end
        if self._limits.has_mutual_images and (image := seq.images.around(end)):
            free = self._limits.max_batched_tokens - sum(len(chunk.tokens) for chunk in step.chunks)
            end, through = _cut_at_image(image, start, end, tail, min(reach, start + free))
        if not home.images_at_hand.issuperset(seq.images.between(start, through)):
            return None

        entry = Entry(seq, 0)
        if self._cache.state is not None:
            for blocks in seq.snapshots.within(start, end):
                if slot := self._snapshot_slot():
                    entry.snapshots[blocks] = slot
                elif more_will_come_free or entry.snapshots or step.chunks or self._publisher.is_storing:
                    end = through = (blocks - 1) * BLOCK_TOKENS
                    break
        if end <= start:
            return None
        entry.tokens, entry.samples = end - start, end == len(seq.tokens)
        self._cache.grow(home, through)

        if home.join:
            home.join.lag = seq.images.lag_at(len(seq.tokens))
            step.joins.append(home.join)
            home.join = None
        step.chunks.append(
            Chunk(
                row=home.row,
                start=start,
                tokens=seq.tokens[start:through].tolist(),
                state_source=home.state_source,
                state_slot=home.state_slot,
                snapshots={blocks * BLOCK_TOKENS: slot for blocks, slot in entry.snapshots.items()},
                samples=entry.samples,
                scored=seq.tokens[start + 1 : end + 1].tolist() if seq.scores_prompt else [],
                images=seq.images.of_chunk(start, through),
                lag=seq.images.lag_at(start),
            )
        )
        if home.state_source != home.state_slot:
            entry.state_source, home.state_source = home.state_source, home.state_slot
        if entry.samples:
            seq.phase = Phase.DECODE
        return entry

    def _snapshot_slot(self) -> int:
        assert self._cache.state is not None
        pool = self._cache.pools[self._cache.state]
        slot = pool.allocate()
        if not pool.available:
            self._publisher.free_a_state_slot(self._running)
        return slot or pool.allocate()

    @staticmethod
    def _batch(step: Prefill | Decode, entries: list[Entry]) -> Batch:
        wanted = []
        for entry in entries:
            seq = entry.seq
            seq.home.ahead += entry.tokens
            seq.home.steps_in_flight += 1
            seq.home.samples_in_flight += entry.samples
            step.table_edits += seq.home.take_table_edits()
            wanted += [seq.request.logprobs, seq.request.prompt_logprobs if seq.scores_prompt else None]
        step.top_logprobs = max((count for count in wanted if count is not None), default=None)
        return Batch(step, entries)


def _cut_at_image(image: ImageSpan, start: int, end: int, tail: int, limit: int) -> tuple[int, int]:
    """For a chunk that would end among tokens that see each other: up to where it counts, and up to where it computes.

    A tail within the image stays a chunk's start, so its part of the image is computed twice. `limit` is the most that
    the step and the pages allow; a chunk that counts for nothing waits for a later step.
    """
    if image.end > limit or (start < image.start and end != tail):
        return max(start, image.start), max(start, image.start)
    return min(tail, image.end), image.end


def _keys_read(decoding: list[Sequence]) -> int:
    return sum(seq.home.computed for seq in decoding)
