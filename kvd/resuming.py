"""The rule for where a chain can resume. The daemon answers by it, and engines apply it to their own caches."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numba
import numpy as np

from kvd import protocol

WHOLE_PREFIX = 1 << 62


class GroupRule(NamedTuple):
    """A cache group without its memory: what it takes to say whether a chain can resume."""

    name: str
    kind: protocol.Kind
    window_blocks: int = 0
    block_tokens: int = 64


@numba.njit("UniTuple(int64, 2)(boolean[::1], int64[:, ::1], int64[:, ::1], int32[::1])", cache=True)
def _resume(present: Any, chains: Any, needs: Any, positions: Any) -> tuple[int, int]:
    """Fills in the positions, and returns their number and the fork."""
    last = len(positions)
    for group in range(len(chains)):
        if needs[group, 0]:
            last = min(last, chains[group, 1] // needs[group, 1])
    fork, resumable = last, np.ones(last, np.bool_)
    for group in range(len(chains)):
        start, reach, blocks_per_position, run = chains[group, 0], needs[group, 0], needs[group, 1], 0
        for index in range(last if reach else 0):
            end = (index + 1) * blocks_per_position
            for block in range(end - blocks_per_position, end):
                run = run + 1 if present[start + block] else 0
            if run < min(reach, end):
                resumable[index] = False
                fork = min(fork, index) if reach == WHOLE_PREFIX else fork
    count = 0
    for index in range(last):
        positions[count] = index + 1
        count += resumable[index]
    return count, fork


class ResumeRule:
    """A position counts steps of `position_tokens`, the shortest span at which a block of every group ends.

    Where all groups have one block size, a position is therefore a number of blocks.
    """

    def __init__(self, groups: Sequence[GroupRule | protocol.GroupSpec]) -> None:
        self.position_tokens = math.lcm(*(group.block_tokens for group in groups))
        if self.position_tokens > protocol.MAX_BLOCK_TOKENS:
            raise ValueError(f"the groups' blocks end together only every {self.position_tokens} tokens")
        self.blocks_per_position = [self.position_tokens // group.block_tokens for group in groups]
        self.reach = [
            {"paged": WHOLE_PREFIX, "window": group.window_blocks, "state": 1, "optional": 0}[group.kind]
            for group in groups
        ]
        """For each group, how many of the blocks before a position are required to resume there."""
        self._needs = np.array(list(zip(self.reach, self.blocks_per_position, strict=True)), np.int64)

    def blocks_serving(self, group: int, position: int) -> range:
        """The blocks of a group that an engine loads to resume at a position, optional ones included."""
        end = position * self.blocks_per_position[group]
        return range(max(0, end - (self.reach[group] or WHOLE_PREFIX)), end)

    def positions(self, present: Sequence[np.ndarray]) -> tuple[np.ndarray, int]:
        """Given which blocks of each group can be had: the positions that can resume, ascending, and the fork.

        The fork is the last position that the paged groups alone would allow.
        """
        blocks = [len(row) for row in present]
        chains = np.array([(sum(blocks[:group]), count) for group, count in enumerate(blocks)], np.int64)
        positions = np.empty(max(blocks), np.int32)
        count, fork = _resume(np.concatenate(present), chains, self._needs, positions)
        return positions[:count], fork
