"""A large 4-bit integer matrix times a few rows of bfloat16, in Gluon, which lets a program's warps split the inputs.

A program has 16 outputs, and each of its warps takes every n-th span of their inputs. So there are thousands of short
programs that need no partial sums in memory. Tensors are `[warp, outputs or inputs, inputs or rows]`, and two
neighbouring numbers travel as one int32 until the tensor cores take them.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from inferd_kernels.card import card_of
from inferd_kernels.matmul.layout import Layout, describe
from inferd_kernels.matmul.plain import Activation
from inferd_kernels.matmul.product import activate
from inferd_kernels.matmul.weights import Weight
from inferd_kernels.overlap import fetch_into_l2, follow_previous_kernel, overlaps

MOST_ROWS, MOST_WIDE_ROWS = 4, 8
"""Every program reads all rows, which soon costs what was gained, above all where the outputs are few."""
_OUTPUTS, _SPAN = gl.constexpr(16), gl.constexpr(256)
_LESS_136 = gl.constexpr(0xC308C308 - (1 << 32))
"""-136 twice, in bfloat16. Its last bit is worth 1, so adding an offset to the bits subtracts it from the number."""
_start_copy = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared  # Triton renamed it.


@gluon.jit
def _along(AXIS: gl.constexpr, COUNT: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    if AXIS == 0:
        index = gl.arange(0, COUNT, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))[:, None, None]
    elif AXIS == 1:
        index = gl.arange(0, COUNT, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :, None]
    else:
        index = gl.arange(0, COUNT, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, None, :]
    return index


@gluon.jit
def _outputs(MATRIX: gl.constexpr, ACTIVATION: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """With an activation, 8 of the gate and their 8 of up."""
    index = _along(1, _OUTPUTS, LAYOUT)
    if ACTIVATION is None:
        outputs = gl.program_id(0) * _OUTPUTS + index
    else:
        outputs = gl.program_id(0) * 8 + index % 8 + index // 8 * (MATRIX.outputs // 2)
    return outputs


@gluon.jit
def _spans(step: int, SPANS: gl.constexpr, WARPS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """Each warp's in this step. Past the end they repeat the last."""
    spans = step * WARPS + _along(0, WARPS, LAYOUT)
    return gl.minimum(spans, SPANS - 1) if SPANS % WARPS else spans


@gluon.jit
def _decode(words: gl.tensor, less: gl.tensor) -> gl.tensor:
    """The lowest nibble of each half of a word, as in `decode_int4`."""
    return gl.inline_asm_elementwise(
        """{
        .reg .b32 code, one;
        mov.b32 one, 0x3f803f80;
        lop3.b32 code, $1, 0x000f000f, 0x43004300, 0xea;
        fma.rn.bf16x2 $0, code, one, $2;
        }""",
        "=r,r,r",
        [words, less],
        gl.int32,
        is_pure=True,
        pack=1,
    )


@gluon.jit
def _operand(pairs: gl.tensor, SIDE: gl.constexpr, SUMS: gl.constexpr) -> gl.tensor:
    """16 pairs of inputs as 32 numbers. No register moves."""
    halves = gl.inline_asm_elementwise("mov.b32 {$0, $1}, $2;", "=h,=h,r", [pairs], (gl.bfloat16, gl.bfloat16), True, 1)
    both = gl.join(halves[0], halves[1])
    if SIDE == 0:
        values = gl.reshape(both, (pairs.shape[0], pairs.shape[1], 32))
    else:
        values = gl.reshape(gl.permute(both, (0, 1, 3, 2)), (pairs.shape[0], 32, pairs.shape[2]))
    return gl.convert_layout(values, gl.DotOperandLayout(SIDE, SUMS, 8), assert_trivial=True)


@gluon.jit(do_not_specialize=["row_count"])
def _few_rows_int4_kernel(
    x: gl.tensor,
    out: gl.tensor,
    words: gl.tensor,
    scales: gl.tensor,
    offsets: gl.tensor,
    row_count: int,
    x_stride: int,
    MATRIX: gl.constexpr,
    WARPS: gl.constexpr,
    ACTIVATION: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    SPANS: gl.constexpr = MATRIX.inputs // _SPAN
    STEPS: gl.constexpr = (SPANS + WARPS - 1) // WARPS
    GROUPS: gl.constexpr = _SPAN // MATRIX.block_inputs
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    LEFT: gl.constexpr = gl.DotOperandLayout(0, SUMS, 4)
    RIGHT: gl.constexpr = gl.DotOperandLayout(1, SUMS, 4)
    LINES: gl.constexpr = gl.BlockedLayout([1, 1, 4], [1, 4, 8], [WARPS, 1, 1], [2, 1, 0])

    ring = gl.allocate_shared_memory(gl.int32, [2, WARPS, _OUTPUTS, 32], gl.SwizzledSharedLayout(16, 1, 2, [2, 1, 0]))
    words += _outputs(MATRIX, ACTIVATION, LINES) * (SPANS * 32) + _along(2, 32, LINES)
    _start_copy(ring.index(0), words + _spans(0, SPANS, WARPS, LINES) * 32)
    async_copy.commit_group()
    scales += _outputs(MATRIX, ACTIVATION, SUMS) * (SPANS * GROUPS)
    offsets += _outputs(MATRIX, ACTIVATION, LEFT) * (SPANS * GROUPS)
    sectors = (_along(0, WARPS, SUMS) * 8 + _along(2, 8, SUMS)) * 16
    fetch_into_l2(scales + gl.minimum(sectors, SPANS * GROUPS - 1))
    follow_previous_kernel(PDL)

    x += gl.minimum(_along(2, 8, RIGHT), row_count - 1) * x_stride + _along(1, 16, RIGHT)
    total = gl.zeros([WARPS, _OUTPUTS, 8], gl.float32, SUMS)
    for step in range(STEPS):
        following = words + _spans(step + 1, SPANS, WARPS, LINES) * 32
        _start_copy(ring.index((step + 1) % 2), following, step + 1 < STEPS)
        async_copy.commit_group()
        # Ahead of the wait these loads run together. After it, ptxas would put each before its first use.
        inputs: gl.tuple = ()
        factors: gl.tuple = ()
        less: gl.tuple = ()
        for piece in gl.static_range(8):
            inputs += (gl.load(x + _spans(step, SPANS, WARPS, RIGHT) * 128 + piece * 16),)
        for group in gl.static_range(GROUPS):
            factors += (gl.load(scales + _spans(step, SPANS, WARPS, SUMS) * GROUPS + group),)
            offset = gl.zeros([1, 1, 1], gl.int8, LEFT)
            if MATRIX.kind == "asymmetric int4":
                offset = gl.load(offsets + _spans(step, SPANS, WARPS, LEFT) * GROUPS + group)
            less += (offset.to(gl.int32) * 0x10001 + _LESS_136,)
        async_copy.wait_group(1)
        halves = gl.reshape(ring.index(step % 2).load(LEFT), (WARPS, _OUTPUTS, 2, 16))
        halves = gl.split(gl.permute(halves, (0, 1, 3, 2)))
        for group in gl.static_range(GROUPS):
            sums = gl.zeros([WARPS, _OUTPUTS, 8], gl.float32, SUMS)
            for piece in gl.static_range(group * 8 // GROUPS, (group + 1) * 8 // GROUPS):
                half = gl.convert_layout(halves[piece % 2], LEFT, assert_trivial=True)
                decoded = _decode(half >> (piece // 2 * 4), less[group])
                sums = mma_v2(_operand(decoded, 0, SUMS), _operand(inputs[piece], 1, SUMS), sums)
            factor = factors[group].to(gl.float32)
            if SPANS % WARPS:
                factor = gl.where(step * WARPS + _along(0, WARPS, SUMS) < SPANS, factor, 0.0)
            total += sums * factor
    async_copy.wait_group(0)

    result = gl.sum(total, 0)
    if ACTIVATION is not None:
        gate, up = gl.split(gl.permute(gl.reshape(result, (2, 8, 8)), (1, 2, 0)))
        result = activate(gate, ACTIVATION) * up
    count: gl.constexpr = result.shape[0]
    columns = gl.program_id(0) * count + gl.arange(0, count, gl.SliceLayout(1, result.type.layout))[:, None]
    rows = gl.arange(0, 8, gl.SliceLayout(0, result.type.layout))[None, :]
    gl.store(out + rows * (MATRIX.outputs // _OUTPUTS * count) + columns, result, rows < row_count)


def suits(x: Tensor, layout: Layout) -> bool:
    """With fewer outputs there would be too few programs, and with smaller groups too few would fit at a time."""
    card = card_of(x.device)
    return (
        len(x) <= (MOST_WIDE_ROWS if _is_wide(layout, card.multiprocessors) else MOST_ROWS)
        and layout.kind.endswith("int4")
        and layout.span == _SPAN.value
        and layout.block_inputs == 128
        and layout.outputs >= 4096
        and layout.outputs % _OUTPUTS.value == 0
        and x.dtype == torch.bfloat16
        and x.stride(0) % 2 == x.storage_offset() % 2 == 0
        and card.splits_four_bit_rows_by_warp
    )


def _is_wide(layout: Layout, multiprocessors: int) -> bool:
    return layout.outputs // _OUTPUTS.value >= 6 * multiprocessors


def _warps_for(layout: Layout, multiprocessors: int) -> int:
    if _is_wide(layout, multiprocessors):
        return 2
    return 8 if layout.inputs >= 32 * _SPAN.value else 4


def launch(x: Tensor, weight: Weight, activation: Activation | None) -> Tensor:
    (words, scales, offsets), layout = describe(weight)
    out = x.new_empty(len(x), layout.outputs // (2 if activation else 1))
    pairs, pdl, warps = x.view(torch.int32), overlaps(x.device), _warps_for(layout, card_of(x.device).multiprocessors)
    registers = 80 if warps == 8 else None  # So that three programs fit a multiprocessor.
    _few_rows_int4_kernel[(layout.outputs // _OUTPUTS.value,)](
        pairs, out, words.view(torch.int32), scales, offsets, len(x), pairs.stride(0), layout, warps, activation, pdl,
        num_warps=warps, maxnreg=registers, launch_pdl=pdl,
    )  # fmt: skip
    return out
