"""Device functions that multiply some outputs of a weight, in any format, with activations.

The dense and the expert kernels are both built on these. `weight` and `LAYOUT` are what `layout.describe` returns.
`outputs` are indices into one matrix, all in range, and `expert` says which matrix of a stack (0 for a single one).
"""

import math

import triton
import triton.language as tl

from inferd_kernels.matmul.decode import decode_e2m1, decode_e4m3, decode_int4
from inferd_kernels.overlap import fetch_into_l2

_LEAST_SCALE = tl.constexpr(1e-20)
"""Stands in for a smaller scale where sums are divided by it. Weights so small add nothing either way."""


@triton.constexpr_function
def _gcd(first: int, second: int, third: int = 0) -> int:
    return math.gcd(first, second, third)


@triton.jit
def _locate(weight: tl.tuple, expert: tl.tensor, outputs: tl.tensor, LAYOUT: tl.constexpr) -> tl.tuple:
    """Pointers to each output's first word, its first scale, and its first offset or its output scale."""
    scale_rows: tl.constexpr = (LAYOUT.outputs + LAYOUT.block_outputs - 1) // LAYOUT.block_outputs
    scale_columns: tl.constexpr = (LAYOUT.inputs + LAYOUT.block_inputs - 1) // LAYOUT.block_inputs
    row = (expert * LAYOUT.outputs + outputs).to(tl.int64)
    scale_row = (expert * scale_rows + outputs // LAYOUT.block_outputs).to(tl.int64)
    extra = scale_row * scale_columns if LAYOUT.kind == "asymmetric int4" else row
    return weight[0] + row * LAYOUT.words, weight[1] + scale_row * scale_columns, weight[2] + extra


@triton.jit
def _load(pointers: tl.tensor, index: tl.tensor, END: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """Zero where `index` is past `END`, which a loop in whole steps never is."""
    return tl.load(pointers) if END % STEP == 0 else tl.load(pointers, index < END, 0)


@triton.jit
def _scales(scales: tl.tensor, inputs: tl.tensor, LAYOUT: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    loaded = tl.load(scales + tl.minimum(inputs, LAYOUT.inputs - 1) // LAYOUT.block_inputs)
    return decode_e4m3(loaded, tl.float16).to(DTYPE) if LAYOUT.kind == "nvfp4" else loaded.to(DTYPE)


@triton.jit
def _decode(words: tl.tensor, QUARTER: tl.constexpr, LAYOUT: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    if LAYOUT.kind == "fp8":
        values = decode_e4m3(words, DTYPE)
    elif LAYOUT.kind == "int4" or LAYOUT.kind == "asymmetric int4":
        values = decode_int4(words, QUARTER, DTYPE)
    elif LAYOUT.kind == "nvfp4":
        values = decode_e2m1(words, QUARTER, DTYPE)
    elif LAYOUT.kind == "int8":
        values = words.to(DTYPE)
    else:
        values = words
    return values


@triton.jit
def prefetch(
    weight: tl.tuple, expert: tl.tensor, outputs: tl.tensor, LAYOUT: tl.constexpr, BYTES: tl.constexpr, first: int = 0
) -> None:
    """Asks L2 for these outputs' weights, from word `first` on."""
    if BYTES > 0:
        values, _, _ = _locate(weight, expert, outputs, LAYOUT)
        line_words: tl.constexpr = 1024 // values.dtype.element_ty.primitive_bitwidth
        words = tl.minimum(first + tl.arange(0, BYTES // 128) * line_words, LAYOUT.words - 1)
        fetch_into_l2(values[:, None] + words[None, :])


@triton.jit
def vector_product(
    x: tl.tensor, weight: tl.tuple, expert: tl.tensor, outputs: tl.tensor, LAYOUT: tl.constexpr, WORDS: tl.constexpr
) -> tl.tensor:
    """One float32 sum for each output. `x` points to an input vector for each, so they need not be the same."""
    values, scales, extra = _locate(weight, expert, outputs, LAYOUT)
    dtype: tl.constexpr = x.dtype.element_ty
    # A run is what one thread loads at once: 16 bytes, unless fewer share a scale.
    run: tl.constexpr = _gcd(128 // values.dtype.element_ty.primitive_bitwidth, LAYOUT.block_inputs)
    quarter_words: tl.constexpr = LAYOUT.span // 4
    whole: tl.constexpr = LAYOUT.words % WORDS == 0 and (LAYOUT.span == 0 or LAYOUT.inputs % LAYOUT.span == 0)
    in_run = tl.arange(0, run)[None, None, :]
    total = tl.zeros((WORDS // run, outputs.shape[0]), tl.float32)
    for start in range(0, LAYOUT.words, WORDS):
        runs = start + tl.arange(0, WORDS // run)[:, None, None] * run
        words = _load(values[None, :, None] + runs + in_run, runs + in_run, LAYOUT.words, WORDS)
        for quarter in tl.static_range(4 if LAYOUT.span else 1):
            first = runs
            if LAYOUT.span:
                first = runs // quarter_words * LAYOUT.span + quarter * quarter_words + runs % quarter_words
                first = tl.multiple_of(first, (run, run, run))
            pointers = x[None, :, None] + first + in_run
            inputs = tl.load(pointers) if whole else tl.load(pointers, first + in_run < LAYOUT.inputs, 0)
            decoded = _decode(words, quarter, LAYOUT, dtype)
            if LAYOUT.kind == "asymmetric int4":
                decoded -= _scales(extra[None, :, None], first, LAYOUT, dtype)
            sums = tl.sum(decoded.to(tl.float32) * inputs.to(tl.float32), 2)
            if LAYOUT.kind != "dense":
                sums *= _scales(scales[None, :], tl.reshape(first, (WORDS // run, 1)), LAYOUT, tl.float32)
            total += sums
    result = tl.sum(total, 0)
    if LAYOUT.kind == "nvfp4":
        result *= tl.load(extra)
    return result


@triton.jit
def _beside(values: tl.tensor, scales: tl.tensor, first: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """The scales, or the offsets, of `values [outputs, width]`, which begin at input `first`."""
    count: tl.constexpr = values.shape[0]
    width: tl.constexpr = values.shape[1]
    run: tl.constexpr = _gcd(width, LAYOUT.block_inputs)
    dtype: tl.constexpr = tl.float32 if LAYOUT.kind == "fp8" else values.dtype
    if run == width:
        factors = _scales(scales, first, LAYOUT, dtype)[:, None]
    else:
        factors = _scales(scales[:, None], first + tl.arange(0, width // run)[None, :] * run, LAYOUT, dtype)
        factors = tl.reshape(tl.broadcast_to(factors[:, :, None], (count, width // run, run)), (count, width))
    return factors


@triton.jit
def first_word(split: tl.tensor, LAYOUT: tl.constexpr, TILING: tl.constexpr) -> tl.tensor:
    """Of a split's run of each output's words. The runs are whole steps of the loop, and differ by at most one."""
    steps: tl.constexpr = (LAYOUT.words + TILING.words - 1) // TILING.words
    return split * steps // TILING.splits * TILING.words


@triton.jit
def tile_product(
    x: tl.tensor,
    x_scales: tl.tensor,
    live: tl.tensor,
    weight: tl.tuple,
    expert: tl.tensor,
    outputs: tl.tensor,
    LAYOUT: tl.constexpr,
    TILING: tl.constexpr,
    split: tl.tensor,
) -> tl.tensor:
    """float32 `[outputs, rows]`, over one split's inputs. Rows of `x` that are not `live` count as zero.

    `x` points to each row. `x_scales` is None, or points to each row's scale when `x` is FP8. The weight is the dot's
    left operand, since only that one may come from registers on Hopper, and the right one may be as narrow as 8 rows.
    """
    values, scales, extra = _locate(weight, expert, outputs, LAYOUT)
    dtype: tl.constexpr = x.dtype.element_ty
    if dtype.is_fp8():  # The tensor cores then read the weights from shared memory.
        values = values.to(tl.pointer_type(dtype), bitcast=True)
    WORDS: tl.constexpr = TILING.words
    # Where one scale covers a whole product, a narrow tile has fewer sums to scale than weights.
    one_scale: tl.constexpr = LAYOUT.kind != "dense" and LAYOUT.block_inputs % WORDS == 0
    scales_sums: tl.constexpr = one_scale and (LAYOUT.kind == "fp8" or TILING.rows <= 32)
    in_step = tl.arange(0, WORDS)
    total = tl.zeros((outputs.shape[0], x.shape[0]), tl.float32)
    unit = tl.full((outputs.shape[0],), 1.0, tl.float32)
    for start in range(first_word(split, LAYOUT, TILING), first_word(split + 1, LAYOUT, TILING), WORDS):
        start = tl.multiple_of(start, WORDS)
        words = _load(values[:, None] + (start + in_step)[None, :], (start + in_step)[None, :], LAYOUT.words, WORDS)
        for quarter in tl.static_range(4 if LAYOUT.span else 1):
            first = 4 * start + quarter * WORDS if LAYOUT.span else start
            mask = live[None, :]
            if LAYOUT.inputs % (LAYOUT.span if LAYOUT.span else WORDS):
                mask &= (first + in_step < LAYOUT.inputs)[:, None]
            inputs = tl.load(x[None, :] + (first + in_step)[:, None], mask, 0.0)
            decoded = words if dtype.is_fp8() else _decode(words, quarter, LAYOUT, dtype)
            if LAYOUT.kind == "asymmetric int4":
                decoded -= _beside(decoded, extra, first, LAYOUT)
            if LAYOUT.kind == "dense":
                total = tl.dot(decoded, inputs, total, input_precision="ieee")
            elif TILING.one_accumulator:  # The sums are kept in units of the latest scale.
                scale = _scales(scales, first, LAYOUT, tl.float32)
                scale = tl.where(tl.abs(scale) < _LEAST_SCALE, _LEAST_SCALE, scale)
                total, unit = tl.dot(decoded, inputs, total * (unit / scale)[:, None]), scale
            elif scales_sums:
                factors = _scales(scales, first, LAYOUT, tl.float32)[:, None]
                total += tl.dot(decoded, inputs, input_precision="ieee") * factors
            else:
                decoded = (decoded * _beside(decoded, scales, first, LAYOUT)).to(decoded.dtype)
                total = tl.dot(decoded, inputs, total, input_precision="ieee")
                if TILING.awaits_products:  # Triton waits for a product before anything else may read its result.
                    total = tl.inline_asm_elementwise("", "=f,0", [total], dtype=tl.float32, is_pure=False, pack=1)
    if TILING.one_accumulator:
        total *= unit[:, None]
    if LAYOUT.kind == "nvfp4":
        total *= tl.load(extra)[:, None]
    if x_scales is not None:
        total *= tl.load(x_scales, live, 0.0)[None, :]
    return total


@triton.jit
def block_outputs(block: tl.tensor, LAYOUT: tl.constexpr, COUNT: tl.constexpr, GATED: tl.constexpr) -> tl.tensor:
    """The `COUNT` outputs that a program multiplies. Past the end they repeat the last.

    With a gate, runs of 8 gate and 8 up outputs alternate, which puts each pair into one thread's registers.
    """
    index = tl.arange(0, COUNT)
    if GATED:
        run: tl.constexpr = _gcd(8, COUNT // 2)
        column = block * (COUNT // 2) + index // (2 * run) * run + index % run
        outputs = tl.minimum(column, LAYOUT.outputs // 2 - 1) + index // run % 2 * (LAYOUT.outputs // 2)
    else:
        outputs = tl.minimum(block * COUNT + index, LAYOUT.outputs - 1)
    return outputs


@triton.jit
def activate(gate: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    # Both are x * sigmoid(f(x)); GELU's 0.5 * (1 + tanh(u)) is sigmoid(2u).
    inner = gate if ACTIVATION == "silu" else 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)
    return gate * tl.sigmoid(inner)


@triton.jit
def store_block(
    out: tl.tensor, live: tl.tensor, total: tl.tensor, block: tl.tensor, LAYOUT: tl.constexpr, ACTIVATION: tl.constexpr
) -> None:
    """Writes `total [block_outputs, rows]` to the rows that `out` points to, gated if there is an activation."""
    if ACTIVATION is not None:
        count: tl.constexpr = total.shape[0] // 2
        rows: tl.constexpr = total.shape[1]
        run: tl.constexpr = _gcd(8, count)
        gate, up = tl.split(tl.permute(tl.reshape(total, (count // run, 2, run, rows)), (0, 2, 3, 1)))
        total = tl.reshape(activate(gate, ACTIVATION) * up, (count, rows))
    width: tl.constexpr = LAYOUT.outputs if ACTIVATION is None else LAYOUT.outputs // 2
    columns = block * total.shape[0] + tl.arange(0, total.shape[0])
    tl.store(out[None, :] + columns[:, None], total, live[None, :] & (columns < width)[:, None])
