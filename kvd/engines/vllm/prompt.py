"""What the scheduler knows of one request's objects in kvd. vLLM names each by a hash of the prompt up to its end."""

import hashlib
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple

from kvd.client import KEY_BYTES, Columns, GroupRule, Index, Match

MAX_HASHES = 1 << 16
"""What one lookup can carry for groups of three block sizes. The rest of a longer prompt is not cached."""
REFRESH_S = 1.0
"""A request that waits for longer than this asks again, since others may have stored its prefix meanwhile."""


class Shape(NamedTuple):
    groups: Sequence[GroupRule]
    hash_tokens: int
    """vLLM has a hash for every so many tokens."""
    tails: bool
    """Whether a prompt's last, partial block is stored too, under the hash at which it ends."""

    def hashes_per_block(self, group: int) -> int:
        return self.groups[group].block_tokens // self.hash_tokens


class Prompt:
    """An object is named by its group's number and its place, which is the index of its hash."""

    def __init__(self, index: Index, shape: Shape, hashes: Sequence[bytes], salt: bytes) -> None:
        """`hashes` is vLLM's own list, which grows. A `salt` keeps the keys from all who do not know it."""
        self._index, self._shape, self._hashes, self._salt = index, shape, hashes, salt
        self._places: dict[bytes, int] = {}
        self._keys: list[bytes] = []
        self._tiers: list[bytearray] = [bytearray() for _ in shape.groups]
        self._asked: tuple[Future[Match], int] | None = None
        self._answered_s = 0.0
        self._answered_places = 0

    def place(self, block_hash: bytes) -> int | None:
        if block_hash not in self._places:
            self._catch_up()
        return self._places.get(block_hash)

    def tier(self, group: int, place: int, patience_s: float = 0.0) -> int | None:
        """The index into `TIER_NAMES`, or None while kvd has not answered. It asks kvd whenever that is due."""
        if self._asked is None and (place >= self._answered_places or time.monotonic() > self._answered_s + REFRESH_S):
            self._ask()
        if self._asked and (self._asked[0].done() or place >= self._answered_places):
            try:
                self._take_answer(self._asked[0].result(patience_s), self._asked[1])
            except TimeoutError:
                return None
        return self._tiers[group][place] if place < self._answered_places else None

    def name(self, group: int, place: int) -> tuple[str, bytes]:
        """What kvd calls the object."""
        return self._shape.groups[group].name, self._keys[place]

    def known_tier(self, group: int, place: int) -> int:
        return self._tiers[group][place]

    def stored(self, group: int, place: int) -> None:
        self._tiers[group][place] = self._tiers[group][place] or 1

    def distrust(self) -> None:
        """What kvd said may no longer hold."""
        self._asked, self._answered_places = None, 0
        self._tiers = [bytearray(len(self._keys)) for _ in self._tiers]

    def count(self, tokens: int, held_tokens: int, resumed_tokens: int) -> None:
        """The request's one lookup for kvd's counters and eviction, made once vLLM has settled where it resumes."""
        self._catch_up()
        shape, rule = self._shape, self._index.rule
        places = (tokens - 1) // shape.hash_tokens  # The last token is always computed.
        chains, held = {}, {}
        for number, group in enumerate(shape.groups):
            chain = self._chain(number, places)
            if shape.tails and resumed_tokens > held_tokens and resumed_tokens % group.block_tokens:
                block = resumed_tokens // group.block_tokens  # The tail stands in for its block.
                chain[block : block + 1] = [self._keys[resumed_tokens // shape.hash_tokens - 1]]
            chains[group.name] = b"".join(chain)
            held[group.name] = [rule.blocks_serving(number, held_tokens // rule.position_tokens)]
        self._index.lookup(chains, held)

    def columns(self, objects: Sequence[tuple[int, int]]) -> list[Columns]:
        """For the workers, who add the slots. A tail has the number and the parent of the block that it begins."""
        columns = []
        for number, group in enumerate(self._shape.groups):
            if places := [place for owner, place in objects if owner == number]:
                step = self._shape.hashes_per_block(number)
                blocks = [place // step for place in places]
                parents = b"".join(self._keys[block * step - 1] if block else bytes(KEY_BYTES) for block in blocks)
                columns.append(Columns(group.name, b"".join(self._keys[at] for at in places), (), blocks, parents))
        return columns

    def tips(self) -> set[tuple[str, bytes]]:
        """The last objects that kvd has of each group. Its eviction keeps the blocks before them for their sake."""
        tips = set()
        for group, tiers in zip(self._shape.groups, self._tiers, strict=True):
            places = [place for place, tier in enumerate(tiers) if tier]
            tips |= {(group.name, self._keys[place]) for place in places[-max(group.window_blocks, 1) :]}
        return tips

    def _catch_up(self) -> None:
        known = len(self._keys)
        # A streaming request's next turn can replace hashes.
        if known and (known > len(self._hashes) or self._places.get(self._hashes[known - 1]) != known - 1):
            self._keys, self._places, known = [], {}, 0
            self.distrust()
        new = self._hashes[known:MAX_HASHES]
        self._places.update(zip(new, range(known, known + len(new)), strict=True))
        if self._salt:
            new = [hashlib.sha256(self._salt + block_hash).digest() for block_hash in new]
        self._keys += [block_hash[:KEY_BYTES] for block_hash in new]
        for tiers in self._tiers:
            tiers += bytes(len(new))

    def _chain(self, group: int, places: int) -> list[bytes]:
        step = self._shape.hashes_per_block(group)
        return self._keys[step - 1 : places : step]

    def _tail_places(self, group: int, places: int) -> list[int]:
        step = self._shape.hashes_per_block(group)
        return [place for place in range(places if self._shape.tails else 0) if (place + 1) % step]

    def _ask(self) -> None:
        # vLLM would not wait for an answer about tails once whole blocks have hit, so they are in the same lookup.
        places, chains, tails = len(self._keys), {}, {}
        for number, group in enumerate(self._shape.groups):
            chains[group.name] = b"".join(self._chain(number, places))
            tails[group.name] = b"".join(self._keys[place] for place in self._tail_places(number, places))
        self._asked = self._index.lookup(chains, loose=tails, count=False), places

    def _take_answer(self, match: Match, places: int) -> None:
        for number, (group, tiers) in enumerate(zip(self._shape.groups, self._tiers, strict=True)):
            step = self._shape.hashes_per_block(number)
            tiers[step - 1 : places : step] = match.tiers[group.name]
            for place, tier in zip(self._tail_places(number, places), match.loose[group.name], strict=True):
                tiers[place] = tier
        self._asked, self._answered_places, self._answered_s = None, places, time.monotonic()
