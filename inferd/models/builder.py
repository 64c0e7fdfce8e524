"""How a model gets its weights. The same constructors run without tensors to plan memory from the config alone."""

import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from inferd.errors import StartupError
from inferd.models.shard import Shard
from inferd.weights.formats.base import Matrix, WeightFormat
from inferd.weights.schemes.scheme import Scheme
from inferd.weights.tensors import Fill, Stored, Tensors, normal
from inferd_kernels.matmul import Dense, Weight, linear

# Matmuls, and the kernels that read their results, are much slower when a row of outputs is not aligned.
OUTPUT_ALIGNMENT = 16


def split_outputs(name: str, outputs: int, inputs: int, *rows: range, experts: int = 0) -> Matrix:
    """A matrix of which this rank computes some outputs."""
    return Matrix(name, outputs, inputs, rows, range(inputs), experts)


def split_inputs(name: str, outputs: int, inputs: int, columns: range, experts: int = 0) -> Matrix:
    """A matrix of which this rank has some inputs, so that its product is a partial sum."""
    return Matrix(name, outputs, inputs, (range(outputs),), columns, experts)


def replicated(name: str, outputs: int, inputs: int) -> Matrix:
    """A matrix that every rank holds whole."""
    return split_outputs(name, outputs, inputs, range(outputs))


def exact(matrix: Matrix) -> Matrix:
    """Marks a matrix that stays unquantised unless the checkpoint stores it packed."""
    return replace(matrix, quantizable=False)


def aligned(*matrices: Matrix) -> tuple[Matrix, ...]:
    """Repeats rows of the last matrix until the outputs of all are aligned. The caller ignores those outputs."""
    *others, last = matrices
    padding = -sum(matrix.local_outputs for matrix in matrices) % OUTPUT_ALIGNMENT
    return (*others, replace(last, rows=last.rows + (last.rows[0][:1],) * padding))


def spread(heads: range, width: int, start: int = 0) -> range:
    """The features of some heads."""
    return range(start + heads.start * width, start + heads.stop * width)


class Projections:
    """Matrices that read one input. Neighbours in the same format share a matmul."""

    def __init__(self, runs: list[tuple[Weight, list[int]]]) -> None:
        self._runs = runs

    def joined(self, x: Tensor) -> Tensor:
        if len(self._runs) == 1:
            return linear(x, self._runs[0][0])
        return torch.cat([linear(x, weight) for weight, _ in self._runs], dim=1)

    def separate(self, x: Tensor) -> list[Tensor]:
        return [part for weight, widths in self._runs for part in linear(x, weight).split_with_sizes(widths, 1)]


class Builder:
    """Hands out this rank's weights and counts them. Without `tensors` it hands out empty stand-ins."""

    def __init__(
        self,
        scheme: Scheme,
        shard: Shard,
        dtype: torch.dtype,
        tensors: Tensors | None = None,
        on_loaded: Callable[[int], object] = lambda size_bytes: None,
        scales_kv: bool = False,
    ) -> None:
        self.shard, self.dtype = shard, dtype
        self.device = tensors.device if tensors else torch.device("cpu")
        self._scheme, self._tensors, self._on_loaded = scheme, tensors, on_loaded
        self._scales_kv = scales_kv
        self._products: list[tuple[WeightFormat, Sequence[Matrix]]] = []
        self.size_bytes = 0
        """Of this rank's weights."""
        self.parameters = 0
        """Of the whole model."""

    def tensor(self, stored: Stored) -> Tensor:
        tensor = self._tensors.read(stored) if self._tensors else torch.empty(0)
        self._count(math.prod(stored.local_shape) * stored.dtype.itemsize, math.prod(stored.shape))
        return tensor

    def norm(self, name: str, width: int, offset: float = 0.0, dummy_gain: float = 1.0) -> Tensor:
        """The weight of an RMS norm that multiplies by `weight + offset`."""
        return self.tensor(Stored(f"{name}.weight", (width,), self.dtype, normal(dummy_gain / 10, dummy_gain - offset)))

    def scalar(self, name: str, fill: Fill) -> float:
        """A number that is stored beside the parameters."""
        number = self._tensors.read(Stored(name, (1,), self.dtype, fill)) if self._tensors else None
        return math.nan if number is None or number.is_meta else number.item()

    def kv_scale(self, attention: str, letter: str) -> float:
        """What an FP8 cache divides a layer's keys ("k") or values ("v") by."""
        for name in (f"{attention}.{letter}_proj.{letter}_scale", f"{attention}.{letter}_scale"):
            if self._scales_kv and self._tensors and self._tensors.has(name):
                scale = self._tensors.read(Stored(name, (1,), torch.float32, normal(1))).item()
                if not 0 < scale < math.inf:
                    raise StartupError(f"the tensor {name} is {scale}, which is no scale")
                return scale
        return 1.0

    def weight(self, *matrices: Matrix) -> Weight:
        """One weight with the outputs of all the matrices."""
        form = self._scheme.format_of(matrices[0])
        if any(self._scheme.format_of(matrix) != form for matrix in matrices[1:]):
            names = " and ".join(matrix.name for matrix in matrices)
            raise StartupError(f"{names} are quantised differently, which is not supported")
        size_bytes = form.size_bytes(matrices, self.dtype)
        weight = form.load(self._tensors, matrices, self.dtype) if self._tensors else Dense(torch.empty(0))
        self._products.append((form, matrices))
        self._count(size_bytes, sum(max(1, m.experts) * m.outputs * m.inputs for m in matrices))
        return weight

    def projections(self, *matrices: Matrix) -> Projections:
        runs = [list(run) for _, run in itertools.groupby(matrices, self._scheme.format_of)]
        return Projections([(self.weight(*run), [matrix.local_outputs for matrix in run]) for run in runs])

    def pass_over(self, module: str, copy_of: str | None = None) -> None:
        """See `Tensors.pass_over`. Any other stored tensor that the model does not read stops the load."""
        if self._tensors:
            self._tensors.pass_over(module, copy_of)

    def scratch_bytes(self, tokens: int) -> int:
        """The most that any one matmul allocates beside its input and output."""
        return max(form.scratch_bytes(matrices, self.dtype, tokens) for form, matrices in self._products)

    def mean_product_weights(self) -> float:
        """Of this rank's matmuls, where a stack of experts counts as one expert."""
        return statistics.fmean(
            sum(m.local_outputs * len(m.columns) for m in matrices) for _, matrices in self._products
        )

    def _count(self, size_bytes: int, parameters: int) -> None:
        self.size_bytes += size_bytes
        self.parameters += parameters
        self._on_loaded(size_bytes)
