"""Plays the live traffic into shadow caches of other sizes."""

from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from kvd import protocol
from kvd.core.catalog import as_keys
from kvd.sizing.events import Asked, Event, Noted, split_keys
from kvd.sizing.savings import Savings
from kvd.sizing.shadow import Shadow

SCALES = (0.5, 1.0, 2.0, 4.0)
_OPEN_REQUESTS, _OPEN_BLOCKS = 4096, 1 << 19  # stores that belong to requests older than either bound are not seen
_GATHER_S = 30.0  # a reply's blocks come one by one, and go into the shadows together


@dataclass(eq=False)
class _Request:
    asked: Asked
    keys: list[bytes]  # of the prompt, and then of the reply so far
    prompt_blocks: int
    timed: bool = False


class Estimator:
    def __init__(self, tier_bytes: Mapping[str, int]) -> None:
        self.estimate = protocol.Estimate(
            [protocol.WhatIf(tier, scale, int(size * scale)) for tier, size in tier_bytes.items() for scale in SCALES]
        )
        self._shadows = [Shadow(tier_bytes[what_if.tier], what_if.scale) for what_if in self.estimate.what_ifs]
        self._savings: dict[str, Savings] = defaultdict(Savings)
        self._requests: deque[_Request] = deque()
        self._open_blocks = 0
        self._places: dict[bytes, tuple[_Request, int]] = {}  # the request that is computing a key, and its position
        self._gathering: dict[_Request, tuple[int, float]] = {}  # its first block that the shadows lack, and since when

    def take(self, event: Event) -> None:
        if isinstance(event, Asked):
            self._ask(event)
            return
        keys, snapshots = _tagged(event.keys, event), event.kind in ("state", "window")
        if event.verb == "offered":
            self._offer(event, split_keys(keys.tobytes()), split_keys(_tagged(event.parents, event).tobytes()))
            return
        for shadow in self._shadows:
            (shadow.touch if event.verb == "touched" else shadow.supersede)(keys, snapshots)

    def _ask(self, asked: Asked) -> None:
        estimate, tokens, keys = self.estimate, asked.model.block_tokens, split_keys(asked.chain)
        for request, (first, since_s) in list(self._gathering.items()):
            if asked.time_s - since_s > _GATHER_S or keys[first : first + 1] == request.keys[first : first + 1]:
                self._store(request, len(request.keys), {})
        for shadow, what_if in zip(self._shadows, estimate.what_ifs, strict=True):
            what_if.hit_tokens += shadow.serve(asked) * tokens
        estimate.lookup_tokens += len(keys) * tokens
        saved_tokens = (asked.hit_blocks - asked.engine_blocks) * tokens
        estimate.saved_prefill_s += self._savings[asked.model.namespace].served(saved_tokens)
        self._open(_Request(asked, keys, len(keys)))

    def _open(self, request: _Request) -> None:
        start = max(request.asked.hit_blocks - 1, 0)
        self._places.update((key, (request, end)) for end, key in enumerate(request.keys[start:], start + 1))
        self._requests.append(request)
        self._open_blocks += len(request.keys)
        while len(self._requests) > _OPEN_REQUESTS or self._open_blocks > _OPEN_BLOCKS:
            oldest = self._requests.popleft()
            self._open_blocks -= len(oldest.keys)
            for key in oldest.keys:
                if self._places.get(key, (None,))[0] is oldest:
                    del self._places[key]

    def _offer(self, event: Noted, keys: list[bytes], parents: list[bytes]) -> None:
        followed = set(parents) if event.kind == "window" else ()  # A window's snapshot stands at its last block.
        snapshots: dict[_Request, dict[int, int]] = defaultdict(dict)
        for key, parent, priority in zip(keys, parents, event.priorities, strict=True):
            if key not in self._places and parent in self._places:
                self._extend(*self._places[parent], key, event.time_s)
            if key not in self._places:
                continue
            request, end = self._places[key]
            if end == request.prompt_blocks and not request.timed:
                request.timed, asked = True, request.asked
                computed_tokens = (end - asked.hit_blocks) * asked.model.block_tokens
                self._savings[asked.model.namespace].computed(computed_tokens, event.time_s - asked.time_s)
            if event.kind in ("state", "window") and key not in followed:
                snapshots[request][end] = priority
        for request, priorities in snapshots.items():
            self._store(request, max(priorities), priorities)

    def _extend(self, request: _Request, end: int, key: bytes, now_s: float) -> None:
        if end == len(request.keys) < protocol.MAX_CHAIN_BLOCKS:
            request.keys.append(key)
            self._open_blocks += 1
            self._places[key] = request, end + 1
            self._gathering.setdefault(request, (end, now_s))

    def _store(self, request: _Request, end: int, snapshots: dict[int, int]) -> None:
        chain = as_keys(b"".join(request.keys[:end]))
        for shadow in self._shadows:
            shadow.offer(request.asked.model, chain, snapshots)
        if end == len(request.keys):
            self._gathering.pop(request, None)


def _tagged(keys: bytes, event: Noted) -> np.ndarray:
    return as_keys(keys) ^ as_keys(event.model.tag)
