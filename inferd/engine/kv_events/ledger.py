"""Where each block lies, and what routers have been told of that. It has no sockets, threads or clock."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from inferd.engine.scheduling.images import Mark

MEDIA = ("GPU", "CPU", "STORAGE")
GPU, CPU, STORAGE = range(len(MEDIA))
MAX_BLOCKS = 1 << 20
"""Blocks whose tokens are kept, at about 700 bytes each. Further ones are not announced."""
RUN_BLOCKS = 256


class Block(NamedTuple):
    number: int
    parent: bytes
    """The key of the block before, or the chain's root."""
    tokens: bytes
    salt: str
    """As the client sent it."""
    tenant: int
    images: tuple[Mark, ...] = ()


class Stored(NamedTuple):
    """Consecutive blocks of one chain."""

    group: int
    medium: int
    keys: list[bytes]
    blocks: list[Block]


class Removed(NamedTuple):
    group: int
    medium: int
    keys: list[bytes]


class Ledger:
    """A block's places are a mask with a bit for each group and medium.

    A router finds a block through its parent, and drops one whose parent it does not know. So a block is announced
    only once its tokens are known and its parent has been announced in the `lead` group.
    """

    def __init__(self, lead: int) -> None:
        self.blocks: dict[bytes, Block] = {}
        self._lead_places = sum(_place(lead, medium) for medium in range(len(MEDIA)))
        self._places: dict[bytes, int] = {}
        self._told: dict[bytes, int] = {}
        self._children_waiting: dict[bytes, set[bytes]] = {}
        self._changed: set[bytes] = set()
        self._in_doubt: set[bytes] = set()
        """Blocks that kvd had before it went away. Their tokens are kept until it has said whether it still does."""

    def name(self, key: bytes, block: Block) -> None:
        if key in self.blocks or len(self.blocks) < MAX_BLOCKS:
            self.blocks[key] = block
            self._changed.add(key)

    def move(self, group: int, medium: int, keys: Iterable[bytes], present: bool) -> list[bytes]:
        """Returns the keys for which this is news."""
        place, places = _place(group, medium), self._places
        news = [key for key in dict.fromkeys(keys) if bool(places.get(key, 0) & place) != present]
        for key in news:
            places[key] = places.get(key, 0) ^ place
        self._changed.update(news)
        return news

    def lacks_tokens(self, key: bytes) -> bool:
        return bool(self._places.get(key)) and key not in self.blocks and len(self.blocks) < MAX_BLOCKS

    def doubt_kvd(self, groups: int) -> None:
        on_device = sum(_place(group, GPU) for group in range(groups))
        in_kvd = [key for key, places in self._places.items() if places & ~on_device]
        for key in in_kvd:
            self._places[key] &= on_device
        self._in_doubt.update(in_kvd)
        self._changed.update(in_kvd)

    def end_doubt(self) -> None:
        self._changed |= self._in_doubt
        self._in_doubt = set()

    def unname(self, keys: Iterable[bytes]) -> None:
        """Drops these blocks' tokens, and takes back their announcements."""
        for key in keys:
            self._drop_tokens(key)
            self._changed.add(key)

    def start_over(self) -> None:
        """Routers are about to drop all that they know, so the next news is everything."""
        self._told.clear()
        self._changed.update(self.blocks)

    def news(self) -> list[Stored | Removed]:
        """What routers must be told now. Stores come first, so that a block that only moves is never unknown."""
        changed, self._changed = self._changed, set()
        removed: dict[int, list[bytes]] = defaultdict(list)
        for key in changed:
            told, places = self._told.pop(key, 0), self._places.get(key, 0)
            kept = told & places if key in self.blocks else 0
            for place in _each_place(told & ~kept):
                removed[place].append(key)
            if kept:
                self._told[key] = kept
            if not places:
                self._places.pop(key, None)
                if key not in self._in_doubt:
                    self._drop_tokens(key)
        removals = [
            Removed(*_group_and_medium(place), keys[start : start + RUN_BLOCKS])
            for place, keys in removed.items()
            for start in range(0, len(keys), RUN_BLOCKS)
        ]
        return [*self._stores([key for key in changed if key in self.blocks]), *removals]

    def _stores(self, keys: list[bytes]) -> list[Stored]:
        runs: list[Stored] = []
        ending_with: dict[tuple[int, bytes], Stored] = {}
        keys.sort(key=lambda key: self.blocks[key].number, reverse=True)
        while keys:
            block = self.blocks[key := keys.pop()]
            if not (fresh := self._places.get(key, 0) & ~self._told.get(key, 0)):
                continue
            if block.number and not self._told.get(block.parent, 0) & self._lead_places:
                self._children_waiting.setdefault(block.parent, set()).add(key)
                continue
            for place in _each_place(fresh):
                run = ending_with.pop((place, block.parent), None)
                if run is None or len(run.keys) == RUN_BLOCKS:
                    runs.append(run := Stored(*_group_and_medium(place), [], []))
                run.keys.append(key)
                run.blocks.append(block)
                ending_with[place, key] = run
            self._told[key] = self._places[key]
            keys += self._children_waiting.pop(key, ())
        return runs

    def _drop_tokens(self, key: bytes) -> None:
        if (block := self.blocks.pop(key, None)) and (waiting := self._children_waiting.get(block.parent)):
            waiting.discard(key)
            if not waiting:
                del self._children_waiting[block.parent]


def _place(group: int, medium: int) -> int:
    return 1 << (group * len(MEDIA) + medium)


def _each_place(places: int) -> Iterator[int]:
    while places:
        yield (place := places & -places)
        places ^= place


def _group_and_medium(place: int) -> tuple[int, int]:
    return divmod(place.bit_length() - 1, len(MEDIA))
