"""Decode in Triton: one launch a layer, and with drafts one more for all layers that commits the accepted tokens."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from inferd_kernels.gdn.inputs import CHUNK, convolve, load_gates, load_history, pick_row, store_history, unit_rows
from inferd_kernels.gdn.interface import GdnShape, GdnStep, GdnWeights
from inferd_kernels.overlap import fetch_into_l2, follow_previous_kernel, overlaps

COMMIT_KEYS = 32
# Larger batches are bound by bandwidth rather than latency, and lose by prefetching.
PREFETCH_SEQUENCES = tl.constexpr(4)


@triton.jit
def _head_channels(head: tl.tensor, shape: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A value head's q, k and v channels and padding, in one vector; masks of the shared q and k, and of its own v."""
    part, dims = tl.arange(0, 4 * shape.tile_dim) // shape.tile_dim, tl.arange(0, 4 * shape.tile_dim) % shape.tile_dim
    first = tl.where(part < 2, head // shape.group * shape.key_dim, head * shape.value_dim)
    channels = tl.minimum(part, 2) * shape.key_channels + first + dims
    return channels, (part < 2) & (dims < shape.key_dim), (part == 2) & (dims < shape.value_dim)


@triton.jit
def _state_dims(shape: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The key and value indices of a head's state, which is held as [4 keys, values / 32, keys / 4, 32 values].

    Triton 3.6 deals the first and last axes to a warp's lanes and the second to the warps. Sums over keys then stay
    within a warp; those that cross warps go through shared memory and take several times as long.
    """
    width: tl.constexpr = min(32, shape.tile_dim)
    keys = tl.arange(0, 4)[:, None] + tl.arange(0, shape.tile_dim // 4)[None, :] * 4
    values = tl.arange(0, shape.tile_dim // width)[:, None] * width + tl.arange(0, width)[None, :]
    return keys[:, None, :, None], values[None, :, None, :]


@triton.jit
def _along_keys(x: tl.tensor) -> tl.tensor:
    return x.reshape(x.shape[0] // 4, 4).trans()[:, None, :, None]


@triton.jit
def _along_values(x: tl.tensor) -> tl.tensor:
    width: tl.constexpr = min(32, x.shape[0])
    return x.reshape(x.shape[0] // width, width)[None, :, None, :]


@triton.jit
def _read(state: tl.tensor, key: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(state * key, 2), 0)[None, :, None, :]


@triton.jit
def _warm_cache(
    taps: tl.tensor, a_log: tl.tensor, dt_bias: tl.tensor, norm: tl.tensor, conv: tl.tensor, recurrent: tl.tensor,
    slot_index: tl.tensor, head: tl.tensor, shape: tl.constexpr,
) -> None:  # fmt: skip
    """Pulls a head's state and weights into L2 while earlier kernels still run. A stale slot only wastes the fetch."""
    slot = tl.load(slot_index, volatile=True).to(tl.int64)
    lines = tl.minimum(tl.arange(0, shape.tile_dim**2 // 32) * 32, shape.key_dim * shape.value_dim - 1)
    fetch_into_l2(recurrent + (slot * shape.value_heads + head) * (shape.key_dim * shape.value_dim) + lines)
    channels = tl.minimum(_head_channels(head, shape)[0], shape.channels - 1)
    fetch_into_l2(taps + channels * shape.conv_width)
    for row in tl.static_range(tl.constexpr(shape.conv_width - 1)):
        fetch_into_l2(conv + (slot * (shape.conv_width - 1) + row) * shape.channels + channels)
    fetch_into_l2(a_log + head)
    fetch_into_l2(dt_bias + head)
    fetch_into_l2(norm + tl.minimum(tl.arange(0, shape.tile_dim), shape.value_dim - 1))


# Without known alignment, each thread loads one channel of all tokens, so picking a token's row needs no exchange.
@triton.jit(
    do_not_specialize=["query_len"],
    do_not_specialize_on_alignment=[
        "qkv", "z", "out", "conv", "slots", "starts", "snapshot_slots", "log_inputs", "log_keys",
    ],
)  # fmt: skip
def _decode_kernel(
    qkv: tl.tensor, qkv_stride: int, z: tl.tensor, z_stride: int, b: tl.tensor, b_stride: int, a: tl.tensor,
    a_stride: int, out: tl.tensor, taps: tl.tensor, a_log: tl.tensor, dt_bias: tl.tensor, norm: tl.tensor, eps: float,
    conv: tl.tensor, recurrent: tl.tensor, slots: tl.tensor, starts: tl.tensor, snapshot_slots: tl.tensor,
    readers: tl.tensor, log_inputs: tl.tensor, log_keys: tl.tensor, log_updates: tl.tensor, log_decays: tl.tensor,
    query_len: int, shape: tl.constexpr, tile_tokens: tl.constexpr, overlap: tl.constexpr, sigmoid_gate: tl.constexpr,
) -> None:  # fmt: skip
    """One value head of one sequence, from the projections to the gated norm, with the state in registers."""
    head, sequence = tl.program_id(0), tl.program_id(1).to(tl.int64)
    if overlap and tl.num_programs(1) <= PREFETCH_SEQUENCES:
        _warm_cache(taps, a_log, dt_bias, norm, conv, recurrent, slots + sequence, head, shape)
    follow_previous_kernel(overlap)
    tokens, dims = tl.arange(0, tile_tokens), tl.arange(0, shape.tile_dim)
    rows, live = sequence * query_len + tokens, tokens < query_len
    in_key, in_value = dims < shape.key_dim, dims < shape.value_dim
    columns = head * shape.value_dim + dims[None, :]
    in_out = live[:, None] & in_value[None, :]
    out += rows[:, None] * shape.value_channels + columns
    slot = tl.load(slots + sequence).to(tl.int64)
    if slot == 0:
        tl.store(out, 0.0, in_out)
        return

    recurrent += head * shape.key_dim * shape.value_dim
    key_dims, value_dims = _state_dims(shape)
    cells = key_dims * shape.value_dim + value_dims
    in_state = (key_dims < shape.key_dim) & (value_dims < shape.value_dim)
    slot_size, history_size = shape.value_channels * shape.key_dim, (shape.conv_width - 1) * shape.channels
    state = tl.load(recurrent + slot * slot_size + cells, in_state, 0.0)
    gate = tl.load(z + rows[:, None] * z_stride + columns, in_out, 0.0).to(tl.float32)
    qkv += sequence * query_len * qkv_stride
    history = conv + slot * history_size
    channels, shared, own = _head_channels(head, shape)
    leads = head % shape.group == 0
    if tile_tokens == 1:
        shifted = load_history(qkv, qkv_stride, history, True, 1, channels, shared | own, shape)
        snapshot = tl.load(snapshot_slots + sequence).to(tl.int64)
        at_edge = (tl.load(starts + sequence) + 1) % CHUNK == 0
    else:
        logged = live[:, None] & (own | (shared & leads))[None, :]
        inputs = tl.load(qkv + tokens[:, None] * qkv_stride + channels[None, :], logged)

    queries = head // shape.group * shape.key_dim + dims
    values = 2 * shape.key_channels + head * shape.value_dim + dims
    beta, log_decay = load_gates(b, b_stride, a, a_stride, a_log, dt_bias, head, rows, live)
    q = convolve(qkv, qkv_stride, history, True, taps, tokens, live, queries, in_key, shape)
    k = convolve(qkv, qkv_stride, history, True, taps, tokens, live, queries + shape.key_channels, in_key, shape)
    v = convolve(qkv, qkv_stride, history, True, taps, tokens, live, values, in_value, shape)
    scale = tl.load(norm + dims, in_value, 0.0).to(tl.float32)
    gate = scale[None, :] * tl.sigmoid(gate) * (1.0 if sigmoid_gate else gate)
    q, k, decays = unit_rows(q), unit_rows(k), tl.exp(log_decay)

    if tile_tokens == 1:
        # A key head's conv state is read by several programs. They count themselves off, and the last one writes it.
        readers += slot * shape.key_heads + head // shape.group
        tl.debug_barrier()
        last_reader = tl.atomic_add(readers, 1, sem="relaxed") == shape.group - 1
        tl.store(readers, 0, last_reader)
        store_history(history, shifted, channels, own | (shared & last_reader), shape)

    answers = tl.zeros_like(v)
    for token in range(1 if tile_tokens == 1 else query_len):
        current = tokens == token
        key, value = _along_keys(pick_row(k, token)), _along_values(pick_row(v, token))
        state *= tl.sum(tl.where(current, decays, 0.0))
        update = tl.sum(tl.where(current, beta, 0.0)) * (value - _read(state, key))
        state = tl.fma(key, update, state)
        if tile_tokens == 1:
            tl.store(recurrent + slot * slot_size + cells, state, in_state)
        else:
            entry = log_updates + (sequence * query_len + token) * shape.value_channels + head * shape.value_dim
            tl.store(entry + value_dims, update, value_dims < shape.value_dim)
        answer = _read(state, _along_keys(pick_row(q, token)))
        answers = tl.where(current[:, None], answer.reshape(1, shape.tile_dim), answers)

    if tile_tokens > 1:
        tl.store(log_inputs + rows[:, None] * shape.channels + channels[None, :], inputs, logged)
        tl.store(log_keys + rows[:, None] * shape.key_channels + queries[None, :], k, live[:, None] & in_key & leads)
        tl.store(log_decays + rows * shape.value_heads + head, decays, live)
    elif at_edge & (snapshot != 0):
        store_history(conv + snapshot * history_size, shifted, channels, own | (shared & leads), shape)
        tl.store(recurrent + snapshot * slot_size + cells, state, in_state)

    answers *= shape.key_dim**-0.5
    answers *= tl.rsqrt(tl.sum(answers * answers, 1) / shape.value_dim + eps)[:, None]
    tl.store(out, answers * gate, in_out)


@triton.jit(
    do_not_specialize=["query_len"], do_not_specialize_on_alignment=["slots", "starts", "snapshot_slots", "accepted"]
)
def _commit_kernel(
    conv: tl.tensor, recurrent: tl.tensor, pool_slots: int, slots: tl.tensor, starts: tl.tensor,
    snapshot_slots: tl.tensor, accepted: tl.tensor, log_inputs: tl.tensor, log_keys: tl.tensor, log_updates: tl.tensor,
    log_decays: tl.tensor, log_rows: int, query_len: int, shape: tl.constexpr, tile_keys: tl.constexpr,
) -> None:  # fmt: skip
    """Replays the accepted tokens' rank-one updates on some rows of one head's state, in one layer."""
    tiles: tl.constexpr = (shape.key_dim + tile_keys - 1) // tile_keys
    head, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    sequence, layer = tl.program_id(1), tl.program_id(2).to(tl.int64)
    slot = tl.load(slots + sequence).to(tl.int64)
    count = tl.minimum(tl.load(accepted + sequence), query_len)
    snapshot = tl.load(snapshot_slots + sequence).to(tl.int64)
    edge = CHUNK - tl.load(starts + sequence) % CHUNK
    if slot == 0:
        return
    first_row = layer * log_rows + sequence * query_len
    slot += layer * pool_slots
    wants_snapshot = (snapshot != 0) & (edge <= count)
    snapshot += layer * pool_slots

    key_dims, value_dims = tl.arange(0, tile_keys), tl.arange(0, shape.tile_dim)
    in_key = (tile * tile_keys + key_dims < shape.key_dim) | (shape.key_dim % tile_keys == 0)
    in_value = value_dims < shape.value_dim
    recurrent += (head * shape.key_dim + tile * tile_keys) * shape.value_dim
    log_keys += head // shape.group * shape.key_dim + tile * tile_keys
    cells, in_state = key_dims[:, None] * shape.value_dim + value_dims[None, :], in_key[:, None] & in_value[None, :]
    slot_size = shape.value_channels * shape.key_dim
    state = tl.load(recurrent + slot * slot_size + cells, in_state)
    for token in range(count):
        row = first_row + token
        key = tl.load(log_keys + row * shape.key_channels + key_dims, in_key)
        update = tl.load(log_updates + row * shape.value_channels + head * shape.value_dim + value_dims, in_value)
        state = tl.fma(key[:, None], update[None, :], state * tl.load(log_decays + row * shape.value_heads + head))
        if wants_snapshot & (token + 1 == edge):
            tl.store(recurrent + snapshot * slot_size + cells, state, in_state)
    tl.store(recurrent + slot * slot_size + cells, state, in_state)

    if tile == 0:
        inputs = log_inputs + first_row * shape.channels
        history_size = (shape.conv_width - 1) * shape.channels
        history = conv + slot * history_size
        channels, shared, own = _head_channels(head, shape)
        mask = own | (shared & (head % shape.group == 0))
        if wants_snapshot:
            at_edge = load_history(inputs, shape.channels, history, True, edge, channels, mask, shape)
            store_history(conv + snapshot * history_size, at_edge, channels, mask, shape)
        shifted = load_history(inputs, shape.channels, history, True, count, channels, mask, shape)
        tl.debug_barrier()
        store_history(history, shifted, channels, mask, shape)


class DraftLog(NamedTuple):
    """What verification leaves for commit, each [layers, tokens, ...]: under 2% of a state for each token."""

    inputs: Tensor
    keys: Tensor
    updates: Tensor
    decays: Tensor


class RecurrentDecoder:
    """The memory that all decode steps share."""

    def __init__(self, shape: GdnShape, conv: Tensor, recurrent: Tensor, max_draft_seqs: int, max_query: int) -> None:
        self.shape, self.conv, self.recurrent = shape, conv, recurrent
        self.tile_tokens = triton.next_power_of_2(max_query)
        self.readers = conv.new_zeros(conv.shape[1], shape.key_heads, dtype=torch.int32)
        rows = (len(conv), max_draft_seqs * max_query)
        self.log = DraftLog(
            conv.new_empty(*rows, shape.channels),
            recurrent.new_empty(*rows, shape.key_channels),
            recurrent.new_empty(*rows, shape.value_channels),
            recurrent.new_empty(*rows, shape.value_heads),
        )


class RecurrentDecode(GdnStep):
    def __init__(
        self, decoder: RecurrentDecoder, slots: Tensor, starts: Tensor, query_len: int, snapshot_slots: Tensor
    ) -> None:
        self._decoder, self._batch, self._query_len = decoder, (slots, starts, snapshot_slots), query_len

    def forward(
        self, layer: int, qkv: Tensor, z: Tensor, b: Tensor, a: Tensor, weights: GdnWeights, out: Tensor
    ) -> None:
        decoder, overlap = self._decoder, overlaps(z.device)
        _decode_kernel[(decoder.shape.value_heads, len(z) // self._query_len)](
            qkv, qkv.stride(0), z, z.stride(0), b, b.stride(0), a, a.stride(0), out,
            weights.conv, weights.a_log, weights.dt_bias, weights.norm, weights.eps,
            decoder.conv[layer], decoder.recurrent[layer], *self._batch, decoder.readers,
            *(entries[layer] for entries in decoder.log), self._query_len,
            decoder.shape, 1 if self._query_len == 1 else decoder.tile_tokens, overlap, weights.sigmoid_gate,
            launch_pdl=overlap,
        )  # fmt: skip

    def commit(self, accepted: Tensor) -> None:
        if self._query_len == 1:
            return
        decoder, shape = self._decoder, self._decoder.shape
        tile_keys = min(COMMIT_KEYS, shape.tile_dim)
        layers, pool_slots = decoder.conv.shape[:2]
        _commit_kernel[(shape.value_heads * triton.cdiv(shape.key_dim, tile_keys), len(accepted), layers)](
            decoder.conv, decoder.recurrent, pool_slots, *self._batch, accepted,
            *decoder.log, decoder.log.keys.shape[1], self._query_len, shape, tile_keys, num_warps=8,
        )  # fmt: skip
