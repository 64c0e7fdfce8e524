"""4-bit integers, with a scale and perhaps a zero point for each output and group of inputs, in three layouts.

All three keep eight numbers in an int32. They differ in the axis along which they pack, and in the order.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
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
    nibbles,
    random_bits,
    repack,
    split_blocks,
)
from inferd.weights.tensors import Fill, Stored, Tensors, uniform
from inferd_kernels.matmul import AsymmetricInt4, Int4
from inferd_kernels.matmul.weights import INT4_ZERO, pack_codes

_WORD = 8
_AWQ_NIBBLE_OF_OUTPUT = [0, 4, 1, 5, 2, 6, 3, 7]
_DUMMY_RMS = 4.6  # Of uniform codes less 8.


@dataclass(frozen=True)
class Int4Format(PackedFormat[Int4]):
    group_size: int
    """-1 for one group of all inputs."""
    symmetric: bool = field(default=True, repr=False)
    """Every zero point is 8. The repr is in stored cache keys, so a scheme adds this to its description itself."""

    transposed: ClassVar[bool]
    """Whether the stored tensors are [inputs, outputs]."""
    scales_name: ClassVar[str]
    zeros_name: ClassVar[str]

    def __post_init__(self) -> None:
        if self.group_size == 0:
            raise StartupError("config.json's quantization_config has group_size=0; it must be positive, or -1")

    def allocate(self, matrices: Sequence[Matrix], dtype: torch.dtype, device: torch.device) -> Int4:
        for matrix in matrices:
            if self.transposed and (matrix.inputs % _WORD or matrix.outputs % _WORD):
                size = f"{matrix.outputs} x {matrix.inputs}"
                raise StartupError(f"GPTQ and AWQ need sizes that are multiples of 8, and {matrix.name} is {size}")
        columns = matrices[0].columns
        group = common_block(self._group(matrices[0]), columns)
        codes = empty_codes(matrices, device)
        scales = torch.empty(*leading_shape(matrices), len(columns) // group, dtype=dtype, device=device)
        if self.symmetric:
            return Int4(codes, scales, group)
        return AsymmetricInt4(codes, scales, group, torch.empty_like(scales, dtype=torch.int8))

    def fill(self, weight: Int4, at: slice, tensors: Tensors, matrix: Matrix, rows: range, dtype: torch.dtype) -> None:
        self._fill_codes(weight.values[..., at, :], tensors, matrix, rows)
        group, typical = self._group(matrix), matrix.dummy_std / _DUMMY_RMS
        fill = uniform(typical / 2, typical * 1.4)
        scales = self._read(tensors, matrix, self.scales_name, rows, (1, group), dtype, fill)
        weight.scales[..., at, :] = split_blocks(scales, -1, matrix.columns, group, weight.group)

        if isinstance(weight, AsymmetricInt4):
            offsets = self._zero_points(tensors, matrix, rows).to(torch.int8) - INT4_ZERO
            weight.offsets[..., at, :] = split_blocks(offsets, -1, matrix.columns, group, weight.group)
        elif self.transposed and tensors.has(f"{matrix.name}.{self.zeros_name}"):
            # Symmetric GPTQ has 8 less one, as AutoGPTQ stores it, or 8 itself, as Qwen's releases do.
            zeros = self._by_output(self._zero_words(tensors, matrix, rows), rows)
            if not ((zeros == INT4_ZERO) | (zeros == INT4_ZERO - 1)).all():
                raise StartupError(f"config.json calls {matrix.name} symmetric, but its zero points are not all 8")

    @abstractmethod
    def _fill_codes(self, target: Tensor, tensors: Tensors, matrix: Matrix, rows: range) -> None:
        """Fills `target` with the codes of `rows` and of the matrix's columns, in the kernels' order."""

    def _group(self, matrix: Matrix) -> int:
        return matrix.inputs if self.group_size == -1 else self.group_size

    def _read(
        self,
        tensors: Tensors,
        matrix: Matrix,
        suffix: str,
        rows: range,
        block: tuple[int, int],
        dtype: torch.dtype = torch.int32,
        fill: Fill = random_bits,
    ) -> Tensor:
        """Of a tensor with one element for each `block` of (outputs, inputs), this shard's, as [outputs, inputs]."""
        shape = (-(-matrix.outputs // block[0]), -(-matrix.inputs // block[1]))
        parts = (covering(rows, block[0]), covering(matrix.columns, block[1]))
        if self.transposed:
            shape, parts = shape[::-1], parts[::-1]
        stored = tensors.read(
            Stored(f"{matrix.name}.{suffix}", shape, dtype, fill, parts[:1], parts[1], matrix.experts)
        )
        return stored.mT if self.transposed else stored

    def _fill_from_words_of_inputs(self, target: Tensor, words: Tensor, columns: range) -> None:
        for batch in batches(words):
            target[batch] = repack(_as_bytes(words[batch]), columns.start % _WORD, len(columns))

    def _by_output(self, words: Tensor, rows: range) -> Tensor:
        """From [outputs / 8, any] words that each hold 8 outputs, the numbers of `rows`."""
        return self._in_order(nibbles(_as_bytes(words.mT))).narrow(-1, rows.start % _WORD, len(rows)).mT

    def _in_order(self, numbers: Tensor) -> Tensor:
        return numbers

    def _zero_words(self, tensors: Tensors, matrix: Matrix, rows: range) -> Tensor:
        return self._read(tensors, matrix, self.zeros_name, rows, (_WORD, self._group(matrix)), fill=_sevens_and_eights)

    def _zero_points(self, tensors: Tensors, matrix: Matrix, rows: range) -> Tensor:
        return self._by_output(self._zero_words(tensors, matrix, rows), rows)


@dataclass(frozen=True)
class CompressedInt4(Int4Format):
    """compressed-tensors' `pack-quantized`. Its numbers are signed, and are stored plus 8."""

    transposed, scales_name, zeros_name = False, "weight_scale", "weight_zero_point"

    def _fill_codes(self, target: Tensor, tensors: Tensors, matrix: Matrix, rows: range) -> None:
        words = self._read(tensors, matrix, "weight_packed", rows, (1, _WORD))
        self._fill_from_words_of_inputs(target, words, matrix.columns)


@dataclass(frozen=True)
class GptqInt4(Int4Format):
    stores_less_one: bool = field(default=True, repr=False)
    """Asymmetric zero points are stored less one, modulo 16, in the format's first version."""

    transposed, scales_name, zeros_name = True, "scales", "qzeros"

    def _fill_codes(self, target: Tensor, tensors: Tensors, matrix: Matrix, rows: range) -> None:
        if tensors.has(name := f"{matrix.name}.g_idx"):
            order = tensors.read(Stored(name, (matrix.inputs,), torch.int32, random_bits, experts=matrix.experts))
            if not (order == torch.arange(matrix.inputs, device=order.device) // self._group(matrix)).all():
                raise StartupError(f"GPTQ with activation order (act-order) is not supported: {name} is permuted")
        self._fill_from_words_of_inputs(
            target, self._read(tensors, matrix, "qweight", rows, (1, _WORD)), matrix.columns
        )

    def _zero_points(self, tensors: Tensors, matrix: Matrix, rows: range) -> Tensor:
        return (super()._zero_points(tensors, matrix, rows) + self.stores_less_one) & 15


@dataclass(frozen=True)
class AwqInt4(Int4Format):
    """AutoAWQ's GEMM layout, in which the codes too are packed along the outputs, the even ones first."""

    transposed, scales_name, zeros_name = True, "scales", "qzeros"

    def _fill_codes(self, target: Tensor, tensors: Tensors, matrix: Matrix, rows: range) -> None:
        words = self._read(tensors, matrix, "qweight", rows, (_WORD, 1))
        for batch in batches(words):
            target[batch] = pack_codes(self._by_output(words[batch], rows).contiguous())

    def _in_order(self, numbers: Tensor) -> Tensor:
        return numbers.unflatten(-1, (-1, _WORD))[..., _AWQ_NIBBLE_OF_OUTPUT].flatten(-2)


def _as_bytes(words: Tensor) -> Tensor:
    return words.flatten().view(torch.uint8).view(*words.shape[:-1], -1)


def _sevens_and_eights(tensor: Tensor, generator: torch.Generator) -> None:
    random_bits(tensor, generator).bitwise_and_(0x11).add_(0x77)
