"""FP8: E4M3 weights times a scale for each block, output or matrix, from a checkpoint or made while loading."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from inferd.weights.formats.base import Matrix
from inferd.weights.formats.dense import read_dense
from inferd.weights.formats.packed import (
    PackedFormat,
    batches,
    common_block,
    covering,
    leading_shape,
    random_bits,
    split_blocks,
)
from inferd.weights.tensors import Stored, Tensors, uniform
from inferd_kernels.matmul import Fp8
from inferd_kernels.matmul.layout import FP8_GROUP
from inferd_kernels.matmul.weights import FP8_MAX

_E4M3 = torch.float8_e4m3fn
# Dummy codes are random but for the exponent's top bit, which rules out NaN. This is their root mean square.
_DUMMY_RMS = 0.6


@dataclass(frozen=True)
class BlockFp8(PackedFormat[Fp8]):
    block_outputs: int = 128
    block_inputs: int = 128

    def allocate(self, matrices: Sequence[Matrix], dtype: torch.dtype, device: torch.device) -> Fp8:
        first, runs = matrices[0], [rows for matrix in matrices for rows in matrix.rows]
        # An uncut axis keeps its blocks, even if the last one is short.
        height = self.block_outputs if runs == [range(first.outputs)] else common_block(self.block_outputs, *runs)
        width = (
            self.block_inputs if len(first.columns) == first.inputs else common_block(self.block_inputs, first.columns)
        )
        *stack, outputs = leading_shape(matrices)
        inputs = len(first.columns)
        values = torch.empty(*stack, outputs, inputs, dtype=_E4M3, device=device)
        scales = torch.empty(*stack, -(-outputs // height), -(-inputs // width), dtype=torch.float32, device=device)
        return Fp8(values, scales, height, width)

    def fill(self, weight: Fp8, at: slice, tensors: Tensors, matrix: Matrix, rows: range, dtype: torch.dtype) -> None:
        scales = self._read(weight.values[..., at, :], tensors, matrix, rows, dtype)
        scales = split_blocks(scales, -2, rows, self.block_outputs, weight.block_outputs)
        scales = split_blocks(scales, -1, matrix.columns, self.block_inputs, weight.block_inputs)
        weight.scales.narrow(-2, at.start // weight.block_outputs, scales.shape[-2]).copy_(scales)

    def scratch_bytes(self, matrices: Sequence[Matrix], dtype: torch.dtype, tokens: int) -> int:
        # The activations in FP8 with their scales, and the three rows of padding that cuBLAS may need.
        rounded = 2 * (tokens + 3) * len(matrices[0].columns) + 3 * leading_shape(matrices)[-1] * dtype.itemsize
        return max(rounded, super().scratch_bytes(matrices, dtype, tokens))

    def _read(self, values: Tensor, tensors: Tensors, matrix: Matrix, rows: range, dtype: torch.dtype) -> Tensor:
        """Fills `values`, and returns the scales of the blocks that cover them."""
        _read_values(values, tensors, matrix, rows)
        shape = (-(-matrix.outputs // self.block_outputs), -(-matrix.inputs // self.block_inputs))
        blocks = covering(rows, self.block_outputs), covering(matrix.columns, self.block_inputs)
        return _read_scales(tensors, matrix, shape, *blocks)


@dataclass(frozen=True)
class TensorFp8(BlockFp8):
    """One scale for a matrix. It is repeated for each block, which lets fused matrices differ in it."""

    def _read(self, values: Tensor, tensors: Tensors, matrix: Matrix, rows: range, dtype: torch.dtype) -> Tensor:
        _read_values(values, tensors, matrix, rows)
        scale = _read_scales(tensors, matrix, (1, 1), range(1), range(1))
        height, width = len(covering(rows, self.block_outputs)), len(covering(matrix.columns, self.block_inputs))
        return scale.expand(*scale.shape[:-2], height, width)


@dataclass(frozen=True)
class ChannelFp8(BlockFp8):
    """One scale for each output: its block is one row, however the inputs are cut."""

    def allocate(self, matrices: Sequence[Matrix], dtype: torch.dtype, device: torch.device) -> Fp8:
        shape, inputs = leading_shape(matrices), len(matrices[0].columns)
        values = torch.empty(*shape, inputs, dtype=_E4M3, device=device)
        scales = torch.empty(*shape, 1, dtype=torch.float32, device=device)
        return Fp8(values, scales, 1, -(-inputs // FP8_GROUP) * FP8_GROUP)

    def fill(self, weight: Fp8, at: slice, tensors: Tensors, matrix: Matrix, rows: range, dtype: torch.dtype) -> None:
        _read_values(weight.values[..., at, :], tensors, matrix, rows)
        weight.scales[..., at, :] = _read_scales(tensors, matrix, (matrix.outputs, 1), rows, range(1))


@dataclass(frozen=True)
class Fp8AtLoad(BlockFp8):
    """`--quantization fp8`. A rank reads its shard out to whole blocks, so that every rank finds the same scales."""

    def _read(self, values: Tensor, tensors: Tensors, matrix: Matrix, rows: range, dtype: torch.dtype) -> Tensor:
        outer_rows = _whole_blocks(rows, self.block_outputs, matrix.outputs)
        outer_columns = _whole_blocks(matrix.columns, self.block_inputs, matrix.inputs)
        dense = read_dense(tensors, replace(matrix, rows=(outer_rows,), columns=outer_columns), dtype)
        height, width = len(covering(rows, self.block_outputs)), len(covering(matrix.columns, self.block_inputs))
        scales = dense.new_empty(*dense.shape[:-2], height, width, dtype=torch.float32)
        padding = (0, width * self.block_inputs - len(outer_columns), 0, height * self.block_outputs - len(outer_rows))
        top, left = rows.start - outer_rows.start, matrix.columns.start - outer_columns.start
        for batch in batches(dense):
            blocks = F.pad(dense[batch], padding).unflatten(-1, (width, -1)).unflatten(-3, (height, -1))
            scale = blocks.abs().amax((-3, -1), keepdim=True).float().clamp_(min=1e-20) / FP8_MAX
            scaled = (blocks / scale).flatten(-2).flatten(-3, -2)
            values[batch] = scaled.narrow(-2, top, len(rows)).narrow(-1, left, len(matrix.columns))
            scales[batch] = scale.squeeze((-3, -1))
        return scales


def _read_values(values: Tensor, tensors: Tensors, matrix: Matrix, rows: range) -> None:
    def fill(tensor: Tensor, generator: torch.Generator) -> None:
        random_bits(tensor, generator).bitwise_and_(0xBF)

    shape = (matrix.outputs, matrix.inputs)
    tensors.read(Stored(f"{matrix.name}.weight", shape, _E4M3, fill, [rows], matrix.columns, matrix.experts), values)


def _read_scales(tensors: Tensors, matrix: Matrix, shape: tuple[int, int], rows: range, columns: range) -> Tensor:
    # Under either name, this is what the values are multiplied by.
    name = f"{matrix.name}.weight_scale"
    name = name if tensors.has(name) else f"{name}_inv"
    typical = matrix.dummy_std / _DUMMY_RMS
    fill = uniform(typical / 2, typical * 1.4)
    return tensors.read(Stored(name, shape, torch.float32, fill, [rows], columns, matrix.experts))


def _whole_blocks(part: range, block: int, size: int) -> range:
    blocks = covering(part, block)
    return range(blocks.start * block, min(blocks.stop * block, size))
