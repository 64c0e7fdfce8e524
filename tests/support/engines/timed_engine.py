"""The real scheduler on a simulated clock, with a device and a slow tier that take known times.

The sizes and rates are those of Qwen3.5-27B on an H100. The tier is measured by the daemon's own speedometer.
"""

import itertools
import math
from collections import Counter, deque
from dataclasses import dataclass, field
from random import Random

from inferd.engine.commands import (
    CancelLoad,
    Done,
    Load,
    Lookup,
    Prefetch,
    Prefill,
    Release,
    StepResult,
    Store,
    TierReport,
)
from inferd.engine.limits import Limits
from inferd.engine.messages import Request
from inferd.engine.scheduling.caching.cache import Cache
from inferd.engine.scheduling.pace import Work
from inferd.engine.scheduling.scheduler import Scheduler
from inferd.engine.scheduling.sequence import Sequence
from inferd.engine.scheduling.transfers import Transfers
from inferd.models.cache_groups import AttentionGroup, StateGroup
from kvd.core.requests.speed import Speedometer
from kvd.protocol import DISK, KEY_BYTES, RAM, REMOTE
from kvd.tiers.stored import FRAME_BYTES
from kvd.tiers.workers import SIDE_BY_SIDE

PAGED, STATE = AttentionGroup("attention", 1, 1, 1, 16, 1.0), StateGroup("state", 1, 1, 1, 16, 16, 4)
DRAFTS = AttentionGroup("mtp", 1, 1, 1, 16, 1.0, drafts=True)
OBJECT_BYTES = {PAGED: 4 << 20, STATE: 147 << 20, DRAFTS: 256 << 10}
TICK_S = 0.001
_ids = itertools.count(1)


def step_s(chunks):
    """`chunks` are (start, tokens)."""
    return max(0.025, 0.002 + sum(tokens * (72e-6 + 7e-10 * (start + tokens / 2)) for start, tokens in chunks))


def _split(column):
    return [column[at : at + KEY_BYTES] for at in range(0, len(column), KEY_BYTES)]


@dataclass
class _Reader:
    """A load or a prefetch."""

    command: Load | Prefetch
    missing: dict
    """By (group, key): the block."""
    began_s: float
    cancelled: bool = False


class TimedKvd:
    """Four reads share the tier, and a snapshot has four shares. Set `bytes_per_s` and `latency_s` at any time."""

    def __init__(self, groups, tier, bytes_per_s, ram_bytes):
        self.tier, self.bytes_per_s, self.latency_s, self.ram_bytes = tier, bytes_per_s, 0.001, ram_bytes
        self.now_s = 0.0
        self.objects = {}
        self.read_bytes = self.urgent_stores = 0
        self._sizes = [OBJECT_BYTES[group] for group in groups]
        self._meter, self._tickets = Speedometer(tier), itertools.count()
        self._queue, self._arrived_bytes = {}, Counter()
        self._lookups, self._matches, self._readers, self._answers = [], {}, {}, []
        self._tell_speeds()

    def send(self, command):
        match command:
            case Lookup():
                self._lookups.append((command, self.now_s))
            case Release():
                del self._matches[command.lookup]
            case Store():
                self.objects |= {(item.group, item.key): RAM for item in command.items}
                self.urgent_stores += command.is_urgent
                self._answers.append(Done(command.id))
            case Load():
                keys = self._matches.pop(command.lookup)
                blocks = [(group, block) for group, pairs in enumerate(command.units) for block, _ in pairs]
                missing = {(group, keys[block]): block for group, block in sorted(blocks, key=lambda pair: -pair[0])}
                self._readers[command.id] = _Reader(command, missing, self.now_s)
            case Prefetch():
                names = [(group, key) for group, column in enumerate(command.keys) for key in _split(column)]
                self._readers[command.id] = _Reader(command, dict.fromkeys(names), self.now_s)
            case CancelLoad():
                self._readers[command.load].cancelled = True

    def tick(self):
        """Returns the answers that are due."""
        self.now_s += TICK_S
        self._read()
        self._answer_lookups()
        prefetches = [reader for reader in self._readers.values() if isinstance(reader.command, Prefetch)]
        for reader in list(self._readers.values()):
            if reader not in prefetches[1:] or reader.cancelled:
                self._advance(reader)
        answers, self._answers = self._answers, []
        return answers

    def report(self):
        missing = {id: sum(self._sizes[name[0]] for name in reader.missing) for id, reader in self._readers.items()}
        return TierReport(self.now_s, self._speeds, self._speeds_at_s, self.ram_bytes, self._sizes, missing)

    @property
    def is_idle(self):
        return not self._queue

    def _tell_speeds(self):
        self._speeds, self._speeds_at_s = [self._meter.report(self.now_s)], self.now_s

    def _read(self):
        credit_bytes = self.bytes_per_s * TICK_S
        while self._queue and credit_bytes >= 1:
            sizes = {name: self._sizes[name[0]] for name in itertools.islice(self._queue, 4)}
            streams = {name: SIDE_BY_SIDE if size > FRAME_BYTES else 1 for name, size in sizes.items()}
            left = ((sizes[name] - self._arrived_bytes[name]) / count for name, count in streams.items())
            each_bytes = math.ceil(min(credit_bytes / sum(streams.values()), *left))
            for name, count in streams.items():
                credit_bytes -= count * each_bytes
                self._receive(name, count * each_bytes)

    def _receive(self, name, size_bytes):
        frames = self._arrived_bytes[name] // FRAME_BYTES
        self._arrived_bytes[name] += size_bytes
        if self._arrived_bytes[name] < self._sizes[name[0]]:
            self._meter.progressed(self._queue[name], (self._arrived_bytes[name] // FRAME_BYTES - frames) * FRAME_BYTES)
        else:
            self.read_bytes += self._sizes[name[0]]
            self.objects[name] = RAM
            del self._arrived_bytes[name]
            self._meter.ended(self._queue.pop(name), True, self.now_s)

    def _answer_lookups(self):
        for lookup, sent_s in list(self._lookups):
            if self.tier == REMOTE and lookup.asks_remote:
                if self.now_s < sent_s + self.latency_s:
                    continue
                self._meter.searched(self.now_s - sent_s)
            self._lookups.remove((lookup, sent_s))
            keys = self._matches[lookup.id] = _split(lookup.chain)
            tiers = [bytes(self.objects.get((group, key), 0) for key in keys) for group in range(len(self._sizes))]
            hidden = bytes([0 if lookup.asks_remote else REMOTE])
            self._answers.append(Done(lookup.id, [of_group.replace(hidden, b"\0") for of_group in tiers]))
            self._tell_speeds()

    def _advance(self, reader):
        is_load = isinstance(reader.command, Load)
        if arrived := [name for name in reader.missing if self.objects[name] == RAM]:
            self._tell_speeds()
        for name in arrived:
            del reader.missing[name]
        if (
            reader.cancelled
            or not reader.missing
            or (not is_load and self.now_s > reader.began_s + reader.command.for_s)
        ):
            del self._readers[reader.command.id]
            failed = [(name[0], block) for name, block in reader.missing.items() if is_load]
            self._answers.append(Done(reader.command.id, failed=failed))
            return
        window_bytes = max(1, self._speeds[0].bytes_per_s * (0.15 if is_load else 0.01))
        for name in reader.missing:
            if window_bytes <= 0:
                break
            size_bytes = self._sizes[name[0]]
            # A load's snapshot is one of three windows.
            window_bytes -= window_bytes / 3 if is_load and size_bytes > FRAME_BYTES else size_bytes
            if name not in self._queue and self.objects[name] != RAM:
                self._queue[name] = next(self._tickets)
                self._meter.began(self._queue[name], self._sizes[name[0]], self.now_s)


@dataclass
class Reply:
    sent_s: float
    first_token_s: float = math.inf
    cached: dict = field(default_factory=dict)
    reason: str = ""


class TimedEngine:
    def __init__(self, groups, bytes_per_s, tier=DISK, always_loads=False, max_seqs=8, ram_bytes=64 << 30):
        self.kvd = TimedKvd(groups, tier, bytes_per_s, ram_bytes)
        self._transfers = Transfers(self.kvd.send, 1)
        cache = Cache(groups, [40 if group is STATE else 3000 for group in groups])
        self.scheduler = Scheduler(Limits(40_000, max_seqs, 8448, 0), cache, self._transfers, always_loads)
        for tokens in (1024, 4096):
            self.scheduler.costs.learn_prefill(Work(tokens, tokens**2 / 2), step_s([(0, tokens)]))
        self._steps, self._replies, self._changed = deque(), {}, False
        self.wait(TICK_S)

    def stored(self, tokens, in_ram=0):
        """A new prompt, which the slow tier has, with a snapshot every 1,024 tokens and at its last whole block."""
        prompt = list(Random(next(_ids)).randbytes(tokens))
        keys = Sequence(Request(id=0, prompt=prompt, max_tokens=1), bytes(16), None).resumable_keys
        for index, group in enumerate(self.scheduler.cache.groups):
            for blocks, key in enumerate(keys, 1):
                if group is not STATE or blocks % 16 == 0 or blocks == len(keys):
                    self.kvd.objects[index, key] = RAM if 64 * blocks <= in_ram else self.kvd.tier
        return prompt

    def send(self, prompt, max_tokens=1):
        request = Request(id=next(_ids), prompt=prompt, max_tokens=max_tokens)
        self.scheduler.add(Sequence(request, bytes(16), None))
        self._replies[request.id], self._changed = Reply(self.kvd.now_s), True
        return self._replies[request.id]

    def ask(self, prompt):
        return self.finish(self.send(prompt))

    def finish(self, reply):
        while reply.first_token_s == math.inf:
            assert self.kvd.now_s < reply.sent_s + 60
            self._tick()
        return reply

    def wait(self, seconds):
        for _ in range(round(seconds / TICK_S)):
            self._tick()

    def _tick(self):
        """As the engine's loop, which schedules only when something has changed."""
        scheduler = self.scheduler
        for done in self.kvd.tick():
            self._transfers.collect(done)
            self._changed = True
        self._changed |= scheduler.admission.slow_hits.observe(self.kvd.report())
        now_s = self.kvd.now_s
        while self._steps and self._steps[0][0] <= now_s:
            self._changed = True
            for seq, output in scheduler.commit(self._steps.popleft()[1]):
                if output.hit_end:
                    reply = self._replies[seq.request.id]
                    reply.first_token_s, reply.cached = now_s - reply.sent_s, output.cached
                    reply.reason = output.hit_end.reason
        while self._changed and (batch := scheduler.schedule()):
            chunks = batch.step.chunks if isinstance(batch.step, Prefill) else []
            seconds, entries = step_s([(chunk.start, len(chunk.tokens)) for chunk in chunks]), batch.entries
            tokens = [[1] * entry.samples for entry in entries]
            result = StepResult(tokens, [True] * len(entries), [[] for _ in entries], seconds=seconds)
            self._steps.append(((self._steps[-1][0] if self._steps else now_s) + seconds, result))
        self._changed = False
