"""GPTQ: symmetric 4-bit integers, with one scale for each output and group of inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
import torch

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
from inferd.weights.formats.scheme import Scheme
from inferd.weights.formats.settings import listed, matcher, parse, require
from inferd.weights.tensors import Stored, Tensors, uniform
from inferd_kernels.matmul import Int4

_CODES_PER_WORD = 8
# The zero point 8 in every nibble: as classic GPTQ stores it, less one, and as Qwen's releases do.
_ZEROS_LESS_ONE, _ZEROS = 0x77777777, 0x88888888 - (1 << 32)
_DUMMY_RMS = 4.6  # Of uniform codes less 8.


class _Settings(msgspec.Struct):
    bits: int
    group_size: Annotated[int, msgspec.Meta(ge=-1, le=1 << 24)] = 128
    sym: bool = True
    desc_act: bool = False
    lm_head: bool = False
    checkpoint_format: str = "gptq"
    format: str = "gptq"
    is_marlin_format: bool = False
    pack_dtype: str = "int32"
    rotation: Any = None
    adapter: Any = None
    dynamic: dict[str, dict[str, Any] | bool | None] | None = None
    modules_to_not_convert: list[str] | None = None
    modules_in_block_to_quantize: list[list[str]] | None = None


def scheme(config: dict[str, Any]) -> Scheme:
    settings = parse(config, _Settings)
    require(settings, "bits", (4,), f"{settings.bits}-bit GPTQ")
    if settings.group_size == 0:
        raise StartupError("config.json's quantization_config has group_size=0; it must be positive, or -1")
    require(settings, "sym", (True,), "asymmetric GPTQ")
    require(settings, "desc_act", (False,), "GPTQ with activation order (act-order)")
    require(settings, "lm_head", (False,), "a quantised lm_head")
    for field in ("checkpoint_format", "format"):
        require(settings, field, ("gptq", "gptq_v2"), "GPTQ repacked for another kernel")
    require(settings, "is_marlin_format", (False,), "GPTQ repacked for Marlin")
    require(settings, "pack_dtype", ("int32",), "GPTQ packed into other words than int32")
    require(settings, "rotation", (None,), "GPTQ with rotated weights")
    require(settings, "adapter", (None,), "GPTQ with an adapter")

    # Of the `dynamic` patterns the first that matches decides, and one that starts with "-:" leaves a module dense.
    rules = []
    for pattern, overrides in (settings.dynamic or {}).items():
        for field, value in overrides.items() if isinstance(overrides, dict) else ():
            if field in _Settings.__struct_fields__ and value != getattr(settings, field):
                raise StartupError(f"GPTQ with another {field} for some modules is not supported: see {pattern!r:.200}")
        rules.append((matcher([pattern.removeprefix("-:").removeprefix("+:")]), not pattern.startswith("-:")))
    is_skipped = listed(settings.modules_to_not_convert or [])
    only = tuple(name for names in settings.modules_in_block_to_quantize or [] for name in names)

    def chooses(name: str) -> bool:
        if is_skipped(name) or (only and not name.endswith(only)):
            return False
        return next((quantised for matches, quantised in rules if matches(name)), True)

    choice = [list(settings.dynamic or {}), settings.modules_to_not_convert or [], only]
    return Scheme.of(GptqInt4(settings.group_size), chooses, choice)


@dataclass(frozen=True)
class GptqInt4(PackedFormat[Int4]):
    """The checkpoint's tensors are [inputs, outputs], the transpose of every other format's."""

    group_size: int
    """-1 for one group of all inputs."""

    def allocate(self, matrices: Sequence[Matrix], dtype: torch.dtype, device: torch.device) -> Int4:
        for matrix in matrices:
            if matrix.inputs % _CODES_PER_WORD or matrix.outputs % _CODES_PER_WORD:
                size = f"{matrix.outputs} x {matrix.inputs}"
                raise StartupError(f"GPTQ needs sizes that are multiples of 8, and {matrix.name} is {size}")
        columns = matrices[0].columns
        group = common_block(self._group(matrices[0]), columns)
        scales = torch.empty(*leading_shape(matrices), len(columns) // group, dtype=dtype, device=device)
        return Int4(empty_codes(matrices, device), scales, group)

    def fill(self, weight: Int4, at: slice, tensors: Tensors, matrix: Matrix, rows: range, dtype: torch.dtype) -> None:
        self._check_symmetric_and_in_order(tensors, matrix)
        columns, group = matrix.columns, self._group(matrix)
        shape, words = (matrix.inputs // _CODES_PER_WORD, matrix.outputs), covering(columns, _CODES_PER_WORD)
        stored = tensors.read(
            Stored(f"{matrix.name}.qweight", shape, torch.int32, random_bits, [words], rows, matrix.experts)
        )
        for batch in batches(stored):
            by_output = stored[batch].mT.flatten().view(torch.uint8).view(*stored[batch].mT.shape[:-1], -1)
            weight.values[batch][..., at, :] = repack(by_output, columns.start % _CODES_PER_WORD, len(columns))

        typical = matrix.dummy_std / _DUMMY_RMS
        shape, fill = (-(-matrix.inputs // group), matrix.outputs), uniform(typical / 2, typical * 1.4)
        groups = [covering(columns, group)]
        scales = tensors.read(Stored(f"{matrix.name}.scales", shape, dtype, fill, groups, rows, matrix.experts))
        weight.scales[..., at, :] = split_blocks(scales.mT, -1, columns, group, weight.group)

    def _group(self, matrix: Matrix) -> int:
        return matrix.inputs if self.group_size == -1 else self.group_size

    def _check_symmetric_and_in_order(self, tensors: Tensors, matrix: Matrix) -> None:
        """The kernels use neither `qzeros` nor `g_idx`, so a checkpoint that needs them must not load."""
        group = self._group(matrix)
        in_order = torch.arange(matrix.inputs, dtype=torch.int32, device=tensors.device) // group
        shape = (-(-matrix.inputs // group), matrix.outputs // _CODES_PER_WORD)
        zeros = tensors.read(
            Stored(
                f"{matrix.name}.qzeros",
                shape,
                torch.int32,
                lambda tensor, _: tensor.fill_(_ZEROS),
                experts=matrix.experts,
            )
        )
        order = tensors.read(
            Stored(
                f"{matrix.name}.g_idx",
                (matrix.inputs,),
                torch.int32,
                lambda tensor, _: tensor.copy_(in_order),
                experts=matrix.experts,
            )
        )
        if zeros.is_meta:
            return
        if not ((zeros == _ZEROS) | (zeros == _ZEROS_LESS_ONE)).all():
            raise StartupError(f"asymmetric GPTQ is not supported: {matrix.name}.qzeros has zero points other than 8")
        if not (order == in_order).all():
            raise StartupError(
                f"GPTQ with activation order (act-order) is not supported: {matrix.name}.g_idx is permuted"
            )
