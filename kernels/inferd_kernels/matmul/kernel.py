"""The Triton matmul for every weight format."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from inferd_kernels.card import card_of
from inferd_kernels.fused import gated_activation
from inferd_kernels.matmul import few_rows_int4, large_gated
from inferd_kernels.matmul.fp8_arithmetic import cublas_linear, round_to_fp8, suits_cublas
from inferd_kernels.matmul.layout import FEW_ROWS, Tiling, allows_fp8_arithmetic, describe
from inferd_kernels.matmul.plain import Activation
from inferd_kernels.matmul.product import block_outputs, first_word, prefetch, store_block, tile_product, vector_product
from inferd_kernels.matmul.tilings import leaves_the_card_idle, linear_tiling
from inferd_kernels.matmul.weights import Dense, Fp8, Weight
from inferd_kernels.overlap import follow_previous_kernel, overlaps

_MOST_SPLIT_TILES = 1 << 12


@triton.jit
def _sum_of_splits(total: tl.tensor, partials: tl.tensor, arrivals: tl.tensor, SPLITS: tl.constexpr) -> tl.tuple:
    """Whether this program is the last of its tile's to finish, and if so the sum, which is taken in a fixed order."""
    count: tl.constexpr = total.shape[0] * total.shape[1]
    cells = tl.arange(0, total.shape[0])[:, None] * total.shape[1] + tl.arange(0, total.shape[1])[None, :]
    partials += tl.program_id(0) * (SPLITS * count)
    tl.store(partials + tl.program_id(1) * count + cells, total)
    tl.debug_barrier()
    is_last = tl.atomic_add(arrivals + tl.program_id(0), 1, sem="acq_rel") == SPLITS - 1
    if is_last:
        tl.store(arrivals + tl.program_id(0), 0)
        total = tl.zeros_like(total)
        for split in tl.static_range(SPLITS):
            total += tl.load(partials + split * count + cells, cache_modifier=".cg")
    return is_last, total


@triton.jit(do_not_specialize=["row_count"])
def _linear_kernel(
    x: tl.tensor,
    x_scales: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    weight: tl.tuple,
    row_count: int,
    x_stride: int,
    LAYOUT: tl.constexpr,
    TILING: tl.constexpr,
    ACTIVATION: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    # Programs that run together cover a patch of 16 row tiles, so that both operands are reused from L2.
    blocks: tl.constexpr = (LAYOUT.outputs + TILING.outputs - 1) // TILING.outputs
    block, tile = tl.program_id(0), 0
    if TILING.rows > 64:
        patch, in_patch = block // (16 * blocks), block % (16 * blocks)
        height = tl.minimum(tl.cdiv(row_count, TILING.rows) - 16 * patch, 16)
        block, tile = in_patch // height, 16 * patch + in_patch % height
    elif TILING.rows > 1:
        block, tile = block % blocks, block // blocks
    outputs = block_outputs(block, LAYOUT, TILING.outputs, ACTIVATION is not None)
    splits: tl.constexpr = TILING.splits
    split = tl.program_id(1) if splits > 1 else 0
    if PDL:
        prefetch(weight, 0, outputs, LAYOUT, TILING.prefetch_bytes, first_word(split, LAYOUT, TILING))
    follow_previous_kernel(PDL)

    rows = (tile * TILING.rows + tl.arange(0, TILING.rows)).to(tl.int64)
    live = rows < row_count
    if TILING.rows == 1:
        total = vector_product(x + tl.zeros_like(outputs), weight, 0, outputs, LAYOUT, TILING.words)[:, None]
    else:
        row_scales = None if x_scales is None else x_scales + rows
        total = tile_product(x + rows * x_stride, row_scales, live, weight, 0, outputs, LAYOUT, TILING, split)
    if splits > 1:
        is_last, total = _sum_of_splits(total, partials, arrivals, splits)
        live &= is_last
    width: tl.constexpr = LAYOUT.outputs if ACTIVATION is None else LAYOUT.outputs // 2
    store_block(out + rows * width, live, total, block, LAYOUT, ACTIVATION)


@cache
def _arrivals(device: torch.device) -> Tensor:
    """A counter for each tile of a split product, which leaves them all at zero. One stream at a time may use them."""
    return torch.zeros(_MOST_SPLIT_TILES, dtype=torch.int32, device=device)


def launch(x: Tensor, weight: Weight, activation: Activation | None, tiling: Tiling, fp8: bool = False) -> Tensor:
    tensors, layout = describe(weight)
    rows = x.shape[0]
    out = torch.empty(rows, layout.outputs // (2 if activation else 1), dtype=x.dtype, device=x.device)
    programs = -(-layout.outputs // tiling.outputs) * -(-rows // tiling.rows)
    x, x_scales = round_to_fp8(x) if fp8 else (x, None)
    partials = arrivals = None
    if tiling.splits > 1:
        assert programs <= _MOST_SPLIT_TILES
        partials = out.new_empty(programs * tiling.splits * tiling.outputs * tiling.rows, dtype=torch.float32)
        arrivals = _arrivals(x.device)
    pdl = overlaps(x.device)
    _linear_kernel[programs, tiling.splits](
        x, x_scales, out, partials, arrivals, tensors, rows, x.stride(0), layout, tiling, activation, pdl,
        num_warps=tiling.warps, num_stages=tiling.stages, launch_pdl=pdl,
    )  # fmt: skip
    return out


def product(x: Tensor, weight: Weight, activation: Activation | None) -> Tensor:
    """Gives each product to cuBLAS or to one of our kernels, whichever is fastest."""
    if activation and isinstance(weight, Dense) and large_gated.suits(x, weight.values):
        return large_gated.launch(x, weight.values, activation, card_of(x.device).multiprocessors)
    layout = describe(weight)[1]
    if few_rows_int4.suits(x, layout):
        return few_rows_int4.launch(x, weight, activation)
    many_rows = x.shape[0] > FEW_ROWS
    fp8 = many_rows and allows_fp8_arithmetic(x, layout)
    # cuBLAS is slow when the output's rows are not aligned, as with a router of 257.
    if isinstance(weight, Dense) and (x.dtype == torch.float32 or (many_rows and layout.outputs % 8 == 0)):
        out = torch.nn.functional.linear(x, weight.values)
    elif (
        fp8 and isinstance(weight, Fp8) and suits_cublas(weight) and not leaves_the_card_idle(layout, len(x), x.device)
    ):
        out = cublas_linear(x, weight)
    else:
        tiling = linear_tiling(layout, x.shape[0], x.dtype, x.device, fp8, gated=activation is not None)
        return launch(x, weight, activation, tiling, fp8)
    return gated_activation(out, activation) if activation else out
