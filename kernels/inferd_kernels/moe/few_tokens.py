"""Experts for a few tokens, in three launches: routing, every gate and up, then every down with the weighted sum.

So few tokens seldom share an expert, so each pair of token and expert is a matrix-vector product of its own. Cut
into thin slices, even one token's products fill the card.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from inferd_kernels.matmul.layout import Layout, Tiling, describe
from inferd_kernels.matmul.product import block_outputs, prefetch, store_block, vector_product
from inferd_kernels.matmul.tilings import vector_words
from inferd_kernels.moe.block import Experts
from inferd_kernels.moe.routing import route
from inferd_kernels.overlap import follow_previous_kernel, overlaps

MAX_TOKENS = 1


@triton.jit
def _gated_block(
    x: tl.tensor,
    out: tl.tensor,
    weight: tl.tuple,
    expert: tl.tensor,
    block: tl.tensor,
    LAYOUT: tl.constexpr,
    TILING: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    outputs = block_outputs(block, LAYOUT, TILING.outputs, True)
    total = vector_product(x + tl.zeros_like(outputs), weight, expert, outputs, LAYOUT, TILING.words)
    only_row = tl.arange(0, 1)
    store_block(out + only_row, only_row == 0, total[:, None], block, LAYOUT, ACTIVATION)


@triton.jit
def _gate_up_kernel(
    x: tl.tensor,
    chosen: tl.tensor,
    hidden: tl.tensor,
    shared_hidden: tl.tensor,
    weight: tl.tuple,
    shared: tl.tuple,
    LAYOUT: tl.constexpr,
    TILING: tl.constexpr,
    SHARED: tl.constexpr,
    SHARED_TILING: tl.constexpr,
    TOP_K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    block, token = tl.program_id(0), tl.program_id(1)
    shared_blocks: tl.constexpr = 0 if SHARED is None else triton.cdiv(SHARED.outputs, SHARED_TILING.outputs)
    if PDL:
        if SHARED is not None:  # noqa: SIM102 (the first is decided at compile time)
            if block < shared_blocks:
                outputs = block_outputs(block, SHARED, SHARED_TILING.outputs, True)
                prefetch(shared, 0, outputs, SHARED, SHARED_TILING.prefetch_bytes)
        # In this order the routing has ended when the down kernel starts, so that it can prefetch its experts.
        gdc_wait()
        gdc_launch_dependents()
    x += token * LAYOUT.inputs
    if block >= shared_blocks:
        blocks: tl.constexpr = triton.cdiv(LAYOUT.outputs, TILING.outputs)
        pair = token * TOP_K + (block - shared_blocks) // blocks
        row = hidden + pair * (LAYOUT.outputs // 2)
        expert = tl.load(chosen + pair)
        _gated_block(x, row, weight, expert, (block - shared_blocks) % blocks, LAYOUT, TILING, ACTIVATION)
    elif SHARED is not None:
        shared_row = shared_hidden + token * (SHARED.outputs // 2)
        _gated_block(x, shared_row, shared, 0, block, SHARED, SHARED_TILING, ACTIVATION)


@triton.jit
def _down_kernel(
    hidden: tl.tensor,
    shared_hidden: tl.tensor,
    chosen: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    weight: tl.tuple,
    shared: tl.tuple,
    LAYOUT: tl.constexpr,
    TILING: tl.constexpr,
    SHARED: tl.constexpr,
    SHARED_TILING: tl.constexpr,
    TOP_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    # A program takes the same few outputs of all of a token's experts, and so can sum them itself.
    block, token = tl.program_id(0), tl.program_id(1)
    slot_count: tl.constexpr = triton.next_power_of_2(TOP_K)
    index = tl.arange(0, slot_count * TILING.outputs)
    slots = index // TILING.outputs
    pairs = token * TOP_K + tl.minimum(slots, TOP_K - 1)
    experts = tl.load(chosen + pairs, cache_modifier=".cg")  # Before the wait, L1 may be stale.
    outputs = tl.minimum(block * TILING.outputs + index % TILING.outputs, LAYOUT.outputs - 1)
    columns = block_outputs(block, LAYOUT, TILING.outputs, False)
    shares += token * (TOP_K + 1)
    factors = tl.load(shares + slots, slots < TOP_K, 0.0, cache_modifier=".cg")
    shared_factor = tl.load(shares + TOP_K, cache_modifier=".cg")
    if PDL:
        prefetch(weight, experts, outputs, LAYOUT, TILING.prefetch_bytes)
        if SHARED is not None:
            prefetch(shared, 0, columns, SHARED, SHARED_TILING.prefetch_bytes)
    follow_previous_kernel(PDL)

    products = vector_product(hidden + pairs * LAYOUT.inputs, weight, experts, outputs, LAYOUT, TILING.words)
    total = tl.sum(tl.reshape(products * factors, (slot_count, TILING.outputs)), 0)
    if SHARED is not None:
        row = shared_hidden + token * SHARED.inputs + tl.zeros_like(columns)
        total += shared_factor * vector_product(row, shared, 0, columns, SHARED, SHARED_TILING.words)
    only_row = tl.arange(0, 1)
    store_block(out + token * LAYOUT.outputs + only_row, only_row == 0, total[:, None], block, LAYOUT, None)


def _gate_up_tiling(layout: Layout) -> Tiling:
    return Tiling(1, 8, vector_words(layout, 256 if layout.span else 1024), 4, 1, 2048)


def _down_tiling(layout: Layout) -> Tiling:
    words = vector_words(layout, 256 if layout.span else 512)
    return Tiling(1, 2, words, 4, 1, 512)


def mixture(x: Tensor, logits: Tensor, experts: Experts) -> Tensor:
    tokens, routed, shared = x.shape[0], experts.routed, experts.shared
    chosen, shares = route(logits, experts)
    hidden = x.new_empty(tokens * experts.top_k, routed.down.inputs)
    shared_hidden = x.new_empty(tokens, shared.down.inputs) if shared else None
    out = torch.empty_like(x)
    pdl = overlaps(x.device)

    weight, layout = describe(routed.gate_up)
    shared_weight, shared_layout = describe(shared.gate_up) if shared else (None, None)
    tiling, shared_tiling = _gate_up_tiling(layout), _gate_up_tiling(shared_layout or layout)
    blocks = experts.top_k * -(-layout.outputs // tiling.outputs)
    blocks += -(-shared_layout.outputs // shared_tiling.outputs) if shared_layout else 0
    _gate_up_kernel[blocks, tokens](
        x, chosen, hidden, shared_hidden, weight, shared_weight, layout, tiling, shared_layout, shared_tiling,
        experts.top_k, experts.activation, pdl, num_warps=tiling.warps, launch_pdl=pdl,
    )  # fmt: skip

    weight, layout = describe(routed.down)
    shared_weight, shared_layout = describe(shared.down) if shared else (None, None)
    tiling, shared_tiling = _down_tiling(layout), _down_tiling(shared_layout or layout)
    _down_kernel[-(-layout.outputs // tiling.outputs), tokens](
        hidden, shared_hidden, chosen, shares, out, weight, shared_weight, layout, tiling, shared_layout, shared_tiling,
        experts.top_k, pdl, num_warps=tiling.warps, launch_pdl=pdl,
    )  # fmt: skip
    return out
