"""Unquantised matrices."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from inferd.weights.formats.base import Matrix
from inferd.weights.tensors import Stored, Tensors, normal
from inferd_kernels.matmul import Dense


def read_dense(tensors: Tensors, matrix: Matrix, dtype: torch.dtype) -> torch.Tensor:
    name, shape = f"{matrix.name}.weight", (matrix.outputs, matrix.inputs)
    fill = normal(matrix.dummy_std)
    return tensors.read(Stored(name, shape, dtype, fill, matrix.rows, matrix.columns, matrix.experts))


@dataclass(frozen=True)
class DenseFormat:
    def load(self, tensors: Tensors, matrices: Sequence[Matrix], dtype: torch.dtype) -> Dense:
        parts = [read_dense(tensors, matrix, dtype) for matrix in matrices]
        return Dense(torch.cat(parts, dim=-2) if len(parts) > 1 else parts[0])

    def size_bytes(self, matrices: Sequence[Matrix], dtype: torch.dtype) -> int:
        return dtype.itemsize * sum(max(1, m.experts) * m.local_outputs * len(m.columns) for m in matrices)

    def scratch_bytes(self, matrices: Sequence[Matrix], dtype: torch.dtype, tokens: int) -> int:
        return 0
