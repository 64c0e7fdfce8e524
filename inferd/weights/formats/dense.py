"""Unquantised matrices."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from inferd.weights.formats.base import Matrix
from inferd.weights.formats.packed import leading_shape
from inferd.weights.tensors import Stored, Tensors, normal
from inferd_kernels.matmul import Dense
from inferd_kernels.matmul.layout import FEW_ROWS, NARROW_OUTPUTS, partial_sums_bytes


def read_dense(tensors: Tensors, matrix: Matrix, dtype: torch.dtype, out: torch.Tensor | None = None) -> torch.Tensor:
    name, shape = f"{matrix.name}.weight", (matrix.outputs, matrix.inputs)
    fill = normal(matrix.dummy_std)
    return tensors.read(Stored(name, shape, dtype, fill, matrix.rows, matrix.columns, matrix.experts), out)


@dataclass(frozen=True)
class DenseFormat:
    def load(self, tensors: Tensors, matrices: Sequence[Matrix], dtype: torch.dtype) -> Dense:
        if len(matrices) == 1:
            return Dense(read_dense(tensors, matrices[0], dtype))
        fused = torch.empty(*leading_shape(matrices), len(matrices[0].columns), dtype=dtype, device=tensors.device)
        for matrix, part in zip(matrices, fused.split([m.local_outputs for m in matrices], dim=-2), strict=True):
            read_dense(tensors, matrix, dtype, part)
        return Dense(fused)

    def size_bytes(self, matrices: Sequence[Matrix], dtype: torch.dtype) -> int:
        return dtype.itemsize * sum(max(1, m.experts) * m.local_outputs * len(m.columns) for m in matrices)

    def scratch_bytes(self, matrices: Sequence[Matrix], dtype: torch.dtype, tokens: int) -> int:
        outputs = leading_shape(matrices)[-1]
        return partial_sums_bytes(min(tokens, FEW_ROWS), outputs) if outputs < NARROW_OUTPUTS else 0
