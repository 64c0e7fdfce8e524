"""A device and a kvd made of hashes, on which the real scheduler runs.

A cache entry is the hash of the tokens up to it, and every step checks each entry that it would read. Steps and copies
run at random later times, so a page that is reused too early, or published under the wrong key, is noticed.
"""

from collections import deque
from functools import partial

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
from inferd.models.cache_groups import BLOCK_TOKENS
from kvd.client import KEY_BYTES, TierSpeed
from kvd.protocol import DISK, RAM, REMOTE

GARBAGE = object()


def prefix_hashes(tokens):
    hashes = []
    for token in tokens:
        hashes.append(hash((hashes[-1] if hashes else 0, token)))
    return hashes


def next_token(prefix_hash):
    return prefix_hash % 251


def continuation(prompt, count):
    tokens, last = [], prefix_hashes(prompt)[-1]
    for _ in range(count):
        tokens.append(next_token(last))
        last = hash((last, tokens[-1]))
    return tokens


class SimulatedDevice:
    def __init__(self, groups, random):
        self.groups, self.random = groups, random
        self.units = [{} for _ in groups]
        self.tables = {}
        self.histories = {}
        """By row: the true hashes of what has been computed. The scheduler's view is checked against this."""
        self.next_tokens = {}
        self.queue = deque()
        self.mixed_steps = 0

    def launch(self, batch):
        prompts = [entry for entry in batch.entries if not entry.decodes]
        self.queue.append((batch.step, [prefix_hashes(entry.seq.tokens) for entry in prompts]))

    def run_one(self):
        step, hashes = self.queue.popleft()
        joins, chunks, decode = (step.joins, step.chunks, step.riders) if isinstance(step, Prefill) else ([], [], step)
        for join in joins:
            self.tables[join.row] = {}
        for group, row, block, page in step.table_edits + (decode.table_edits if chunks and decode else []):
            self.tables[row][group, block] = page
        work = [partial(self._chunk, chunk, truth) for chunk, truth in zip(chunks, hashes, strict=True)]
        if decode:
            rows = zip(decode.rows, decode.state_slots, decode.snapshot_slots, strict=True)
            work += [partial(self._decode, *row, decode.drafts) for row in rows]
            self.mixed_steps += bool(chunks)
        # A step's sequences run side by side, so none may count on an order.
        tokens = {index: work[index]() for index in self.random.sample(range(len(work)), len(work))}
        return StepResult([tokens[index] for index in range(len(work))], [True] * len(work), [[] for _ in work])

    def _chunk(self, chunk, truth):
        end = chunk.start + len(chunk.tokens)
        history = self.histories[chunk.row] = truth[:end]
        self._compute(chunk.row, history, chunk.start, chunk.state_source, chunk.state_slot, chunk.snapshots)
        self.next_tokens[chunk.row] = next_token(history[-1])
        return [self.next_tokens[chunk.row]] if chunk.samples else []

    def _decode(self, row, slot, snapshot_slot, drafts):
        history, tokens = self.histories[row], []
        start = len(history)
        for _ in range(self.random.randint(1, drafts + 1)):
            history.append(hash((history[-1], self.next_tokens[row])))
            self.next_tokens[row] = next_token(history[-1])
            tokens.append(self.next_tokens[row])
        boundary = len(history) // BLOCK_TOKENS * BLOCK_TOKENS
        snapshots = {boundary: snapshot_slot} if snapshot_slot and boundary > start else {}
        rejected = [GARBAGE] * (drafts + 1 - len(tokens))
        self._compute(row, history, start, slot, slot, snapshots, rejected)
        return tokens

    def _compute(self, row, history, start, source, slot, snapshots, rejected=()):
        for index, (group, units) in enumerate(zip(self.groups, self.units, strict=True)):
            if group.kind == "state":
                assert (units[source] if source else None) == (history[start - 1] if start else None)
                units[slot] = history[-1]
                units.update({target: history[position - 1] for position, target in snapshots.items()})
                continue
            first = max(0, start + 1 - group.window) if group.window else 0
            for block in range(first // BLOCK_TOKENS, -(-start // BLOCK_TOKENS)):
                page = self.tables[row].get((index, block), 0)
                if page or group.kind != "optional":
                    seen = history[block * BLOCK_TOKENS : min(start, (block + 1) * BLOCK_TOKENS)]
                    assert units[page][: len(seen)] == seen
            for position, entry in enumerate([*history[start:], *rejected], start):
                page = self.tables[row][index, position // BLOCK_TOKENS]
                assert page
                units.setdefault(page, [GARBAGE] * BLOCK_TOKENS)[position % BLOCK_TOKENS] = entry


class SimulatedKvd:
    """Forgets objects and fails loads at random. With `slow_tiers`, objects sink into them, and their speeds jump."""

    def __init__(self, device, random, fault_rate, slow_tiers=False):
        self.device, self.random, self.fault_rate = device, random, fault_rate
        self.slow_tiers = [DISK, REMOTE] * slow_tiers
        self.objects = {}
        self.tiers = {}
        self.cancelled = set()
        self.now_s = 0.0
        self.prefetched = 0
        self.matches = {}
        self.under_way = []

    def send(self, command):
        if isinstance(command, Release):
            del self.matches[command.lookup]
        elif isinstance(command, Lookup | Prefetch | Load | Store):
            self.under_way.append(command)
        elif isinstance(command, CancelLoad):
            assert any(other.id == command.load for other in self.under_way)
            self.cancelled.add(command.load)

    def report(self):
        self.now_s += self.random.choice([0.001, 0.01, 2])
        rates = [self.random.choice([0, 1, 1e9, 1e9]) for _ in self.slow_tiers]
        ages = [self.random.choice([0, 5]) if rate else None for rate in rates]
        speeds = [TierSpeed(*row, 0.001, 0, age_s) for *row, age_s in zip(self.slow_tiers, rates, ages, strict=True)]
        loads = [command for command in self.under_way if isinstance(command, Load)]
        missing_bytes = {load.id: sum(map(len, load.units)) for load in loads}
        return TierReport(self.now_s, speeds, self.now_s, 40, [1] * len(self.device.units), missing_bytes)

    def _tier(self, name, lookup):
        tier = self.tiers[name] if name in self.objects else 0
        return tier if tier != REMOTE or lookup.asks_remote else 0

    def finish_one(self):
        command = self.under_way.pop(self.random.randrange(len(self.under_way)))
        done, units = Done(command.id), self.device.units
        if self.objects and self.random.random() < self.fault_rate:
            del self.objects[self.random.choice(list(self.objects))]
        if isinstance(command, Lookup):
            keys = [command.chain[at : at + KEY_BYTES] for at in range(0, len(command.chain), KEY_BYTES)]
            self.matches[command.id] = keys
            done.tiers = [bytes(self._tier((group, key), command) for key in keys) for group in range(len(units))]
        elif isinstance(command, Prefetch):
            for group, column in enumerate(command.keys):
                for at in range(0, len(column), KEY_BYTES):
                    self.tiers[group, column[at : at + KEY_BYTES]] = RAM
                    self.prefetched += 1
        elif isinstance(command, Store):
            for item in command.items:
                self.objects.setdefault((item.group, item.key), _copy(units[item.group][item.unit]))
                self.tiers[item.group, item.key] = (
                    self.random.choice([RAM, *self.slow_tiers]) if self.slow_tiers else RAM
                )
        else:
            keys = self.matches.pop(command.lookup)
            for group, pairs in enumerate(command.units):
                for block, unit in pairs:
                    if self.slow_tiers and command.id in self.cancelled and self.random.random() < 0.5:
                        units[group][unit] = [GARBAGE] * BLOCK_TOKENS
                        done.failed.append((group, block))
                        continue
                    if self.random.random() < self.fault_rate / 4:
                        self.objects.pop((group, keys[block]), None)
                    units[group][unit] = _copy(self.objects.get((group, keys[block]), [GARBAGE] * BLOCK_TOKENS))
                    if (group, keys[block]) not in self.objects:
                        done.failed.append((group, block))
        return done


def _copy(content):
    return list(content) if isinstance(content, list) else content
