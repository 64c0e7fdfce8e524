"""Long chunks through cuDNN or cuBLAS, which need contiguous keys. cuDNN can put a causal mask only on a square.

A block of queries attends to its own keys causally, and to each segment of the keys before it without a mask. The
results are merged by their log-sum-exp. Only pages that are written to their end are gathered, so no NaN gets in.
A block that is a little short is padded with zeros.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from inferd_kernels.attention.gpu.attend import gate_arguments
from inferd_kernels.attention.gpu.blocks import MERGE_WAYS, WIDE_HEAD, Span, segment_sizes, segments
from inferd_kernels.attention.gpu.fp8 import from_page
from inferd_kernels.attention.gpu.wide import wide_attention
from inferd_kernels.attention.interface import PAGE_TOKENS, AttentionShape
from inferd_kernels.card import Card

_PAGE = tl.constexpr(PAGE_TOKENS)
_GATHER_ELEMENTS = tl.constexpr(4096)
_MERGE_ROWS = tl.constexpr(8)

# An output [tokens, heads, D] and its natural log-sum-exp [heads, tokens].
Partial = tuple[Tensor, Tensor]


@triton.jit(do_not_specialize=["first_entry", "blocks"])
def _gather_kernel(
    pages_ptr: tl.tensor,
    table_ptr: tl.tensor,
    out_ptr: tl.tensor,
    first_entry: int,
    blocks: int,
    DIM: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
) -> None:
    """From [page, K or V and head, token, D] to [K or V and head, all tokens, D], with zeros after `blocks` pages."""
    block, head = tl.program_id(1), tl.program_id(2)
    element = tl.program_id(0) * _GATHER_ELEMENTS + tl.arange(0, _GATHER_ELEMENTS)
    page = tl.load(table_ptr + first_entry + block, block < blocks, 0).to(tl.int64)
    x = tl.load(pages_ptr + (page * tl.num_programs(2) + head) * _PAGE * DIM + element, block < blocks, 0)
    x = from_page(x, out_ptr.dtype.element_ty, NATIVE_FP8)
    tl.store(out_ptr + (head * tl.num_programs(1) + block).to(tl.int64) * _PAGE * DIM + element, x)


@triton.jit(do_not_specialize=["gated", "count"])
def _merge_kernel(
    out_ptr: tl.tensor,
    out_log_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    gated: int,
    gate_token_stride: int,
    gate_head_stride: int,
    value_ptrs: tl.tuple,
    log_ptrs: tl.tuple,
    count: int,
    tokens: int,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """Merges the first `count` partial results."""
    row = tl.program_id(0) * _MERGE_ROWS + tl.arange(0, _MERGE_ROWS)[:, None]
    token, head, column = (row // HEADS).to(tl.int64), row % HEADS, tl.arange(0, DIM)[None, :]
    place, log_place = row.to(tl.int64) * DIM + column, head * tokens + token
    gate = tl.load(gate_ptr + token * gate_token_stride + head * gate_head_stride + column, gated != 0, float("inf"))
    top = tl.load(log_ptrs[0] + log_place)
    total, weight = tl.load(value_ptrs[0] + place).to(tl.float32), tl.full(top.shape, 1.0, tl.float32)
    for i in tl.static_range(1, len(value_ptrs)):
        log = tl.load(log_ptrs[i] + log_place, i < count, -float("inf"))
        new_top = tl.maximum(top, log)
        share, fade = tl.exp(log - new_top), tl.exp(top - new_top)
        total = total * fade + tl.load(value_ptrs[i] + place, i < count, 0.0).to(tl.float32) * share
        top, weight = new_top, weight * fade + share
    tl.store(out_ptr + place, total * (1 / weight) * tl.sigmoid(gate.to(tl.float32)))
    tl.store(out_log_ptr + log_place, top + tl.log(weight))


def _fused_attention(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    """The operator behind SDPA's cuDNN back end, since SDPA itself does not return the log-sum-exp."""
    return torch.ops.aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, causal, False, scale=scale)[:2]


class SegmentedPrefill:
    def __init__(self, shape: AttentionShape, card: Card, table: Tensor, dtype: torch.dtype, sizes: list[int]) -> None:
        self._shape, self._card, self._table, self._dtype = shape, card, table, dtype
        self.sizes = sizes
        self.library = "cuBLAS" if shape.head_dim == WIDE_HEAD else "cuDNN"

    def warm_up(self, pages: Tensor) -> None:
        """Builds every plan, over the null row. torch keeps them for the calling thread only."""
        for size in self.sizes:
            q = pages.new_zeros((size, self._shape.query_heads, self._shape.head_dim), dtype=self._dtype)
            self._merge([self._partial(pages, q, 0, 0, size, causal=True)], None, q)
            for keys in segment_sizes(self._shape):
                if keys + size <= self._table.shape[1] * PAGE_TOKENS:
                    self._partial(pages, q, 0, 0, keys, causal=False)

    def attend(self, block: Span, pages: Tensor, q: Tensor, gate: Tensor | None, out: Tensor) -> None:
        tokens = slice(block.first_token, block.first_token + block.length)
        q = q[tokens]
        if padding := min(size for size in self.sizes if size >= block.length) - block.length:
            q = torch.cat([q, q.new_zeros(padding, *q.shape[1:])])
        partials = [self._partial(pages, q, block.row, block.start, block.length, causal=True)]
        for first, keys in segments(self._shape, block.start):
            if len(partials) == MERGE_WAYS:
                partials = [self._merge(partials, None, partials[0][0])]
            partials.append(self._partial(pages, q, block.row, first, keys, causal=False))
        self._merge(partials, None if gate is None else gate[tokens], out[tokens])

    def _partial(self, pages: Tensor, q: Tensor, row: int, first: int, keys: int, causal: bool) -> Partial:
        heads, dim = self._shape.kv_heads, self._shape.head_dim
        padded = len(q) if causal else keys
        gathered = q.new_empty((2, 1, heads, padded, dim))
        grid = (PAGE_TOKENS * dim // _GATHER_ELEMENTS.value, padded // PAGE_TOKENS, 2 * heads)
        first_entry = row * self._table.shape[1] + first // PAGE_TOKENS
        _gather_kernel[grid](pages, self._table, gathered, first_entry, keys // PAGE_TOKENS, dim, self._card.native_fp8)
        if dim == WIDE_HEAD:
            return wide_attention(q, gathered[0, 0], gathered[1, 0], causal, self._shape.scale)
        values, logs = _fused_attention(q[None].transpose(1, 2), gathered[0], gathered[1], causal, self._shape.scale)
        return values[0].transpose(0, 1).contiguous(), logs.reshape(q.shape[1], -1).contiguous()

    def _merge(self, partials: list[Partial], gate: Tensor | None, out: Tensor) -> Partial:
        """`out` may leave out the padding."""
        tokens, heads, dim = out.shape
        values, logs = zip(*partials, *[partials[0]] * (MERGE_WAYS - len(partials)), strict=True)
        out_log = torch.empty_like(logs[0])
        _merge_kernel[(tokens * heads // _MERGE_ROWS.value,)](
            out, out_log, *gate_arguments(gate, out), values, logs, len(partials), out_log.shape[1], heads, dim
        )
        return out, out_log
