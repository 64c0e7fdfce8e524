"""The longest prefix at which every cache group can resume, wherever its pieces lie."""

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from inferd.models.cache_groups import BLOCK_TOKENS, CacheGroup
from kvd.client import TIER_NAMES, GroupRule, ResumeRule


@dataclass
class Hit:
    blocks: int
    fork: int
    """Blocks in the longest match of the paged groups alone."""
    units: list[list[int]]
    """By group and block: where the engine itself has it, or 0."""
    tiers: list[bytes]
    """By group and block: where kvd has it, or 0."""
    positions: np.ndarray
    """All block counts at which the sequence could resume, ascending."""


@functools.cache
def _rule(*groups: CacheGroup) -> ResumeRule:
    return ResumeRule([GroupRule(group.name, group.kind, group.window_blocks, BLOCK_TOKENS) for group in groups])


def needed_blocks(group: CacheGroup, blocks: int) -> range:
    """The blocks of a group that serve a resume after so many blocks."""
    return _rule(group).blocks_serving(0, blocks)


def first_needed_blocks(group: CacheGroup, positions: np.ndarray) -> np.ndarray:
    """Where `needed_blocks` starts, for each of many block counts."""
    return np.maximum(0, positions - len(needed_blocks(group, int(positions.max()))))


def find_hit(groups: Sequence[CacheGroup], units: list[list[int]], tiers: list[bytes]) -> Hit:
    """Applies kvd's rule to what the device holds now, which may have changed since the lookup.

    `tiers` is empty when kvd was not asked or did not answer.
    """
    tiers = tiers or [bytes(len(units[0]))] * len(groups)
    present = [np.logical_or(own, np.frombuffer(tier, np.uint8)) for own, tier in zip(units, tiers, strict=True)]
    positions, fork = _rule(*groups).positions(present)
    return Hit(int(positions.max(initial=0)), fork, units, tiers, positions)


def held_ranges(groups: Sequence[CacheGroup], hit: Hit) -> list[list[tuple[int, int]]]:
    """What to report to kvd as held. Snapshots that the hit passes over are left out, so that they age."""
    ranges = []
    for group, own in zip(groups, hit.units, strict=True):
        blocks = needed_blocks(group, hit.blocks if group.kind in ("state", "window") else len(own))
        held = np.array([0, *own[blocks.start : blocks.stop], 0]) != 0
        edges = (np.flatnonzero(held[1:] != held[:-1]) + blocks.start).tolist()
        ranges.append(list(zip(edges[::2], edges[1::2], strict=True)))
    return ranges


def blocks_in(groups: Sequence[CacheGroup], hit: Hit, wanted_tiers: Collection[int]) -> list[list[int]]:
    """By group: the blocks that the hit would take from these tiers."""
    return [
        [block for block in needed_blocks(group, hit.blocks) if tiers[block] in wanted_tiers and not own[block]]
        for group, own, tiers in zip(groups, hit.units, hit.tiers, strict=True)
    ]


def block_sources(groups: Sequence[CacheGroup], hit: Hit) -> np.ndarray:
    """For each block of the prompt, the slowest tier that gives the hit a required piece of it, or 0."""
    slowest = np.zeros(len(hit.units[0]), np.uint8)
    for group, own, tier in zip(groups, hit.units, hit.tiers, strict=True):
        if group.kind != "optional":
            span = slice(needed_blocks(group, hit.blocks).start, hit.blocks)
            loaded = np.frombuffer(tier, np.uint8)[span] * (np.array(own[span]) == 0)
            slowest[span] = np.maximum(slowest[span], loaded)
    return slowest


def tokens_by_tier(sources: np.ndarray) -> dict[str, int]:
    counts = np.bincount(sources).tolist()
    return {TIER_NAMES[tier] if tier else "gpu": n * BLOCK_TOKENS for tier, n in enumerate(counts) if n}
