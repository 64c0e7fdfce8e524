"""NVFP4: 4-bit floats, an E4M3 scale for every 16 inputs, and a float32 one for the whole matrix.

It runs weight-only, so the checkpoint's scales for activations are not read.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from inferd.errors import StartupError
from inferd.weights.formats.base import Matrix
from inferd.weights.formats.packed import (
    PackedFormat,
    batches,
    common_block,
    covering,
    empty_codes,
    leading_shape,
    random_bits,
    repack,
    split_blocks,
)
from inferd.weights.tensors import Stored, Tensors, uniform
from inferd_kernels.matmul import Nvfp4
from inferd_kernels.matmul.weights import NVFP4_GROUP

_DUMMY_RMS = 2.93 * 2.32  # Of uniform codes, times that of the scales from `_random_scales`.


def _random_scales(tensor: Tensor, generator: torch.Generator) -> None:
    random_bits(tensor, generator).bitwise_and_(15).add_(0x38)  # 1 to 3.75.


@dataclass(frozen=True)
class PackedNvfp4(PackedFormat[Nvfp4]):
    """As compressed-tensors stores it."""

    codes_name: ClassVar[str] = "weight_packed"

    def allocate(self, matrices: Sequence[Matrix], dtype: torch.dtype, device: torch.device) -> Nvfp4:
        first, shape = matrices[0], leading_shape(matrices)
        if first.inputs % NVFP4_GROUP:
            raise StartupError(f"NVFP4 needs a multiple of {NVFP4_GROUP} inputs, and {first.name} has {first.inputs}")
        group = common_block(NVFP4_GROUP, first.columns)
        scales = torch.empty(*shape, len(first.columns) // group, dtype=torch.float8_e4m3fn, device=device)
        output_scales = torch.empty(*shape, 1, dtype=torch.float32, device=device)
        return Nvfp4(empty_codes(matrices, device), scales, group, output_scales)

    def fill(self, weight: Nvfp4, at: slice, tensors: Tensors, matrix: Matrix, rows: range, dtype: torch.dtype) -> None:
        name, columns, experts = matrix.name, matrix.columns, matrix.experts
        shape, pairs = (matrix.outputs, matrix.inputs // 2), covering(columns, 2)
        stored = tensors.read(
            Stored(f"{name}.{self.codes_name}", shape, torch.uint8, random_bits, [rows], pairs, experts)
        )
        for batch in batches(stored):
            weight.values[batch][..., at, :] = repack(stored[batch], columns.start % 2, len(columns))

        shape, groups = (matrix.outputs, matrix.inputs // NVFP4_GROUP), covering(columns, NVFP4_GROUP)
        scales = tensors.read(
            Stored(f"{name}.weight_scale", shape, weight.scales.dtype, _random_scales, [rows], groups, experts)
        )
        as_bytes = split_blocks(scales.view(torch.uint8), -1, columns, NVFP4_GROUP, weight.group)
        weight.scales.view(torch.uint8)[..., at, :] = as_bytes

        weight.output_scales[..., at, :] = self._matrix_scale(tensors, matrix)[..., None]

    def _matrix_scale(self, tensors: Tensors, matrix: Matrix) -> Tensor:
        return 1 / _read_number(tensors, matrix, "weight_global_scale", _DUMMY_RMS / matrix.dummy_std)


@dataclass(frozen=True)
class ModelOptNvfp4(PackedNvfp4):
    """The same codes under other names, with a factor for the matrix where compressed-tensors has a divisor."""

    codes_name = "weight"

    def _matrix_scale(self, tensors: Tensors, matrix: Matrix) -> Tensor:
        return _read_number(tensors, matrix, "weight_scale_2", matrix.dummy_std / _DUMMY_RMS)


def _read_number(tensors: Tensors, matrix: Matrix, suffix: str, typical: float) -> Tensor:
    fill = uniform(typical * 0.8, typical * 1.25)
    return tensors.read(Stored(f"{matrix.name}.{suffix}", (1,), torch.float32, fill, experts=matrix.experts))
