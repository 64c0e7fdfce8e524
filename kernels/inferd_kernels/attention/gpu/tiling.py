"""The Triton attention's tile sizes, and the memory that follows from them."""

import sys
from dataclasses import dataclass

import torch

from inferd_kernels.attention.interface import AttentionLimits, AttentionShape
from inferd_kernels.card import MAX_MULTIPROCESSORS, Card

# Keys are split so that the pieces fill the GPU a whole number of times. More waves even out unequal sequences, and
# a wave is added only while each piece keeps this many pages.
MAX_WAVES = 4
WAVE_PAGES = 32


@dataclass(frozen=True)
class Tiling:
    rows: int
    """(token, query head) pairs of one KV head in a program."""
    keys: int
    values: int
    """Dimensions of V in a program. Fewer than the head has means that several programs compute the same scores."""
    warps: int
    stages: int
    resident: int
    """Programs that share a multiprocessor."""

    def lanes(self, shape: AttentionShape) -> int:
        """Programs for each piece of work."""
        return shape.kv_heads * -(-shape.head_dim // self.values)

    def wave(self, shape: AttentionShape, card: Card) -> int:
        """Pieces of work that run at once."""
        return max(1, card.multiprocessors * self.resident // self.lanes(shape))


def padded_dim(shape: AttentionShape) -> int:
    return max(16, 1 << (shape.head_dim - 1).bit_length())


def decode_tiling(shape: AttentionShape, dtype: torch.dtype, fp8: bool, card: Card, query_len: int) -> Tiling:
    """Tuned on an H100. The stages fill shared memory so that exactly `resident` programs fit: where more do, a
    wave crowds onto some multiprocessors and leaves others idle."""
    dim = padded_dim(shape)
    if dtype == torch.float32:
        return _float32_tiling(dim)
    rows = 16 if query_len * shape.group <= 16 else 32
    if not card.has_large_tiles:
        return Tiling(rows, min(64, 8192 // dim), dim, 4, 3, 1)
    keys = min(64, 16384 // dim)
    if fp8:
        return Tiling(rows, keys, dim, 4, 3, 2)
    if rows > 16 and dim <= 256:
        rows = 64  # The fewest that Hopper's faster matrix instruction takes.
    return Tiling(rows, keys, dim, 4, 3, 1) if dim > 128 else Tiling(rows, keys, dim, 4, 4 if rows == 16 else 3, 2)


def prefill_tiling(shape: AttentionShape, dtype: torch.dtype, card: Card, tokens: int) -> Tiling:
    dim = padded_dim(shape)
    if dtype == torch.float32:
        return _float32_tiling(dim)
    if not card.has_large_tiles:
        return Tiling(64 if dim <= 256 else 32, min(64, 8192 // dim), min(dim, 256), 4, 2, 1)
    # A window has too few keys to split well, so a short step fills the GPU with smaller tiles.
    small = Tiling(64, 64, 256, 4, 3, 1)
    if shape.window and dim == 256 and tokens * shape.group <= small.rows * small.wave(shape, card):
        return small
    return Tiling(64, 64, dim, 4, 3, 2) if dim <= 128 else Tiling(128, 16384 // dim, 256, 8, 2, 1)


def prefill_tilings(shape: AttentionShape, dtype: torch.dtype, card: Card) -> set[Tiling]:
    return {prefill_tiling(shape, dtype, card, tokens) for tokens in (1, sys.maxsize)}


def _float32_tiling(dim: int) -> Tiling:
    """Without matrix units each product is unrolled, so small tiles keep compiling short."""
    return Tiling(16, 16, min(dim, 128), 4, 1, 2)


def triton_scratch_bytes(shape: AttentionShape, limits: AttentionLimits, dtype: torch.dtype) -> int:
    """The partial results of split keys and a step's lists of work, on whichever card needs most."""
    partials = 0
    for card in (Card(), Card(capability=(8, 6))):
        decodes = [decode_tiling(shape, dtype, fp8, card, limits.max_query) for fp8 in (False, True)]
        for tiling in (*decodes, *prefill_tilings(shape, dtype, card)):
            slots = MAX_WAVES * tiling.wave(shape, card)
            partials = max(partials, slots * shape.kv_heads * tiling.rows * (shape.head_dim + 1) * 4)
    tokens = max(limits.max_tokens, limits.max_seqs * limits.max_query)
    tiles = tokens * shape.group // 16 + limits.max_seqs + 4 * MAX_WAVES * MAX_MULTIPROCESSORS
    return (1 + limits.has_mutual) * (partials + tiles * 48) + tokens * 8
