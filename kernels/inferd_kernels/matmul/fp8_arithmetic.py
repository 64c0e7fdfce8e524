"""FP8 arithmetic: activations are rounded to E4M3, with one scale for each row and group of 128."""

from functools import cache

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from inferd_kernels.matmul.layout import FP8_GROUP
from inferd_kernels.matmul.weights import FP8_MAX, Fp8

_ROWS = 32
_CUBLAS_MULTIPLE = 4  # Of the rows, and of the weight's scales in a row.


@triton.jit(do_not_specialize=["row_count", "out_rows", "scale_row_stride", "scale_group_stride"])
def _round_kernel(
    x: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    row_count: int,
    out_rows: int,
    x_stride: int,
    out_stride: int,
    scale_row_stride: int,
    scale_group_stride: int,
    ROWS: tl.constexpr,
    GROUP: tl.constexpr,
    LARGEST: tl.constexpr,
) -> None:
    groups = out_stride // GROUP
    group = tl.program_id(0) % groups
    rows = (tl.program_id(0) // groups * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    columns = (group * GROUP + tl.arange(0, GROUP))[None, :]
    values = tl.load(x + rows[:, None] * x_stride + columns, rows[:, None] < row_count, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-20) / LARGEST
    tl.store(out + rows[:, None] * out_stride + columns, values * (1 / scale)[:, None], rows[:, None] < out_rows)
    tl.store(scales + rows * scale_row_stride + group * scale_group_stride, scale, rows < out_rows)


def round_to_fp8(x: Tensor, for_cublas: bool = False) -> tuple[Tensor, Tensor]:
    """The values and their scales `[rows, groups]`. cuBLAS wants the rows padded and the scales column by column."""
    rows, groups = x.shape[0], x.shape[1] // FP8_GROUP
    if for_cublas:
        rows += -rows % _CUBLAS_MULTIPLE
        scales = torch.empty(groups, rows, dtype=torch.float32, device=x.device).T
    else:
        scales = torch.empty(rows, groups, dtype=torch.float32, device=x.device)
    out = torch.empty(rows, x.shape[1], dtype=torch.float8_e4m3fn, device=x.device)
    _round_kernel[(-(-rows // _ROWS) * groups,)](
        x, out, scales, x.shape[0], rows, x.stride(0), x.shape[1], *scales.stride(), _ROWS, FP8_GROUP, FP8_MAX
    )
    return out, scales


@cache
def _cublas_has_block_scales(device: torch.device) -> bool:
    version = tuple(int(part) for part in (torch.version.cuda or "0").split("."))
    return torch.cuda.get_device_capability(device) == (9, 0) and version >= (12, 9)


def suits_cublas(weight: Fp8) -> bool:
    whole_blocks = weight.block_outputs == FP8_GROUP and weight.outputs % FP8_GROUP == 0
    return whole_blocks and _cublas_has_block_scales(weight.values.device)


def cublas_linear(x: Tensor, weight: Fp8) -> Tensor:
    rounded, x_scales = round_to_fp8(x, for_cublas=True)
    missing = -weight.scales.shape[1] % _CUBLAS_MULTIPLE
    scales = F.pad(weight.scales, (0, missing)) if missing else weight.scales
    by_group, by_block = F.ScalingType.BlockWise1x128, F.ScalingType.BlockWise128x128
    out = F.scaled_mm(rounded, weight.values.T, x_scales, by_group, scales.T, by_block, output_dtype=x.dtype)
    return out[: x.shape[0]]
