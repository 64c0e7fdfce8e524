"""The snapshot policy: at which block boundaries states and windows are kept, and when they are needed no more.

It only decides. Positions are counts of blocks, and `keys` are those of a sequence's blocks.
"""

import enum
import itertools
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field

from inferd.engine.messages import Request
from inferd.models.cache_groups import BLOCK_TOKENS

PERIOD_BLOCKS = 8192 // BLOCK_TOKENS
_CHEAP_BLOCKS = 4
"""So many are computed again in about the time that a snapshot takes to store and load."""
_REMEMBERED_SNAPSHOTS = 1 << 15
_WAYS_OF_ONE_CHAT = 2
"""A chat may go on from a snapshot in two ways, such as with and without its reasoning. More take several chats."""
_CHILDREN_OF_ONE_CHAT = 8


class Keep(enum.IntEnum):
    """Why a snapshot is taken, from the weakest reason to the strongest."""

    REPLY = enum.auto()
    """The newest boundary. It is stored only if the reply ends before the next."""
    RESUME_POINT = enum.auto()
    """Likely to be needed until its chat has moved on."""
    PERIODIC = enum.auto()
    FORK = enum.auto()
    """A prompt left a known prefix here. That may be another chat, or the same one without its last ending."""
    SHARED = enum.auto()
    """Several chats start from here."""

    @property
    def priority(self) -> int:
        """In kvd's eviction."""
        return int(self not in (Keep.REPLY, Keep.PERIODIC))


def is_worth_storing_early(blocks: int, stored_blocks: int) -> bool:
    """Of a running reply's snapshot whose slot is needed. Without it, a later turn resumes after `stored_blocks`."""
    return blocks - stored_blocks > _CHEAP_BLOCKS


class SnapshotPlan:
    """Where one sequence takes snapshots."""

    def __init__(self, request: Request) -> None:
        last = len(request.prompt) - 1

        def boundaries(points: Iterable[int]) -> list[int]:
            return sorted({min(point, last) // BLOCK_TOKENS for point in points} - {0})

        own = boundaries([last] if request.resume_points is None else request.resume_points)
        self.marks = dict.fromkeys(own, Keep.RESUME_POINT) | dict.fromkeys(
            boundaries(request.shared_points), Keep.SHARED
        )
        """The boundaries at which the request expects later prompts to resume."""
        self._wanted = dict(self.marks)
        self._tails = [blocks * BLOCK_TOKENS for blocks in (max(self.marks, default=0), last // BLOCK_TOKENS)]

    def next_tail(self, start: int, length: int) -> int:
        """The first token position past `start` at which a repeat of this prompt may resume, or else `length`.

        A chunk ends there. The repeat then launches the same kernels on the same shapes, and agrees to the bit.
        """
        return next((tail for tail in self._tails if tail > start), length)

    def begin(self, whole_blocks: int, known_blocks: int) -> None:
        """Of the `whole_blocks` that a prefill ends with, the first `known_blocks` had been seen before."""
        self.want(whole_blocks, Keep.REPLY)
        self.want(known_blocks, Keep.FORK)

    def want(self, blocks: int, why: Keep) -> None:
        self._wanted[blocks] = max(why, self._wanted.get(blocks, why))

    def within(self, start: int, end: int) -> list[int]:
        """The boundaries at which a chunk between two token positions takes a snapshot, ascending."""
        crossed = range(start // BLOCK_TOKENS + 1, end // BLOCK_TOKENS + 1)
        return [blocks for blocks in crossed if blocks in self._wanted or blocks % PERIOD_BLOCKS == 0]

    def reason(self, blocks: int) -> Keep:
        return max(self._wanted.get(blocks, Keep.REPLY), Keep.REPLY if blocks % PERIOD_BLOCKS else Keep.PERIODIC)


@dataclass(eq=False, slots=True)
class Snapshot:
    blocks: int
    last_keys: list[bytes]
    """Of as many blocks before it as a window reaches back. The last is its own."""
    why: Keep
    made_at: int
    used_at: int
    children: dict[bytes, bytes] = field(default_factory=dict)
    """The key of each snapshot that follows it directly, with the way there: the key of the first block between."""


class Lineage:
    """The tree of the snapshots that this engine has made or used, from which it tells what chats have left behind.

    A verdict only moves a snapshot to the front of eviction, and a use takes it back.
    """

    def __init__(self, reach_blocks: int) -> None:
        self._reach_blocks = reach_blocks
        self._snapshots: OrderedDict[bytes, Snapshot] = OrderedDict()
        """The least recently used first."""
        self._clock = itertools.count()

    def made(self, keys: list[bytes], blocks: int, why: Keep) -> None:
        self._use(keys, blocks, why)
        self._link(keys, self._path(keys, blocks)[-2:])

    def withdraw(self, keys: list[bytes], blocks: int) -> list[Snapshot]:
        """A reply has gone past a snapshot that it had to store early. Returns it, unless it has found a use."""
        snapshot = self._snapshots.get(keys[blocks - 1])
        if snapshot is None or snapshot.why is not Keep.REPLY or snapshot.used_at > snapshot.made_at:
            return []
        return self._forget([snapshot])

    def resumed(self, keys: list[bytes], blocks: int, known_blocks: int, plan: SnapshotPlan) -> list[Snapshot]:
        """A sequence starts from the snapshot after `blocks`. Returns those that this shows to be needed no more."""
        known = keys[blocks - 1] in self._snapshots
        start = self._use(keys, blocks, Keep.REPLY if known else max(plan.reason(blocks), Keep.FORK))
        path = self._path(keys, blocks)
        for snapshot in path:
            if plan.marks.get(snapshot.blocks) is Keep.SHARED:
                self._share(snapshot)

        dead: list[Snapshot] = []
        # A window may also be whole where no snapshot was taken. The earlier prompts then came from the one before.
        origin = start if known else path[-2:][0]
        if known_blocks > origin.blocks and origin.why not in (Keep.PERIODIC, Keep.SHARED):
            dead += self._after_a_changed_ending(keys, origin)
        for earlier, later in itertools.pairwise(path):
            if earlier.why > Keep.RESUME_POINT:
                continue
            branches = self._branches_off(keys, earlier)
            if any(snapshot.used_at > later.made_at for snapshot in branches):
                self._share(earlier)  # Both ways are still in use.
            else:
                dead += self._forget(branches if earlier.blocks in plan.marks else [*branches, earlier])
        self._link(keys, [snapshot for snapshot in path if snapshot not in dead])
        return dead

    def kept(self, keys: list[bytes]) -> list[int]:
        """The boundaries on a sequence's way that have a snapshot which is still needed."""
        return [snapshot.blocks for snapshot in self._path(keys, len(keys))]

    def _after_a_changed_ending(self, keys: list[bytes], origin: Snapshot) -> list[Snapshot]:
        """A prompt that goes the way of an earlier one, and leaves it before its snapshots, is that chat's next turn.

        This is how a chat looks that appends a reminder to each prompt and does not keep it.
        """
        way = keys[origin.blocks]
        if not any(way == other for key, other in origin.children.items() if not self._is_on_path(keys, key)):
            return []
        origin.why = min(origin.why, Keep.RESUME_POINT)
        return self._forget(self._branches_off(keys, origin))

    def _use(self, keys: list[bytes], blocks: int, why: Keep) -> Snapshot:
        key, now = keys[blocks - 1], next(self._clock)
        last_keys = keys[max(0, blocks - self._reach_blocks) : blocks]
        snapshot = self._snapshots.setdefault(key, Snapshot(blocks, last_keys, why, now, now))
        snapshot.why, snapshot.used_at = max(snapshot.why, why), now
        self._snapshots.move_to_end(key)
        if len(self._snapshots) > _REMEMBERED_SNAPSHOTS:
            self._snapshots.popitem(last=False)
        return snapshot

    def _path(self, keys: list[bytes], blocks: int) -> list[Snapshot]:
        return list(filter(None, map(self._snapshots.get, keys[:blocks])))

    def _is_on_path(self, keys: list[bytes], key: bytes) -> bool:
        snapshot = self._snapshots.get(key)
        return snapshot is not None and keys[snapshot.blocks - 1 : snapshot.blocks] == [key]

    def _link(self, keys: list[bytes], path: list[Snapshot]) -> None:
        for parent, child in itertools.pairwise(path):
            if parent.why is Keep.SHARED:
                continue
            parent.children = {key: way for key, way in parent.children.items() if key in self._snapshots}
            parent.children[child.last_keys[-1]] = keys[parent.blocks]
            if len(set(parent.children.values())) > _WAYS_OF_ONE_CHAT or len(parent.children) > _CHILDREN_OF_ONE_CHAT:
                self._share(parent)

    def _branches_off(self, keys: list[bytes], parent: Snapshot) -> list[Snapshot]:
        """The descendants that do not lie on the way of `keys`, as far as only one chat needs them."""
        found: dict[bytes, Snapshot] = {}
        pending = [key for key in parent.children if not self._is_on_path(keys, key)]
        while pending:
            snapshot = self._snapshots.get(key := pending.pop())
            if snapshot is not None and snapshot.why is not Keep.SHARED and key not in found:
                found[key] = snapshot
                pending += snapshot.children
        return list(found.values())

    def _forget(self, snapshots: list[Snapshot]) -> list[Snapshot]:
        for snapshot in snapshots:
            del self._snapshots[snapshot.last_keys[-1]]
        return snapshots

    @staticmethod
    def _share(snapshot: Snapshot) -> None:
        snapshot.why = Keep.SHARED
        snapshot.children = {}
