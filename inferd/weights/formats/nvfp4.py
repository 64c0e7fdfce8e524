"""compressed-tensors' NVFP4: 4-bit floats, an E4M3 scale for every 16 inputs, and a divisor for the whole matrix.

It runs weight-only, so the checkpoint's scales for activations are not read.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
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
from inferd.weights.formats.scheme import Scheme
from inferd.weights.formats.settings import matcher, parse, require
from inferd.weights.tensors import Stored, Tensors, uniform
from inferd_kernels.matmul import Nvfp4
from inferd_kernels.matmul.weights import NVFP4_GROUP

_FORMAT = "nvfp4-pack-quantized"
_DUMMY_RMS = 2.93 * 2.32  # Of uniform codes, times that of the scales from `_random_scales`.


class _Weights(msgspec.Struct):
    num_bits: int
    type: str
    group_size: int | None = None
    strategy: str | None = None
    symmetric: bool = True
    actorder: str | bool | None = None


class _Group(msgspec.Struct):
    targets: list[str]
    weights: _Weights
    format: str | None = None
    output_activations: Any = None


class _Settings(msgspec.Struct):
    format: str
    config_groups: dict[str, Any] = {}
    ignore: list[str] | None = None
    quantization_status: str = "compressed"
    kv_cache_scheme: Any = None
    sparsity_config: Any = None
    transform_config: Any = None


def scheme(config: dict[str, Any]) -> Scheme:
    settings = parse(config, _Settings)
    require(settings, "format", (_FORMAT,), "compressed-tensors other than NVFP4")
    require(settings, "quantization_status", ("compressed",), "NVFP4 that is not stored compressed")
    require(settings, "kv_cache_scheme", (None,), "a KV cache with calibrated scales")
    require(settings, "sparsity_config", (None, {}), "sparsity")
    require(settings, "transform_config", (None, {}), "NVFP4 with transformed weights")
    groups = [parse(group, _Group) for group in settings.config_groups.values()]
    if not groups:
        raise StartupError("config.json's quantization_config has no config_groups")
    for group in groups:
        require(group, "format", (None, _FORMAT), "a mix of NVFP4 and another format")
        require(group, "output_activations", (None,), "quantising a layer's output")
        for field, value in {
            "num_bits": 4,
            "type": "float",
            "group_size": NVFP4_GROUP,
            "strategy": "tensor_group",
        }.items():
            require(group.weights, field, (value,), "compressed-tensors other than NVFP4")
        require(group.weights, "symmetric", (True,), "asymmetric NVFP4")
        # "weight" and "static" order only the calibration, and store the columns where they were.
        require(group.weights, "actorder", (None, False, "weight", "static"), "NVFP4 with activation order (act-order)")
    targets, ignored = sorted({target for group in groups for target in group.targets}), sorted(settings.ignore or [])
    is_target, is_ignored = _named(targets), _named(ignored)
    return Scheme.of(PackedNvfp4(), lambda name: is_target(name) and not is_ignored(name), [targets, ignored])


def _named(entries: list[str]) -> Callable[[str], bool]:
    """compressed-tensors' rule: an entry is a module's whole name, its class, or a pattern after "re:"."""
    return matcher("" if e == "Linear" else e[3:] if e.startswith("re:") else re.escape(e) + "$" for e in entries)


def _random_scales(tensor: Tensor, generator: torch.Generator) -> None:
    random_bits(tensor, generator).bitwise_and_(15).add_(0x38)  # 1 to 3.75.


@dataclass(frozen=True)
class PackedNvfp4(PackedFormat[Nvfp4]):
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
        stored = tensors.read(Stored(f"{name}.weight_packed", shape, torch.uint8, random_bits, [rows], pairs, experts))
        for batch in batches(stored):
            weight.values[batch][..., at, :] = repack(stored[batch], columns.start % 2, len(columns))

        shape, groups = (matrix.outputs, matrix.inputs // NVFP4_GROUP), covering(columns, NVFP4_GROUP)
        scales = tensors.read(
            Stored(f"{name}.weight_scale", shape, weight.scales.dtype, _random_scales, [rows], groups, experts)
        )
        as_bytes = split_blocks(scales.view(torch.uint8), -1, columns, NVFP4_GROUP, weight.group)
        weight.scales.view(torch.uint8)[..., at, :] = as_bytes

        typical = _DUMMY_RMS / matrix.dummy_std
        fill = uniform(typical * 0.8, typical * 1.25)
        divisor = tensors.read(Stored(f"{name}.weight_global_scale", (1,), torch.float32, fill, experts=experts))
        weight.output_scales[..., at, :] = 1 / divisor[..., None]
