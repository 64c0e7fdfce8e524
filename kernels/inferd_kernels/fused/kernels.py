"""The fused operations in Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from inferd_kernels.overlap import fetch_into_l2, follow_previous_kernel, overlaps

# A program of a norm takes as many short rows as make up this many elements.
_NORM_ELEMENTS = 2048
_BLOCK = tl.constexpr(1024)


@triton.jit(do_not_specialize=["rows"])
def _norm_kernel(
    x_ptr: tl.tensor,
    first_weight_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    z_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    sum_ptr: tl.tensor,
    rows: int,
    x_token_stride: int,
    x_head_stride: int,
    other_token_stride: int,
    other_head_stride: int,
    eps: float,
    offset: float,
    scale: float,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SIGMOID_GATE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    if PDL and weight_ptr is not None and ROWS == 1 and tl.program_id(0) == 0:
        # All else that a decode step's norm reads is in L2 already.
        fetch_into_l2(weight_ptr + tl.minimum(tl.arange(0, COLUMNS // 32) * 32, WIDTH - 1))
    follow_previous_kernel(PDL)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < WIDTH)
    token, head = row // HEADS, row % HEADS
    other = token * other_token_stride + head * other_head_stride + column
    x = tl.load(x_ptr + token * x_token_stride + head * x_head_stride + column, inside, 0.0).to(tl.float32)
    # Every load comes before the reduction, so that their latencies overlap.
    factor = 1.0
    if weight_ptr is not None:
        factor = tl.load(weight_ptr + column, column < WIDTH, 0.0).to(tl.float32) + offset
    if z_ptr is not None:
        z = tl.load(z_ptr + other, inside, 0.0).to(tl.float32)
        factor = factor * (1.0 if SIGMOID_GATE else z) * tl.sigmoid(z)
    if residual_ptr is not None:
        residual = tl.load(residual_ptr + other, inside, 0.0).to(tl.float32)
        if first_weight_ptr is not None:
            first_weight = tl.load(first_weight_ptr + column, column < WIDTH, 0.0).to(tl.float32)
            x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps) * first_weight
        total = ((x + residual) * scale).to(sum_ptr.dtype.element_ty)
        tl.store(sum_ptr + row * WIDTH + column, total, inside)
        x = total.to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps)
    tl.store(out_ptr + row * WIDTH + column, x * factor, inside)


def _as_heads(x: Tensor) -> Tensor:
    """A view [tokens, width] or [tokens, heads, width] whose last axis is contiguous."""
    if x.dim() not in (2, 3):
        x = x.reshape(-1, x.shape[-1])
    return x if x.stride(-1) == 1 else x.contiguous()


def _norm(
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    offset: float,
    residual: Tensor | None = None,
    total: Tensor | None = None,
    z: Tensor | None = None,
    first_weight: Tensor | None = None,
    scale: float = 1.0,
    sigmoid_gate: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    out = torch.empty_like(x, memory_format=torch.contiguous_format) if out is None else out
    x, pdl = _as_heads(x), overlaps(x.device)
    other = z if z is not None else residual if residual is not None else x
    width = x.shape[-1]
    rows = x.numel() // width
    columns = 1 << (width - 1).bit_length()
    block_rows = max(1, _NORM_ELEMENTS // columns)
    _norm_kernel[(-(-rows // block_rows),)](
        x, first_weight, residual, z, weight, out, total, rows,
        x.stride(0), x.stride(-2), other.stride(0), other.stride(-2), float(eps), float(offset), float(scale),
        x.shape[1] if x.dim() == 3 else 1, width, block_rows, columns, sigmoid_gate, pdl,
        num_warps=8 if columns > _NORM_ELEMENTS else 4, launch_pdl=pdl,
    )  # fmt: skip
    return out


def rms_norm(x: Tensor, weight: Tensor | None, eps: float, offset: float) -> Tensor:
    return _norm(x, weight, eps, offset)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float) -> tuple[Tensor, Tensor]:
    total = torch.empty_like(x, memory_format=torch.contiguous_format)
    return _norm(x, weight, eps, offset, residual=_as_heads(residual), total=total), total


def sandwich_norm(
    x: Tensor, residual: Tensor, post_weight: Tensor, next_weight: Tensor | None, eps: float, scale: float
) -> tuple[Tensor, Tensor]:
    total = torch.empty_like(x, memory_format=torch.contiguous_format)
    return _norm(x, next_weight, eps, 0.0, _as_heads(residual), total, first_weight=post_weight, scale=scale), total


def gated_rms_norm(x: Tensor, z: Tensor, weight: Tensor, eps: float, sigmoid_gate: bool, out: Tensor) -> None:
    _norm(x, weight, eps, 0.0, z=_as_heads(z), sigmoid_gate=sigmoid_gate, out=out)


@triton.jit
def _row_block(WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    blocks: tl.constexpr = (WIDTH + _BLOCK - 1) // _BLOCK
    return (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * _BLOCK + tl.arange(0, _BLOCK)


def _row_blocks(x: Tensor) -> tuple[int]:
    return (x.shape[0] * -(-x.shape[1] // _BLOCK.value),)


@triton.jit
def _activation_kernel(
    gate_ptr: tl.tensor,
    up_ptr: tl.tensor,
    out_ptr: tl.tensor,
    gate_stride: int,
    up_stride: int,
    WIDTH: tl.constexpr,
    GELU: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    follow_previous_kernel(PDL)
    row, column = _row_block(WIDTH)
    gate = tl.load(gate_ptr + row * gate_stride + column, column < WIDTH).to(tl.float32)
    up = tl.load(up_ptr + row * up_stride + column, column < WIDTH).to(tl.float32)
    # (1 + tanh(u)) / 2 is sigmoid(2u), and the constant is 2 * sqrt(2 / pi).
    argument = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate) if GELU else gate
    tl.store(out_ptr + row * WIDTH + column, gate * tl.sigmoid(argument) * up, column < WIDTH)


def activate_and_multiply(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    gate, up, pdl = _as_heads(gate), _as_heads(up), overlaps(gate.device)
    out = gate.new_empty(gate.shape)
    _activation_kernel[_row_blocks(gate)](
        gate, up, out, gate.stride(0), up.stride(0), gate.shape[1], activation != "silu", pdl, launch_pdl=pdl
    )
    return out


@triton.jit
def _soft_cap_kernel(logits_ptr: tl.tensor, stride: int, cap: float, WIDTH: tl.constexpr) -> None:
    row, column = _row_block(WIDTH)
    x = tl.load(logits_ptr + row * stride + column, column < WIDTH).to(tl.float32) / cap
    # Near zero the sigmoid's form loses its digits to the subtraction, and the series has them all.
    series = x * (1 + x * x * (-1 / 3 + x * x * (2 / 15 - x * x * (17 / 315))))
    tanh = tl.where(tl.abs(x) < 0.2, series, 2 * tl.sigmoid(2 * x) - 1)
    tl.store(logits_ptr + row * stride + column, cap * tanh, column < WIDTH)


def soft_cap(logits: Tensor, cap: float) -> Tensor:
    _soft_cap_kernel[_row_blocks(logits)](logits, logits.stride(0), float(cap), logits.shape[1])
    return logits


@triton.jit(do_not_specialize_on_alignment=["positions_ptr"])
def _rope_kernel(
    positions_ptr: tl.tensor, frequencies_ptr: tl.tensor, out_ptr: tl.tensor, HALF: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, COLUMNS)
    frequency = tl.load(frequencies_ptr + column, column < HALF).to(tl.float32)
    angle = tl.load(positions_ptr + token).to(tl.float32) * frequency
    tl.store(out_ptr + token * 2 * HALF + column, tl.cos(angle), column < HALF)
    tl.store(out_ptr + token * 2 * HALF + HALF + column, tl.sin(angle), column < HALF)


def rope_table(positions: Tensor, inverse_frequencies: Tensor) -> Tensor:
    tokens, half = positions.shape[0], inverse_frequencies.shape[0]
    out = positions.new_empty((tokens, 2, half), dtype=torch.float32)
    _rope_kernel[(tokens,)](positions.contiguous(), inverse_frequencies, out, half, 1 << (half - 1).bit_length())
    return out
