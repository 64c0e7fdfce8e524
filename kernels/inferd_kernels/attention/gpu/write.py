"""One launch between a layer's projection and its attention: head norms, rope, and K and V into their pages."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from inferd_kernels.attention.gpu.fp8 import to_page
from inferd_kernels.attention.interface import PAGE_TOKENS, AttentionShape
from inferd_kernels.overlap import follow_previous_kernel, overlaps

_PAGE = tl.constexpr(PAGE_TOKENS)
_PROGRAM_ELEMENTS = 1024


@triton.jit
def _prepared(
    heads_ptr: tl.tensor,
    inside: tl.tensor,
    weight_ptr: tl.tensor,
    cos_sin_ptr: tl.tensor,
    eps: float,
    offset: float,
    NORM: tl.constexpr,
    HALF: tl.constexpr,
    DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Some heads of one token, normalised and rotated, in float32."""
    column = tl.arange(0, COLUMNS)[None, :]
    x = tl.load(heads_ptr + column, inside, 0.0).to(tl.float32)
    y = x
    if weight_ptr is not None:
        y *= tl.load(weight_ptr + column, column < DIM, 0.0).to(tl.float32) + offset
    if HALF > 0:
        turns = column < 2 * HALF
        partner = (column + HALF) % (2 * HALF)
        other = tl.load(heads_ptr + partner, inside & turns, 0.0).to(tl.float32)
        if weight_ptr is not None:
            other *= tl.load(weight_ptr + partner, turns, 0.0).to(tl.float32) + offset
        cos = tl.load(cos_sin_ptr + column % HALF, turns, 1.0)
        sin = tl.load(cos_sin_ptr + HALF + column % HALF, turns, 0.0)
        y = y * cos + other * tl.where(column < HALF, -sin, sin)
    if NORM:
        y *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + eps)
    return y


@triton.jit(do_not_specialize=["query_len", "table_width"], do_not_specialize_on_alignment=["rows_ptr", "starts_ptr"])
def _write_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    q_norm_ptr: tl.tensor,
    k_norm_ptr: tl.tensor,
    cos_sin_ptr: tl.tensor,
    out_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    table_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    query_len: int,
    table_width: int,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    eps: float,
    offset: float,
    k_scale: float,
    v_scale: float,
    V_NORM: tl.constexpr,
    Q_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
    HEADS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes HEADS heads of one token: of q, or of both k and v."""
    follow_previous_kernel(PDL)
    q_programs: tl.constexpr = (Q_HEADS + HEADS - 1) // HEADS
    programs: tl.constexpr = q_programs + (KV_HEADS + HEADS - 1) // HEADS
    index, part = tl.program_id(0) // programs, tl.program_id(0) % programs
    token = index.to(tl.int64)
    column = tl.arange(0, COLUMNS)[None, :]
    angles = cos_sin_ptr + token * 2 * HALF
    if part < q_programs:
        if Q_HEADS > 0:
            head = part * HEADS + tl.arange(0, HEADS)[:, None]
            inside = (head < Q_HEADS) & (column < DIM)
            source = q_ptr + token * q_strides[0] + head * q_strides[1]
            q = _prepared(source, inside, q_norm_ptr, angles, eps, offset, q_norm_ptr is not None, HALF, DIM, COLUMNS)
            tl.store(out_ptr + (token * Q_HEADS + head) * DIM + column, q * k_scale, inside)
    elif KV_HEADS > 0:
        row = tl.load(rows_ptr + index // query_len).to(tl.int64)
        position = tl.load(starts_ptr + index // query_len) + index % query_len
        block = position // _PAGE
        page = tl.load(table_ptr + row * table_width + block, block < table_width, 0).to(tl.int64)
        head = (part - q_programs) * HEADS + tl.arange(0, HEADS)[:, None]
        inside = (head < KV_HEADS) & (column < DIM)
        source = k_ptr + token * k_strides[0] + head * k_strides[1]
        k = _prepared(source, inside, k_norm_ptr, angles, eps, offset, k_norm_ptr is not None, HALF, DIM, COLUMNS)
        source = v_ptr + token * v_strides[0] + head * v_strides[1]
        v = _prepared(source, inside, None, angles, eps, offset, V_NORM, 0, DIM, COLUMNS)
        target = pages_ptr + ((page * 2 * KV_HEADS + head) * _PAGE + position % _PAGE) * DIM + column
        tl.store(target, to_page(k * (1 / k_scale), pages_ptr.dtype.element_ty), inside)
        tl.store(target + KV_HEADS * _PAGE * DIM, to_page(v * (1 / v_scale), pages_ptr.dtype.element_ty), inside)


class PageWriter:
    """Token t is the (t % query_len)-th from position starts[t // query_len] of table row rows[t // query_len]."""

    def __init__(self, shape: AttentionShape, table: Tensor, rows: Tensor, starts: Tensor, query_len: int) -> None:
        self._shape, self._pdl = shape, overlaps(table.device)
        self._places = (table, rows, starts, query_len, table.shape[1])
        self._columns = triton.next_power_of_2(shape.head_dim)
        self._heads = min(8, max(1, _PROGRAM_ELEMENTS // self._columns))

    def write(
        self,
        pages: Tensor,
        q: Tensor | None,
        k: Tensor | None,
        v: Tensor | None,
        cos_sin: Tensor,
        q_norm: Tensor | None,
        k_norm: Tensor | None,
        eps: float,
        norm_offset: float,
        v_norm: bool,
        kv_scales: tuple[float, float],
    ) -> Tensor:
        tokens, _, half = cos_sin.shape
        q_heads = 0 if q is None else self._shape.query_heads
        kv_heads = 0 if k is None else self._shape.kv_heads
        out = cos_sin.new_empty(0) if q is None else torch.empty_like(q, memory_format=torch.contiguous_format)
        programs = -(-q_heads // self._heads) + -(-kv_heads // self._heads)
        _write_kernel[(tokens * programs,)](
            q, k, v, q_norm, k_norm, cos_sin.contiguous(), out, pages, *self._places,
            _strides(q), _strides(k), _strides(v), float(eps), float(norm_offset), *kv_scales,
            v_norm, q_heads, kv_heads, self._shape.head_dim, half, self._heads, self._columns,
            self._pdl, launch_pdl=self._pdl,
        )  # fmt: skip
        return out


def _strides(heads: Tensor | None) -> tuple[int, ...]:
    return (0, 0) if heads is None else heads.stride()[:2]
