"""Block FP8: E4M3 weights times one scale for each block, from a checkpoint or made while loading."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

import msgspec
import torch
import torch.nn.functional as F
from torch import Tensor

from inferd.errors import StartupError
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
from inferd.weights.formats.scheme import Scheme
from inferd.weights.formats.settings import listed, parse, require
from inferd.weights.tensors import Stored, Tensors, uniform
from inferd_kernels.matmul import Fp8
from inferd_kernels.matmul.weights import FP8_MAX

BlockSize = Annotated[int, msgspec.Meta(ge=1, le=1 << 24)]
_E4M3 = torch.float8_e4m3fn
# Dummy codes are random but for the exponent's top bit, which rules out NaN. This is their root mean square.
_DUMMY_RMS = 0.6


class _Settings(msgspec.Struct):
    fmt: str = "e4m3"
    activation_scheme: str = "dynamic"
    weight_block_size: tuple[BlockSize, BlockSize] | None = None
    scale_fmt: str | None = None
    kv_cache_scheme: Any = None
    modules_to_convert: Any = None
    modules_to_not_convert: list[str] | None = None
    ignored_layers: list[str] | None = None


def scheme(config: dict[str, Any]) -> Scheme:
    settings = parse(config, _Settings)
    require(settings, "fmt", ("e4m3",), "FP8 other than E4M3")
    require(settings, "activation_scheme", ("dynamic",), "FP8 with static activation scales")
    require(settings, "scale_fmt", (None, "float"), "FP8 with power-of-two scales")
    require(settings, "kv_cache_scheme", (None,), "a KV cache with calibrated scales")
    require(settings, "modules_to_convert", (None, []), "FP8 outside the linear layers")
    if settings.weight_block_size is None:
        raise StartupError(
            "per-tensor FP8 is not supported: config.json's quantization_config has no weight_block_size"
        )
    skipped = sorted({*(settings.modules_to_not_convert or []), *(settings.ignored_layers or [])})
    is_skipped = listed(skipped)
    return Scheme.of(BlockFp8(*settings.weight_block_size), lambda name: not is_skipped(name), skipped)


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
        return 2 * (tokens + 3) * len(matrices[0].columns) + 3 * leading_shape(matrices)[-1] * dtype.itemsize

    def _read(self, values: Tensor, tensors: Tensors, matrix: Matrix, rows: range, dtype: torch.dtype) -> Tensor:
        """Fills `values`, and returns the scales of the blocks that cover them."""

        def fill(tensor: Tensor, generator: torch.Generator) -> None:
            random_bits(tensor, generator).bitwise_and_(0xBF)

        shape = (matrix.outputs, matrix.inputs)
        stored = Stored(f"{matrix.name}.weight", shape, _E4M3, fill, [rows], matrix.columns, matrix.experts)
        values.copy_(tensors.read(stored))
        typical = matrix.dummy_std / _DUMMY_RMS
        # Despite its name, this is what the values are multiplied by.
        scales = Stored(
            f"{matrix.name}.weight_scale_inv",
            (-(-matrix.outputs // self.block_outputs), -(-matrix.inputs // self.block_inputs)),
            torch.float32,
            uniform(typical / 2, typical * 1.4),
            [covering(rows, self.block_outputs)],
            covering(matrix.columns, self.block_inputs),
            matrix.experts,
        )
        return tensors.read(scales)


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


def _whole_blocks(part: range, block: int, size: int) -> range:
    blocks = covering(part, block)
    return range(blocks.start * block, min(blocks.stop * block, size))
