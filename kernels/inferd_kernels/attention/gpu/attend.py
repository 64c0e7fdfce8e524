"""The Triton paged attention, for any shape: one kernel runs a step's pieces, and another merges the split tiles."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from inferd_kernels.attention.gpu.fp8 import from_page
from inferd_kernels.attention.gpu.tiling import padded_dim
from inferd_kernels.attention.gpu.work import MERGE_FIELDS, PIECE_FIELDS, Work
from inferd_kernels.attention.interface import PAGE_TOKENS, AttentionShape
from inferd_kernels.card import Card
from inferd_kernels.overlap import follow_previous_kernel, overlaps

_PAGE = tl.constexpr(PAGE_TOKENS)
# The running maximum starts finite, so that a row without keys never computes inf - inf.
_NO_SCORE = tl.constexpr(-1e30)
_MERGE_ELEMENTS = 8192


@triton.jit
def _scan(
    state: tl.tuple,
    q: tl.tensor,
    position: tl.tensor,
    head_ptr: tl.tensor,
    table_ptr: tl.tensor,
    value_column: tl.tensor,
    first_key: int,
    end_key: int,
    first_block: int,
    end_block: int,
    skip_from: int,
    skipped: int,
    SCALE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    KEYS: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    GAPS: tl.constexpr,
    MUTUAL: tl.constexpr,
    MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Adds blocks of KEYS keys to the running softmax, leaving out `skipped` blocks from `skip_from` on."""
    total, top, weight = state
    column = tl.arange(0, q.shape[1])[None, :]
    offset = tl.arange(0, KEYS)
    # Each page number is read a turn ahead, so that the copies of K and V never wait for it.
    block = tl.where(first_block < skip_from, first_block, first_block + skipped) if MASKED else first_block
    next_page = tl.load(table_ptr + block * KEYS // _PAGE, block < end_block, 0)
    for _ in range(first_block, end_block - skipped):
        first, page = block * KEYS, next_page
        block = tl.where(block + 1 == skip_from, block + 1 + skipped, block + 1) if MASKED else block + 1
        next_page = tl.load(table_ptr + block * KEYS // _PAGE, block < end_block, 0)
        k_ptr = head_ptr + page.to(tl.int64) * (2 * KV_HEADS * _PAGE * DIM) + (first % _PAGE + offset[:, None]) * DIM
        key = first + offset
        # What no query sees is never loaded: it may hold NaN, which a weight of zero would not remove.
        there = (key >= first_key) & (key < end_key) & (page != 0) if MASKED else offset < KEYS
        k = tl.load(k_ptr + column, there[:, None] & (column < DIM), 0)
        scores = tl.dot(q, from_page(k, q.dtype, NATIVE_FP8).T, input_precision="ieee")
        if MASKED:
            age = position[:, None] - key[None, :]
            if MUTUAL:
                seen = (age < WINDOW) & there[None, :] if WINDOW > 0 else there[None, :]
            else:
                seen = age.to(tl.uint32) < WINDOW if WINDOW > 0 else age >= 0
            # Without gaps, only rows of padding can see a key that is not there.
            if GAPS:
                seen &= there[None, :]
            scores = tl.where(seen, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) * SCALE)
        shares = tl.exp2(scores * SCALE - new_top[:, None])
        fade = tl.exp2(top - new_top)
        top, weight = new_top, weight * fade + tl.sum(shares, 1)
        v = tl.load(k_ptr + KV_HEADS * _PAGE * DIM + value_column, there[:, None] & (value_column < DIM), 0)
        v = from_page(v, q.dtype, NATIVE_FP8)
        total = tl.dot(shares.to(q.dtype), v, total * fade[:, None], input_precision="ieee")
    return total, top, weight


@triton.jit(do_not_specialize=["table_width", "gated"])
def _attend_kernel(
    q_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    out_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    gated: int,
    gate_token_stride: int,
    gate_head_stride: int,
    table_ptr: tl.tensor,
    table_width: int,
    pieces_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    log_weights_ptr: tl.tensor,
    SCALE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
    VALUES: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    GAPS: tl.constexpr,
    MUTUAL: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    follow_previous_kernel(PDL)
    value_parts: tl.constexpr = (DIM + VALUES - 1) // VALUES
    program = tl.program_id(0)
    value_column = program % value_parts * VALUES + tl.arange(0, VALUES)[None, :]
    kv_head = program // value_parts % KV_HEADS
    piece = pieces_ptr + program // (value_parts * KV_HEADS) * PIECE_FIELDS
    first_row, rows, table_row, shift = tl.load(piece), tl.load(piece + 1), tl.load(piece + 2), tl.load(piece + 3)
    first_key, end_key, slot = tl.load(piece + 4), tl.load(piece + 5), tl.load(piece + 6)
    if rows == 0:
        return

    row = tl.arange(0, ROWS)
    position = (first_row + row) // GROUP + shift
    token = ((first_row + row) // GROUP).to(tl.int64)[:, None]
    head = (kv_head * GROUP + (first_row + row) % GROUP)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    place = (token * KV_HEADS * GROUP + head) * DIM
    q = tl.load(q_ptr + place + column, (row[:, None] < rows) & (column < DIM), 0.0)

    state = tl.zeros((ROWS, VALUES), tl.float32), tl.full((ROWS,), _NO_SCORE, tl.float32), tl.zeros((ROWS,), tl.float32)
    head_ptr = pages_ptr + kv_head * _PAGE * DIM
    table_ptr += table_row.to(tl.int64) * table_width
    first_block, end_block = first_key // KEYS, tl.cdiv(end_key, KEYS)
    clear_from, clear_end = first_block, first_block
    if not GAPS:
        # The blocks that every row sees whole need no mask.
        seen_by_all = first_key
        if WINDOW > 0:
            seen_by_all = tl.maximum(first_key, (first_row + rows - 1) // GROUP + shift - WINDOW + 1)
        clear_from = tl.cdiv(seen_by_all, KEYS)
        end_for_all = end_key if MUTUAL else tl.minimum(end_key, first_row // GROUP + shift + 1)
        clear_end = tl.maximum(clear_from, end_for_all // KEYS)
        state = _scan(
            state, q, position, head_ptr, table_ptr, value_column, first_key, end_key, clear_from, clear_end, 0, 0,
            SCALE, KV_HEADS, DIM, WINDOW, KEYS, NATIVE_FP8, GAPS, MUTUAL, False,
        )  # fmt: skip
    total, top, weight = _scan(
        state, q, position, head_ptr, table_ptr, value_column, first_key, end_key,
        first_block, end_block, clear_from, clear_end - clear_from,
        SCALE, KV_HEADS, DIM, WINDOW, KEYS, NATIVE_FP8, GAPS, MUTUAL, True,
    )  # fmt: skip

    weight = tl.where(weight == 0, 1.0, weight)
    total *= (1 / weight)[:, None]
    inside = (row[:, None] < rows) & (value_column < DIM)
    if slot >= 0:
        partial = (slot * KV_HEADS + kv_head) * ROWS + row
        tl.store(partials_ptr + partial[:, None] * DIM + value_column, total, inside)
        tl.store(log_weights_ptr + partial, top + tl.log2(weight), (row < rows) & (program % value_parts == 0))
    else:
        if gated:
            gate = tl.load(gate_ptr + token * gate_token_stride + head * gate_head_stride + value_column, inside, 0.0)
            total *= tl.sigmoid(gate.to(tl.float32))
        tl.store(out_ptr + place + value_column, total, inside)


@triton.jit(do_not_specialize=["gated"])
def _merge_kernel(
    out_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    gated: int,
    gate_token_stride: int,
    gate_head_stride: int,
    merges_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    log_weights_ptr: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    SLOTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program merges one row of one KV head."""
    follow_previous_kernel(PDL)
    merge, row, kv_head = merges_ptr + tl.program_id(2) * MERGE_FIELDS, tl.program_id(0), tl.program_id(1)
    first_row, rows, first_slot, slots = tl.load(merge), tl.load(merge + 1), tl.load(merge + 2), tl.load(merge + 3)
    if row >= rows:
        return
    token, head = ((first_row + row) // GROUP).to(tl.int64), kv_head * GROUP + (first_row + row) % GROUP
    column = tl.arange(0, COLUMNS)
    gate_ptr += token * gate_token_stride + head * gate_head_stride
    gate = tl.load(gate_ptr + column, (column < DIM) & (gated != 0), float("inf")).to(tl.float32)
    total, top, weight = tl.zeros((COLUMNS,), tl.float32), tl.full((), _NO_SCORE, tl.float32), 0.0
    for done in range(0, slots, SLOTS):
        slot = done + tl.arange(0, SLOTS)
        partial = ((first_slot + slot) * KV_HEADS + kv_head) * ROWS + row
        logs = tl.load(log_weights_ptr + partial, slot < slots, -float("inf"))
        values = tl.load(partials_ptr + partial[:, None] * DIM + column, (slot[:, None] < slots) & (column < DIM), 0.0)
        new_top = tl.maximum(top, tl.max(logs))
        shares, fade = tl.exp2(logs - new_top), tl.exp2(top - new_top)
        total = total * fade + tl.sum(values * shares[:, None], 0)
        top, weight = new_top, weight * fade + tl.sum(shares)
    tl.store(
        out_ptr + (token * KV_HEADS * GROUP + head) * DIM + column, total / weight * tl.sigmoid(gate), column < DIM
    )


def gate_arguments(gate: Tensor | None, stand_in: Tensor) -> tuple[Tensor, int, int, int]:
    """A run-time switch, so that warming up need not know whether the model gates."""
    source = stand_in if gate is None else gate
    return source, int(gate is not None), source.stride(0), source.stride(1)


class TritonRun:
    """One step's work, with everything that its layers have in common worked out once."""

    def __init__(self, shape: AttentionShape, card: Card, table: Tensor, work: Work) -> None:
        tiling, columns = work.tiling, padded_dim(shape)
        rows = max(1, work.slots) * shape.kv_heads * tiling.rows
        partials = table.new_empty((rows, shape.head_dim), dtype=torch.float32)
        log_weights = table.new_empty(rows, dtype=torch.float32)
        heads = shape.kv_heads, shape.group, shape.head_dim
        self._pdl = pdl = overlaps(table.device)
        self._options = {"num_warps": tiling.warps, "num_stages": tiling.stages, "launch_pdl": pdl}
        self._attend = _attend_kernel[(work.pieces.shape[0] * tiling.lanes(shape),)]
        self._attend_arguments = (
            table, table.shape[1], work.pieces, partials, log_weights, shape.scale * math.log2(math.e), *heads,
            shape.window, tiling.rows, tiling.keys, columns, tiling.values, card.native_fp8, work.gaps, work.mutual,
            pdl,
        )  # fmt: skip
        merges = work.merges.shape[0]
        self._merge = _merge_kernel[(work.tile_rows, shape.kv_heads, merges)] if merges else None
        # A few rows have many slots each, and many rows have few, for which small programs are up to twice as fast.
        slots, self._merge_warps = (8, 2) if work.tile_rows >= 64 else (min(32, _MERGE_ELEMENTS // columns), 4)
        self._merge_arguments = (work.merges, partials, log_weights, *heads, tiling.rows, slots, columns, pdl)

    def attend(self, pages: Tensor, q: Tensor, gate: Tensor | None, out: Tensor) -> None:
        gating = gate_arguments(gate, q)
        self._attend(q, pages, out, *gating, *self._attend_arguments, **self._options)
        if self._merge is not None:
            self._merge(
                out, *gating, *self._merge_arguments, num_warps=self._merge_warps, num_stages=1, launch_pdl=self._pdl
            )
