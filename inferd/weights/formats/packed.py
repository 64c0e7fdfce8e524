"""What the quantised formats share: streaming into one packed weight, and shards that cut through a scale's block.

A shard keeps the checkpoint's codes and scales. Where its edge falls inside a block, the blocks are split into
smaller ones that repeat the scale, so every tensor-parallel size computes with the same matrix.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Generic, TypeVar

import torch
from torch import Tensor

from inferd.weights.formats.base import Matrix
from inferd.weights.tensors import Tensors
from inferd_kernels.matmul import Weight
from inferd_kernels.matmul.layout import partial_sums_bytes
from inferd_kernels.matmul.weights import pack_codes, packed_words

Packed = TypeVar("Packed", bound=Weight)
# Conversions work on so many stored bytes at a time, which bounds their temporary memory.
_BATCH_BYTES = 1 << 26


class PackedFormat(ABC, Generic[Packed]):
    @abstractmethod
    def allocate(self, matrices: Sequence[Matrix], dtype: torch.dtype, device: torch.device) -> Packed:
        """The fused weight, unfilled."""

    @abstractmethod
    def fill(
        self, weight: Packed, at: slice, tensors: Tensors, matrix: Matrix, rows: range, dtype: torch.dtype
    ) -> None:
        """Reads `rows` of the matrix into the weight's outputs `at`."""

    def load(self, tensors: Tensors, matrices: Sequence[Matrix], dtype: torch.dtype) -> Packed:
        weight, done = self.allocate(matrices, dtype, tensors.device), 0
        for matrix in matrices:
            for rows in matrix.rows:
                self.fill(weight, slice(done, done + len(rows)), tensors, matrix, rows, dtype)
                done += len(rows)
        return weight

    def size_bytes(self, matrices: Sequence[Matrix], dtype: torch.dtype) -> int:
        return self.allocate(matrices, dtype, torch.device("meta")).size_bytes

    def scratch_bytes(self, matrices: Sequence[Matrix], dtype: torch.dtype, tokens: int) -> int:
        return partial_sums_bytes(tokens, leading_shape(matrices)[-1])


def leading_shape(matrices: Sequence[Matrix]) -> tuple[int, ...]:
    """The fused weight's shape without its inputs."""
    outputs = sum(matrix.local_outputs for matrix in matrices)
    return (matrices[0].experts, outputs) if matrices[0].experts else (outputs,)


def covering(part: range, block: int) -> range:
    """The blocks that `part` touches."""
    return range(part.start // block, -(-part.stop // block))


def common_block(block: int, *parts: range) -> int:
    """The largest block within the stored one that all parts begin and end on."""
    return math.gcd(block, *(edge for part in parts for edge in (part.start, part.stop)))


def split_blocks(scales: Tensor, axis: int, part: range, block: int, smaller: int) -> Tensor:
    """From the scales of the blocks `covering(part, block)`, those of `part` in blocks of `smaller`."""
    if smaller == block:
        return scales
    starts = torch.arange(part.start, part.stop, smaller, device=scales.device)
    return scales.index_select(axis, starts // block - part.start // block)


def batches(source: Tensor) -> Iterator[slice]:
    """Slices of a stack's experts, or one slice for a single matrix."""
    if source.is_meta:
        return
    if source.dim() == 2:
        yield slice(None)
        return
    step = max(1, _BATCH_BYTES // source[0].nbytes)
    yield from (slice(start, start + step) for start in range(0, len(source), step))


def empty_codes(matrices: Sequence[Matrix], device: torch.device) -> Tensor:
    return torch.empty(
        *leading_shape(matrices), packed_words(len(matrices[0].columns)), dtype=torch.int16, device=device
    )


def nibbles(stored: Tensor) -> Tensor:
    """The codes in bytes that hold two each, the first in the low nibble."""
    return torch.stack([stored & 15, stored >> 4], -1).flatten(-2)


def repack(stored: Tensor, skip: int, count: int) -> Tensor:
    """`count` of the codes in `stored`, in the kernels' order."""
    return pack_codes(nibbles(stored)[..., skip : skip + count])


def random_bits(tensor: Tensor, generator: torch.Generator) -> Tensor:
    """Fills a dummy tensor, and returns it as bytes."""
    as_bytes = tensor.view(torch.uint8)
    if as_bytes.numel() % 8:
        return as_bytes.random_(generator=generator)
    as_bytes.view(-1).view(torch.int64).random_(-(2**63), None, generator=generator)
    return as_bytes
