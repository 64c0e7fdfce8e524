"""Replays the prompts of a Mooncake-format trace, one after another, through the daemon's eviction policy."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from kvd import protocol
from kvd.core.catalog import Catalog, as_keys
from kvd.core.eviction import Eviction
from kvd.core.requests.lookup import Survey
from kvd.core.requests.sessions import SessionGroup, describe_groups
from kvd.errors import KvdError
from kvd.protocol import GroupSpec
from kvd.sizing.traces import Prompt, Shape
from shm.headers import PAGE_BYTES

SNAPSHOT_TOKENS = 8192


class Outcome(NamedTuple):
    """Shares of all prompt tokens."""

    hit_rate: float
    lru_hit_rate: float


def snapshot_places(prompt: Prompt, block_tokens: int, resumed: int, fork: int) -> dict[int, int]:
    """Where an engine that resumed at one block count takes snapshots, and their priorities."""
    end = min(prompt.tokens // block_tokens, len(prompt.chain) // protocol.KEY_BYTES)
    places = dict.fromkeys(range(0, end, max(SNAPSHOT_TOKENS // block_tokens, 1)), 0) | {min(fork, end): 1, end: 1}
    return {position: priority for position, priority in places.items() if position > resumed}


class _Policy:
    """The daemon's catalog, lookup and eviction, with pages counted and not placed."""

    def __init__(self, specs: list[GroupSpec], capacity_pages: int) -> None:
        self._catalog, self._capacity_pages = Catalog(), capacity_pages
        self._eviction = Eviction(self._catalog, capacity_pages)
        _, infos, self._rule = describe_groups(protocol.Hello("replay", specs, team=0))
        self._groups = list(map(SessionGroup, specs, infos, map(self._catalog.group_id, infos)))

    def serve(self, prompt: Prompt, block_tokens: int) -> int:
        """Returns the blocks that were hit."""
        catalog, survey = self._catalog, Survey(self._groups, self._rule, protocol.Lookup(prompt.chain))
        survey.match(catalog)
        for keys, resume_point in survey.uses(self._eviction):
            self._eviction.use(keys, resume_point)
        chain = as_keys(prompt.chain)
        self._store(self._groups[0], chain, np.flatnonzero(survey.tiers[: len(chain)] == protocol.NOWHERE), 0)
        for group in self._groups[1:]:
            snapshots = snapshot_places(prompt, block_tokens, survey.longest, survey.fork)
            self._store(group, chain, np.array([*snapshots], np.int64) - 1, np.array([*snapshots.values()], np.uint8))
        while (excess := int(catalog.group_rows @ catalog.group_pages) - self._capacity_pages) > 0:
            victims = self._eviction.victims(excess)
            catalog.hide(victims)
            catalog.remove(victims)
        return survey.longest

    def _store(self, group: SessionGroup, chain: np.ndarray, blocks: np.ndarray, priority: np.ndarray | int) -> None:
        if len(blocks):
            keys, parents = group.object_keys(chain[blocks]), group.object_keys(chain[blocks - 1])
            rows = self._catalog.add(
                len(keys), key=keys, parent=parents, group=group.id, block=blocks, priority=priority
            )
            won = self._catalog.publish(rows)
            self._catalog.remove(rows[~won])
            self._eviction.admit(rows[won])


class _Lru:
    """The baseline: least recently used first, and a chain's tail before its head."""

    def __init__(self, specs: list[GroupSpec], capacity_pages: int) -> None:
        self._pages = [-(-spec.object_bytes // PAGE_BYTES) for spec in specs]
        self._free_pages = capacity_pages
        self._held: OrderedDict[tuple[int, bytes], None] = OrderedDict()

    def serve(self, prompt: Prompt, block_tokens: int) -> int:
        held, size = self._held, protocol.KEY_BYTES
        keys = [prompt.chain[start : start + size] for start in range(0, len(prompt.chain), size)]
        resumed = fork = next((block for block, key in enumerate(keys) if (0, key) not in held), len(keys))
        snapshots: set[int] = set()
        if len(self._pages) > 1:
            resumed = next((position for position in range(fork, 0, -1) if (1, keys[position - 1]) in held), 0)
            snapshots = {resumed, *snapshot_places(prompt, block_tokens, resumed, fork)}
        for block in reversed(range(len(keys))):
            for group in (1, 0) if block + 1 in snapshots else (0,):
                self._free_pages -= 0 if (group, keys[block]) in held else self._pages[group]
                held[group, keys[block]] = None
                held.move_to_end((group, keys[block]))
        while self._free_pages < 0:
            self._free_pages += self._pages[held.popitem(last=False)[0][0]]
        return resumed


def replay(
    prompts: Sequence[Prompt],
    block_tokens: int,
    shape: Shape,
    capacity_bytes: int,
    progress: Callable[[], object] = lambda: None,
) -> Outcome:
    """One object stands for each of the trace's blocks. `progress` is called after every prompt."""
    if max(shape.token_bytes * block_tokens, shape.snapshot_bytes) > 64 << 30:
        raise KvdError("a block or a snapshot of this shape is larger than 64 GiB")
    # Only the ratios of the sizes matter, so one page stands for one token's bytes.
    specs = [GroupSpec("blocks", "paged", block_tokens * PAGE_BYTES)]
    if shape.snapshot_bytes:
        specs.append(GroupSpec("snapshots", "state", -(-shape.snapshot_bytes // shape.token_bytes) * PAGE_BYTES))
    capacity_pages = min(capacity_bytes // shape.token_bytes, 1 << 56)
    caches: tuple[_Policy | _Lru, ...] = _Policy(specs, capacity_pages), _Lru(specs, capacity_pages)
    hit_tokens = [0, 0]
    for prompt in prompts:
        for index, cache in enumerate(caches):
            hit_tokens[index] += min(cache.serve(prompt, block_tokens) * block_tokens, prompt.tokens)
        progress()
    total = sum(prompt.tokens for prompt in prompts)
    return Outcome(hit_tokens[0] / total, hit_tokens[1] / total)
