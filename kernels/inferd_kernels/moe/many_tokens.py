"""Experts for many tokens: each expert's pairs of token and slot are gathered into tiles for the tensor cores."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from inferd_kernels.branch import branch_off
from inferd_kernels.card import card_of
from inferd_kernels.matmul import Activation, Weight, gated_linear, linear
from inferd_kernels.matmul.fp8_arithmetic import round_to_fp8
from inferd_kernels.matmul.layout import FEW_ROWS, FP8_GROUP, Layout, Tiling, allows_fp8_arithmetic, describe
from inferd_kernels.matmul.product import block_outputs, store_block, tile_product
from inferd_kernels.matmul.tilings import fitted, tile_words
from inferd_kernels.moe.block import Experts
from inferd_kernels.moe.routing import route
from inferd_kernels.overlap import follow_previous_kernel, overlaps

_FEW_FOR_EACH_EXPERT = 256
"""Up to so many tokens, an expert's pairs fit the narrowest tile and reading the weights is all the cost."""
_SHORT_ROW = 1024
"""Over so few inputs, the FP8 tensor cores' own sums are about as exact as bfloat16."""
_SUM_COLUMNS = 1024


@triton.jit(do_not_specialize=["token_count"])
def _grouped_kernel(
    x: tl.tensor,
    x_scales: tl.tensor,
    out: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    weight: tl.tuple,
    token_count: int,
    LAYOUT: tl.constexpr,
    TILING: tl.constexpr,
    EXPERTS: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    ACTIVATION: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    follow_previous_kernel(PDL)
    blocks: tl.constexpr = triton.cdiv(LAYOUT.outputs, TILING.outputs)
    block, tile = tl.program_id(0) % blocks, tl.program_id(0) // blocks

    # Tiles are numbered expert by expert. The grid has the most that any routing needs, and the rest end here.
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    ends = tl.cumsum(tl.cdiv(tl.load(counts + experts, experts < EXPERTS, 0), TILING.rows))
    expert = tl.sum((ends <= tile).to(tl.int32))
    if expert >= EXPERTS:
        return
    places = (tile - tl.max(tl.where(ends <= tile, ends, 0))) * TILING.rows + tl.arange(0, TILING.rows)
    live = places < tl.load(counts + expert)
    pairs = tl.load(members + expert * token_count + places, live, 0).to(tl.int64)

    rows = pairs // PAIRS_PER_ROW
    outputs = block_outputs(block, LAYOUT, TILING.outputs, ACTIVATION is not None)
    row_scales = None if x_scales is None else x_scales + rows
    total = tile_product(x + rows * LAYOUT.inputs, row_scales, live, weight, expert, outputs, LAYOUT, TILING, 0)
    width: tl.constexpr = LAYOUT.outputs if ACTIVATION is None else LAYOUT.outputs // 2
    store_block(out + pairs * width, live, total, block, LAYOUT, ACTIVATION)


@triton.jit
def _sum_kernel(
    products: tl.tensor,
    shared: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    follow_previous_kernel(PDL)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < WIDTH
    shares += token * (TOP_K + 1)
    total = tl.zeros((COLUMNS,), tl.float32)
    for slot in tl.static_range(TOP_K):
        total += tl.load(shares + slot) * tl.load(products + (token * TOP_K + slot) * WIDTH + columns, inside)
    if shared is not None:
        total += tl.load(shares + TOP_K) * tl.load(shared + token * WIDTH + columns, inside)
    tl.store(out + token * WIDTH + columns, total, inside)


def _tiling(layout: Layout, tokens: int, large_fp8_tiles: bool) -> Tiling:
    if tokens <= _FEW_FOR_EACH_EXPERT:
        return Tiling(8 if tokens <= 64 else 16, 64, tile_words(layout, 128), 4, 3)
    if large_fp8_tiles:
        if tokens > 4096 and layout.inputs <= _SHORT_ROW:
            return Tiling(128, 128, FP8_GROUP, 4, 3, one_accumulator=True)
        return Tiling(32 if tokens <= 512 else 64, 128, FP8_GROUP, 4, 4)
    if tokens <= 2048 or layout.kind == "fp8":
        return Tiling(64, 64, tile_words(layout, 64), 4, 3)
    return Tiling(128, 128, tile_words(layout, 64), 8, 3)


def _grouped(
    x: Tensor, stack: Weight, activation: Activation | None, members: Tensor, counts: Tensor, top_k: int
) -> Tensor:
    """One row for each pair. `x` has a row for each token, or for each pair."""
    weight, layout = describe(stack)
    count, tokens = members.shape
    pairs = tokens * top_k
    fp8 = tokens > FEW_ROWS and allows_fp8_arithmetic(x, layout)
    tiling = _tiling(layout, tokens, fp8 and card_of(x.device).has_large_fp8_tiles)
    tiling = fitted(tiling, layout, x.dtype, x.device, fp8)
    out = x.new_empty(pairs, layout.outputs // (2 if activation else 1))
    x, x_scales = round_to_fp8(x) if fp8 else (x, None)
    tiles = min(pairs, count + pairs // tiling.rows)
    pdl = overlaps(x.device)
    _grouped_kernel[(tiles * -(-layout.outputs // tiling.outputs),)](
        x, x_scales, out, counts, members, weight, tokens, layout, tiling, count, pairs // x.shape[0], activation, pdl,
        num_warps=tiling.warps, num_stages=tiling.stages, launch_pdl=pdl,
    )  # fmt: skip
    return out


def mixture(x: Tensor, logits: Tensor, experts: Experts) -> Tensor:
    tokens, width = x.shape
    shared = None
    if mlp := experts.shared:
        # Its small products are bound by latency. None of the routed experts' is split, so they share no counters.
        shared = branch_off(lambda: linear(gated_linear(x, mlp.gate_up, experts.activation), mlp.down), x.device)
    counts = torch.zeros(experts.count, dtype=torch.int32, device=x.device)
    members = torch.empty(experts.count, tokens, dtype=torch.int32, device=x.device)
    _, shares = route(logits, experts, counts, members)
    hidden = _grouped(x, experts.routed.gate_up, experts.activation, members, counts, experts.top_k)
    products = _grouped(hidden, experts.routed.down, None, members, counts, experts.top_k)
    out = torch.empty_like(x)
    pdl = overlaps(x.device)
    _sum_kernel[tokens, -(-width // _SUM_COLUMNS)](
        products, shared and shared(), shares, out, width, experts.top_k, _SUM_COLUMNS, pdl, launch_pdl=pdl
    )
    return out
