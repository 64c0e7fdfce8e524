"""Integers of 4 or 8 bits, with a scale and perhaps a zero point for each output and group of inputs.

All three layouts fill int32 words from the low bits up. They differ in the axis that they pack, and in the order.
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
    nibbles,
    random_bits,
    split_blocks,
)
from inferd.weights.tensors import Fill, Stored, Tensors, uniform
from inferd_kernels.matmul import AsymmetricInt4, Int4, Int8
from inferd_kernels.matmul.weights import pack_codes

_AWQ_NIBBLE_OF_OUTPUT = [0, 4, 1, 5, 2, 6, 3, 7]
_DUMMY_RMS = {4: 4.6, 8: 73.9}  # Of uniform codes less the middle one.


@dataclass(frozen=True)
class IntegerFormat(PackedFormat[Int4 | Int8]):
    bits: int
    group_size: int
    """-1 for one group of all inputs."""
    symmetric: bool
    """Every zero point is the middle code: 8, or 128."""

    transposed: ClassVar[bool] = True
    """Whether the stored tensors are [inputs, outputs]."""
    codes_name: ClassVar[str] = "qweight"
    scales_name: ClassVar[str] = "scales"
    zeros_name: ClassVar[str] = "qzeros"

    def __post_init__(self) -> None:
        if self.group_size == 0:
            raise StartupError("config.json's quantization_config has group_size=0; it must be positive, or -1")
        if self.bits == 8 and not self.symmetric:
            raise StartupError(
                "config.json's quantization_config has asymmetric 8-bit integers, which are not supported"
            )

    def allocate(self, matrices: Sequence[Matrix], dtype: torch.dtype, device: torch.device) -> Int4 | Int8:
        for matrix in matrices:
            if self.transposed and (matrix.inputs % self._per_word or matrix.outputs % self._per_word):
                raise StartupError(
                    f"GPTQ and AWQ need sizes that are multiples of {self._per_word}, "
                    f"and {matrix.name} is {matrix.outputs} x {matrix.inputs}"
                )
        shape, columns = leading_shape(matrices), matrices[0].columns
        group = common_block(self._group(matrices[0]), columns)
        scales = torch.empty(*shape, len(columns) // group, dtype=dtype, device=device)
        if self.bits == 8:
            return Int8(torch.empty(*shape, len(columns), dtype=torch.int8, device=device), scales, group)
        if self.symmetric:
            return Int4(empty_codes(matrices, device), scales, group)
        return AsymmetricInt4(empty_codes(matrices, device), scales, group, torch.empty_like(scales, dtype=torch.int8))

    def fill(
        self, weight: Int4 | Int8, at: slice, tensors: Tensors, matrix: Matrix, rows: range, dtype: torch.dtype
    ) -> None:
        middle, words = 1 << (self.bits - 1), self._code_words(tensors, matrix, rows)
        for batch in batches(words):
            codes = self._codes(words[batch], rows, matrix.columns)
            weight.values[batch][..., at, :] = (
                pack_codes(codes) if self.bits == 4 else (codes ^ middle).view(torch.int8)
            )

        group, typical = self._group(matrix), matrix.dummy_std / _DUMMY_RMS[self.bits]
        fill = uniform(typical / 2, typical * 1.4)
        scales = self._read(tensors, matrix, self.scales_name, rows, (1, group), dtype, fill)
        weight.scales[..., at, :] = split_blocks(scales, -1, matrix.columns, group, weight.group)

        if isinstance(weight, AsymmetricInt4):
            offsets = self._zero_points(self._stored_zeros(tensors, matrix, rows)).to(torch.int8) - middle
            weight.offsets[..., at, :] = split_blocks(offsets, -1, matrix.columns, group, weight.group)
        elif self.transposed and tensors.has(f"{matrix.name}.{self.zeros_name}"):
            # Symmetric GPTQ stores the middle less one (AutoGPTQ) or the middle itself (Qwen's releases).
            zeros = self._stored_zeros(tensors, matrix, rows)
            if not ((zeros == middle).all() or (zeros == middle - 1).all()):
                raise StartupError(
                    f"config.json calls {matrix.name} symmetric, but its zero points are not all {middle}"
                )

    def _code_words(self, tensors: Tensors, matrix: Matrix, rows: range) -> Tensor:
        return self._read(tensors, matrix, self.codes_name, rows, (1, self._per_word))

    def _codes(self, words: Tensor, rows: range, columns: range) -> Tensor:
        """From what `_code_words` gave, uint8 [rows, columns]."""
        return self._unpacked(words, columns)

    def _stored_zeros(self, tensors: Tensors, matrix: Matrix, rows: range) -> Tensor:
        """uint8 [rows, groups]. Every layout packs these along the outputs."""
        block = (self._per_word, self._group(matrix))
        return self._unpacked(self._read(tensors, matrix, self.zeros_name, rows, block, fill=_dummy_zeros).mT, rows).mT

    def _zero_points(self, stored: Tensor) -> Tensor:
        return stored

    def _unpacked(self, words: Tensor, part: range) -> Tensor:
        """The numbers in `part`, from the words along the last axis that cover it."""
        as_bytes = words.flatten().view(torch.uint8).view(*words.shape[:-1], -1)
        numbers = self._in_order(nibbles(as_bytes)) if self.bits == 4 else as_bytes
        return numbers.narrow(-1, part.start % self._per_word, len(part))

    def _in_order(self, numbers: Tensor) -> Tensor:
        return numbers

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
        name = f"{matrix.name}.{suffix}"
        stored = tensors.read(Stored(name, shape, dtype, fill, parts[:1], parts[1], matrix.experts))
        return stored.mT if self.transposed else stored

    def _group(self, matrix: Matrix) -> int:
        return matrix.inputs if self.group_size == -1 else self.group_size

    @property
    def _per_word(self) -> int:
        return 32 // self.bits


@dataclass(frozen=True)
class CompressedIntegers(IntegerFormat):
    """compressed-tensors' `pack-quantized`. Its numbers are signed, and are stored plus the middle code."""

    transposed, codes_name, scales_name, zeros_name = False, "weight_packed", "weight_scale", "weight_zero_point"


@dataclass(frozen=True)
class GptqIntegers(IntegerFormat):
    stores_less_one: bool
    """Asymmetric zero points are stored less one, modulo 16, in the format's first version."""

    def _code_words(self, tensors: Tensors, matrix: Matrix, rows: range) -> Tensor:
        if tensors.has(name := f"{matrix.name}.g_idx"):
            order = tensors.read(Stored(name, (matrix.inputs,), torch.int32, random_bits, experts=matrix.experts))
            if not (order == torch.arange(matrix.inputs, device=order.device) // self._group(matrix)).all():
                raise StartupError(f"GPTQ with activation order (act-order) is not supported: {name} is permuted")
        return super()._code_words(tensors, matrix, rows)

    def _zero_points(self, stored: Tensor) -> Tensor:
        return (stored + self.stores_less_one) & 15


@dataclass(frozen=True)
class AwqIntegers(IntegerFormat):
    """AutoAWQ's GEMM layout, in which the codes too are packed along the outputs, the even ones first."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.bits != 4:
            raise StartupError(f"config.json's quantization_config has {self.bits}-bit AWQ, which is not supported")

    def _code_words(self, tensors: Tensors, matrix: Matrix, rows: range) -> Tensor:
        return self._read(tensors, matrix, self.codes_name, rows, (self._per_word, 1))

    def _codes(self, words: Tensor, rows: range, columns: range) -> Tensor:
        return self._unpacked(words.mT, rows).mT.contiguous()

    def _in_order(self, numbers: Tensor) -> Tensor:
        return numbers.unflatten(-1, (-1, 8))[..., _AWQ_NIBBLE_OF_OUTPUT].flatten(-2)


def _dummy_zeros(tensor: Tensor, generator: torch.Generator) -> None:
    random_bits(tensor, generator).bitwise_and_(0x11).add_(0x77)  # Each nibble is 7 or 8.
