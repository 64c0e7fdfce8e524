"""FP8 arithmetic: activations are rounded to E4M3.

cuBLAS takes a scale for each group of 128 activations. Our kernels take one for each row, applied after their loop.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from inferd_kernels.card import card_of
from inferd_kernels.matmul.layout import FP8_GROUP
from inferd_kernels.matmul.weights import FP8_MAX, Fp8
from inferd_kernels.overlap import follow_previous_kernel, overlaps

_PROGRAM_ELEMENTS = 4096
_CUBLAS_MULTIPLE = 4  # Of the rows, and of the weight's scales in a row.


@triton.jit(do_not_specialize=["row_count", "out_rows"])
def _round_kernel(
    x: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    row_count: int,
    out_rows: int,
    x_stride: int,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    LARGEST: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    follow_previous_kernel(PDL)
    group = tl.program_id(0) % (WIDTH // GROUP)
    rows = (tl.program_id(0) // (WIDTH // GROUP) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    in_group = tl.arange(0, triton.next_power_of_2(GROUP))[None, :]
    columns, inside = group * GROUP + in_group, in_group < GROUP
    values = tl.load(x + rows * x_stride + columns, (rows < row_count) & inside, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 1, keep_dims=True), 1e-20) / LARGEST
    tl.store(out + rows * WIDTH + columns, values * (1 / scale), (rows < out_rows) & inside)
    tl.store(scales + group * out_rows + rows, scale, rows < out_rows)


def round_to_fp8(x: Tensor, group: int | None = None, padding_rows: int = 0) -> tuple[Tensor, Tensor]:
    """The values, and their scales `[groups, rows]`. By default a whole row is one group."""
    rows, width = x.shape[0] + padding_rows, x.shape[1]
    group = group or width
    out = torch.empty(rows, width, dtype=torch.float8_e4m3fn, device=x.device)
    scales = torch.empty(width // group, rows, dtype=torch.float32, device=x.device)
    program_rows = max(1, _PROGRAM_ELEMENTS // triton.next_power_of_2(group))
    pdl = overlaps(x.device)
    _round_kernel[(-(-rows // program_rows) * (width // group),)](
        x, out, scales, x.shape[0], rows, x.stride(0), width, group, program_rows, FP8_MAX, pdl,
        num_warps=4 if group <= _PROGRAM_ELEMENTS else 16, launch_pdl=pdl,
    )  # fmt: skip
    return out, scales


def suits_cublas(weight: Fp8) -> bool:
    whole_blocks = weight.block_outputs == weight.block_inputs == FP8_GROUP and weight.outputs % FP8_GROUP == 0
    return whole_blocks and card_of(weight.values.device).cublas_has_block_scales


def cublas_linear(x: Tensor, weight: Fp8) -> Tensor:
    rounded, x_scales = round_to_fp8(x, FP8_GROUP, -x.shape[0] % _CUBLAS_MULTIPLE)
    missing = -weight.scales.shape[1] % _CUBLAS_MULTIPLE
    scales = F.pad(weight.scales, (0, missing)) if missing else weight.scales
    by_group, by_block = F.ScalingType.BlockWise1x128, F.ScalingType.BlockWise128x128
    out = F.scaled_mm(rounded, weight.values.T, x_scales.T, by_group, scales.T, by_block, output_dtype=x.dtype)
    return out[: x.shape[0]]
