"""Prefill in Triton: the convolution, each chunk's triangular solve, and the scan over chunks.

docs/kernels/gdn.md derives the formulas. Scratch is laid out by token, so its size does not depend on the batch's mix.
"""

from collections.abc import Callable, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from inferd_kernels.card import card_of
from inferd_kernels.fused import gated_rms_norm
from inferd_kernels.gdn.inputs import CHUNK, convolve, load_gates, load_history, store_history, unit_rows
from inferd_kernels.gdn.interface import CHUNK_TOKENS, GdnSequence, GdnShape, GdnStep, GdnWeights

CONV_TOKENS = 32


@triton.jit
def _extent(sequences: tl.tensor, sequence: tl.tensor) -> tuple[tl.tensor, ...]:
    """A sequence's first row in the batch, its length, and how far into a chunk it starts."""
    record = sequences + sequence * 6
    return tl.load(record).to(tl.int64), tl.load(record + 1), tl.load(record + 2)


@triton.jit
def _slots(sequences: tl.tensor, sequence: tl.tensor) -> tuple[tl.tensor, ...]:
    """A sequence's source slot, and its range of `saves`."""
    record = sequences + sequence * 6
    return tl.load(record + 3).to(tl.int64), tl.load(record + 4), tl.load(record + 5)


@triton.jit
def _chunk_span(chunk: tl.tensor, length: tl.tensor, offset: tl.tensor) -> tuple[tl.tensor, ...]:
    """The first token of a sequence's chunk, and how many it has."""
    first = tl.maximum(-offset + chunk * CHUNK, 0)
    return first, tl.minimum(-offset + (chunk + 1) * CHUNK, length) - first


@triton.jit
def _conv_kernel(
    qkv: tl.tensor, stride: int, taps: tl.tensor, conv: tl.tensor, mixed: tl.tensor, sequences: tl.tensor,
    chunks: tl.tensor, saves: tl.tensor, shape: tl.constexpr, tile: tl.constexpr,
) -> None:  # fmt: skip
    """One head of q, k or v over a tile of tokens.

    Tiles count from the sequence's start, so only the first reads the conv state, and may therefore overwrite it.
    """
    head = tl.program_id(0) % (2 * shape.key_heads + shape.value_heads)
    chunk = tl.program_id(0) // (2 * shape.key_heads + shape.value_heads)
    sequence, first = tl.load(chunks + 2 * chunk), tl.load(chunks + 2 * chunk + 1) * CHUNK + tl.program_id(1) * tile
    first_row, length, _ = _extent(sequences, sequence)
    source, first_save, end_save = _slots(sequences, sequence)
    is_value = head >= 2 * shape.key_heads
    dims = tl.arange(0, shape.tile_dim)
    value_head = tl.maximum(head - 2 * shape.key_heads, 0)
    channels = (head - value_head) * shape.key_dim + value_head * shape.value_dim + dims
    in_head = dims < tl.where(is_value, shape.value_dim, shape.key_dim)
    qkv += first_row * stride
    history = conv + source * ((shape.conv_width - 1) * shape.channels)

    tokens = first + tl.arange(0, tile)
    x = convolve(qkv, stride, history, source != 0, taps, tokens, tokens < length, channels, in_head, shape)
    if not is_value:
        x = unit_rows(x)
    rows = (first_row + tokens)[:, None]
    tl.store(mixed + rows * shape.channels + channels[None, :], x, (tokens < length)[:, None] & in_head[None, :])

    if first == 0:
        for save in range(first_save, end_save):
            count, slot = tl.load(saves + 2 * save), tl.load(saves + 2 * save + 1).to(tl.int64)
            kept = load_history(qkv, stride, history, source != 0, count, channels, in_head, shape)
            tl.debug_barrier()
            store_history(conv + slot * ((shape.conv_width - 1) * shape.channels), kept, channels, in_head, shape)


@triton.jit
def _load_key_head(part: tl.tensor, count: tl.tensor, head: tl.tensor, shape: tl.constexpr) -> tl.tensor:
    """A chunk's q or k for a value head, given that part's first channel in the chunk's first row."""
    tokens, dims = tl.arange(0, CHUNK)[:, None], tl.arange(0, shape.tile_dim)[None, :]
    part += head // shape.group * shape.key_dim
    return tl.load(part + (tokens * shape.channels + dims), (tokens < count) & (dims < shape.key_dim), 0.0)


@triton.jit
def _invert(lower: tl.tensor) -> tl.tensor:
    """(I + lower)^-1 for a strictly lower triangle, by doubling the inverted diagonal blocks.

    [[X, 0], [-Y L X, Y]] inverts [[X^-1, 0], [L, Y^-1]]; two products do that for all blocks of a size at once.
    """
    apart = tl.arange(0, CHUNK)[:, None] ^ tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0)).to(lower.dtype)
    for level in range(1, 6):
        left = tl.dot(inverse, lower, input_precision="ieee").to(lower.dtype)
        corners = tl.dot(left, inverse, input_precision="ieee")
        inverse = tl.where(apart >> level == 1, (-corners).to(lower.dtype), inverse)
    return inverse


@triton.jit(do_not_specialize=["total_tokens"])
def _solve_kernel(
    mixed: tl.tensor, b: tl.tensor, b_stride: int, a: tl.tensor, a_stride: int, a_log: tl.tensor, dt_bias: tl.tensor,
    triangles: tl.tensor, decays: tl.tensor, total_tokens: int, sequences: tl.tensor, chunks: tl.tensor,
    shape: tl.constexpr,
) -> None:  # fmt: skip
    """All that one chunk of one value head needs that does not depend on the state."""
    head, chunk = tl.program_id(0) % shape.value_heads, tl.program_id(0) // shape.value_heads
    first_row, length, offset = _extent(sequences, tl.load(chunks + 2 * chunk))
    first, count = _chunk_span(tl.load(chunks + 2 * chunk + 1), length, offset)
    tokens = tl.arange(0, CHUNK)
    rows, live = first_row + first + tokens, tokens < count
    mixed += (first_row + first) * shape.channels
    q, k = _load_key_head(mixed, count, head, shape), _load_key_head(mixed + shape.key_channels, count, head, shape)
    beta, log_decay = load_gates(b, b_stride, a, a_stride, a_log, dt_bias, head, rows, live)
    # In a head that forgets fast the sums grow large, and their differences would fall short of float32's precision.
    total = tl.cumsum(log_decay.to(tl.float64) if k.dtype == tl.float32 else log_decay, 0)
    decays += (head * total_tokens + rows) * 2
    tl.store(decays, tl.exp(total.to(tl.float32)), live)
    tl.store(decays + 1, tl.exp((tl.min(total, 0) - total).to(tl.float32)), live)

    later, earlier = tokens[:, None], tokens[None, :]
    between = tl.where(later >= earlier, tl.exp(tl.minimum((total[:, None] - total[None, :]).to(tl.float32), 0.0)), 0.0)
    triangles += (rows[:, None] * shape.value_heads + head) * (2 * CHUNK) + earlier
    tl.store(triangles + CHUNK, tl.dot(q, tl.trans(k), input_precision="ieee") * between, live[:, None])
    lower = tl.where(later > earlier, tl.dot(k, tl.trans(k), input_precision="ieee") * between * beta[:, None], 0.0)
    inverse = _invert(lower.to(k.dtype))
    tl.store(triangles, inverse.to(tl.float32) * beta[None, :], live[:, None])


@triton.jit(do_not_specialize=["total_tokens"])
def _scan_kernel(
    mixed: tl.tensor, triangles: tl.tensor, decays: tl.tensor, total_tokens: int, recurrent: tl.tensor, out: tl.tensor,
    sequences: tl.tensor, saves: tl.tensor, shape: tl.constexpr, tile_values: tl.constexpr, stages: tl.constexpr,
) -> None:  # fmt: skip
    """Carries some value dimensions of one head through a sequence's chunks.

    Everything is transposed: what depends on the state is then each product's left operand, and stays in registers.
    """
    head, sequence = tl.program_id(1), tl.program_id(2)
    first_row, length, offset = _extent(sequences, sequence)
    source, first_save, end_save = _slots(sequences, sequence)
    tokens, key_dims = tl.arange(0, CHUNK), tl.arange(0, shape.tile_dim)
    first_value, value_dims = tl.program_id(0) * tile_values, tl.arange(0, tile_values)
    in_value = (first_value + value_dims < shape.value_dim) | (shape.value_dim % tile_values == 0)
    column = head * shape.value_dim + first_value
    recurrent += head * shape.key_dim * shape.value_dim + first_value
    cells = key_dims[None, :] * shape.value_dim + value_dims[:, None]
    in_state = in_value[:, None] & (key_dims < shape.key_dim)[None, :]
    slot_size = shape.value_channels * shape.key_dim
    decays += head * 2 * total_tokens
    dtype = mixed.dtype.element_ty

    state = tl.load(recurrent + source * slot_size + cells, in_state & (source != 0), 0.0)
    for save in range(first_save, end_save):
        # Read again, not carried over: Triton 3.6 drops a loop variable whose only use is an inner loop's bound.
        first_chunk = tl.cdiv(offset + tl.load(saves + 2 * save - 2, save > first_save, -offset), CHUNK)
        end_chunk = tl.cdiv(offset + tl.load(saves + 2 * save), CHUNK)
        for chunk in tl.range(first_chunk, end_chunk, num_stages=stages):
            first, count = _chunk_span(chunk, length, offset)
            row, live = first_row + first, tokens < count
            in_tile = live[:, None] & in_value[None, :]
            inputs = mixed + row * shape.channels
            k = _load_key_head(inputs + shape.key_channels, count, head, shape)
            values = inputs + 2 * shape.key_channels + column
            v = tl.load(values + (tokens[:, None] * shape.channels + value_dims[None, :]), in_tile, 0.0)
            pair = triangles + (row * shape.value_heads + head) * (2 * CHUNK)
            pair += tokens[:, None] * (shape.value_heads * 2 * CHUNK) + tokens[None, :]
            solve = tl.load(pair, live[:, None], 0.0)
            both = tl.load(decays + row * 2 + tl.arange(0, 2 * CHUNK), tl.arange(0, 2 * CHUNK) < 2 * count, 0.0)
            since_start, until_end = tl.split(both.reshape(CHUNK, 2))
            whole = tl.load(decays + (row + count - 1) * 2)

            rounded = state.to(dtype)
            recalled = tl.dot(rounded, tl.trans(k), input_precision="ieee") * -since_start[None, :]
            updates = tl.dot(tl.trans(v), tl.trans(solve), input_precision="ieee")
            updates = tl.dot(recalled.to(dtype), tl.trans(solve), updates, input_precision="ieee")
            lasting, updates = (updates * until_end[None, :]).to(dtype), updates.to(dtype)
            q, scores = _load_key_head(inputs, count, head, shape), tl.load(pair + CHUNK, live[:, None], 0.0)
            answers = tl.dot(rounded, tl.trans(q), input_precision="ieee") * since_start[None, :]
            answers = tl.dot(updates, tl.trans(scores), answers, input_precision="ieee")
            state = tl.dot(lasting, k, state * whole, input_precision="ieee")
            outputs = out + row * shape.value_channels + column
            outputs += tokens[:, None] * shape.value_channels + value_dims[None, :]
            tl.store(outputs, tl.trans((answers * shape.key_dim**-0.5).to(out.dtype.element_ty)), in_tile)
        tl.store(recurrent + tl.load(saves + 2 * save + 1).to(tl.int64) * slot_size + cells, state, in_state)


def _staged(values: Sequence[int], device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, pin_memory=device.type == "cuda")


def _tables(sequences: Sequence[GdnSequence]) -> tuple[list[int], list[int], list[int]]:
    """Flat tables: six numbers for a sequence, (sequence, index in it) for a chunk, (tokens, slot) for a save."""
    records: list[int] = []
    chunks: list[int] = []
    saves: list[int] = []
    first_row = 0
    for index, sequence in enumerate(sequences):
        offset, first_save = sequence.start % CHUNK_TOKENS, len(saves) // 2
        for save in sequence.saves:
            saves += save
        for chunk in range(triton.cdiv(offset + sequence.length, CHUNK_TOKENS)):
            chunks += (index, chunk)
        records += (first_row, sequence.length, offset, sequence.source, first_save, len(saves) // 2)
        first_row += sequence.length
    return records, chunks, saves


class ChunkedPrefill(GdnStep):
    def __init__(self, shape: GdnShape, conv: Tensor, recurrent: Tensor, sequences: Sequence[GdnSequence]) -> None:
        self._shape, self._conv, self._recurrent = shape, conv, recurrent
        tables = (_staged(table, conv.device).to(conv.device, non_blocking=True) for table in _tables(sequences))
        self._sequences, self._chunks, self._saves = tables
        self._sequence_count, self._chunk_count = len(sequences), len(self._chunks) // 2
        self._stages = card_of(conv.device).scan_stages

    def forward(
        self, layer: int, qkv: Tensor, z: Tensor, b: Tensor, a: Tensor, weights: GdnWeights, out: Tensor
    ) -> None:
        heads = (len(z), self._shape.value_heads, self._shape.value_dim)
        answers = self.delta_rule(layer, self.convolve(layer, qkv, weights), b, a, weights)
        gated_rms_norm(answers.view(heads), z.view(heads), weights.norm, weights.eps, weights.sigmoid_gate, out)

    def convolve(self, layer: int, qkv: Tensor, weights: GdnWeights) -> Tensor:
        """Unit q, unit k and v, [T, channels]. Writes the conv states.

        Not in bfloat16: when a token repeats, the roundings of a chunk's triangle add up rather than cancel.
        """
        shape, mixed = (
            self._shape,
            qkv.new_empty(qkv.shape, dtype=qkv.dtype if qkv.dtype == torch.float32 else torch.float16),
        )
        _conv_kernel[(self._chunk_count * (2 * shape.key_heads + shape.value_heads), CHUNK_TOKENS // CONV_TOKENS)](
            qkv, qkv.stride(0), weights.conv, self._conv[layer], mixed, self._sequences, self._chunks, self._saves,
            shape, CONV_TOKENS,
        )  # fmt: skip
        return mixed

    def delta_rule(self, layer: int, mixed: Tensor, b: Tensor, a: Tensor, weights: GdnWeights) -> Tensor:
        """The outputs before their norm, [T, Hv * Dv]. Writes the recurrent states."""
        shape, tokens = self._shape, len(mixed)
        triangles = mixed.new_empty(tokens, shape.value_heads, 2, CHUNK_TOKENS)
        decays = mixed.new_empty(shape.value_heads, tokens, 2, dtype=torch.float32)
        out = self._new_output(tokens)
        # float32 products run without tensor cores, and need more threads and smaller tiles to fit.
        exact = mixed.dtype == torch.float32
        warps, tile_values, stages = (16, 16, 1) if exact else (4, min(64, shape.tile_dim), self._stages)
        _solve_kernel[(self._chunk_count * shape.value_heads,)](
            mixed, b, b.stride(0), a, a.stride(0), weights.a_log, weights.dt_bias, triangles, decays, tokens,
            self._sequences, self._chunks, shape, num_warps=warps,
        )  # fmt: skip
        _scan_kernel[(triton.cdiv(shape.value_dim, tile_values), shape.value_heads, self._sequence_count)](
            mixed, triangles, decays, tokens, self._recurrent[layer], out, self._sequences, self._saves,
            shape, tile_values, stages, num_warps=warps,
        )  # fmt: skip
        return out

    def _new_output(self, tokens: int) -> Tensor:
        return self._conv.new_empty(tokens, self._shape.value_channels)


class PaddedPrefill(ChunkedPrefill):
    """One sequence in a fixed number of rows, so that a CUDA graph can replay it. Rows past its end give zeros."""

    def __init__(
        self, shape: GdnShape, conv: Tensor, recurrent: Tensor, tokens: int, check: Callable[[list[GdnSequence]], None]
    ) -> None:
        # The tables are sized for the most chunks and snapshots that the rows can hold, then emptied.
        snapshots = dict.fromkeys(range(CHUNK_TOKENS, CHUNK_TOKENS + tokens, CHUNK_TOKENS), 0)
        super().__init__(shape, conv, recurrent, [GdnSequence(CHUNK_TOKENS - 1, tokens, 0, 0, snapshots)])
        self._sequences.zero_()
        self._tokens, self._check = tokens, check

    def assign(self, sequence: GdnSequence) -> None:
        """Make this the sequence of later passes. Ordered on the current stream."""
        if sequence.length > self._tokens:
            raise ValueError(f"{sequence} does not fit in {self._tokens} rows")
        self._check([sequence])
        record, _, saves = _tables([sequence])
        for table, values in ((self._sequences, record), (self._saves, saves)):
            table[: len(values)].copy_(_staged(values, table.device), non_blocking=True)

    def _new_output(self, tokens: int) -> Tensor:
        return super()._new_output(tokens).zero_()
