"""Device functions that turn a layer's projections into the delta rule's inputs, for prefill and decode alike.

`qkv` points at a sequence's first token in this step, and `history` at its conv state: the inputs just before.
"""

import triton
import triton.language as tl

from inferd_kernels.gdn import interface

CHUNK = tl.constexpr(interface.CHUNK_TOKENS)
L2_EPS = tl.constexpr(interface.L2_EPS)


@triton.jit
def load_window(
    qkv: tl.tensor, stride: int, history: tl.tensor, has_history: tl.tensor, tokens: tl.tensor, token_mask: tl.tensor,
    channels: tl.tensor, channel_mask: tl.tensor, shape: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The convolution's inputs [tokens, channels]. Negative tokens lie in the history."""
    older = history + (tokens + (shape.conv_width - 1)) * shape.channels
    rows = tl.where(tokens < 0, older, qkv + tokens.to(tl.int64) * stride)
    present = token_mask & ((tokens >= 0) | has_history)
    return tl.load(rows[:, None] + channels[None, :], present[:, None] & channel_mask[None, :], 0.0)


@triton.jit
def load_history(
    qkv: tl.tensor, stride: int, history: tl.tensor, has_history: tl.tensor, count: tl.tensor, channels: tl.tensor,
    channel_mask: tl.tensor, shape: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The conv state as it is after `count` tokens."""
    tokens = count - (shape.conv_width - 1) + tl.arange(0, shape.tile_taps)
    return load_window(qkv, stride, history, has_history, tokens, tokens < count, channels, channel_mask, shape)


@triton.jit
def store_history(
    history: tl.tensor, values: tl.tensor, channels: tl.tensor, channel_mask: tl.tensor, shape: tl.constexpr
) -> None:
    rows = tl.arange(0, shape.tile_taps)[:, None]
    mask = (rows < shape.conv_width - 1) & channel_mask[None, :]
    tl.store(history + rows * shape.channels + channels[None, :], values, mask)


@triton.jit
def pick_row(tile: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, tile.shape[0])[:, None] == index, tile, 0.0), 0)


@triton.jit
def convolve(
    qkv: tl.tensor, stride: int, history: tl.tensor, has_history: tl.tensor, taps: tl.tensor, tokens: tl.tensor,
    token_mask: tl.tensor, channels: tl.tensor, channel_mask: tl.tensor, shape: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """SiLU of the causal convolution, [tokens, channels] in float32; zero where masked."""
    tap = tl.arange(0, shape.tile_taps)[:, None]
    in_taps = channel_mask[None, :] & (tap < shape.conv_width)
    weights = tl.load(taps + channels[None, :] * shape.conv_width + tap, in_taps, 0.0).to(tl.float32)
    # All loads come first: sharing the weights between threads takes barriers, which no load may cross.
    windows: tl.tuple = ()
    for index in tl.static_range(tl.constexpr(shape.conv_width)):
        earlier = tokens + (index + 1 - shape.conv_width)
        windows += (load_window(qkv, stride, history, has_history, earlier, token_mask, channels, channel_mask, shape),)
    total = tl.zeros(windows[0].shape, tl.float32)
    for index in tl.static_range(tl.constexpr(shape.conv_width)):
        total += windows[index].to(tl.float32) * pick_row(weights, index)[None, :]
    return total * tl.sigmoid(total)


@triton.jit
def unit_rows(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, 1) + L2_EPS)[:, None]


@triton.jit
def load_gates(
    b: tl.tensor, b_stride: int, a: tl.tensor, a_stride: int, a_log: tl.tensor, dt_bias: tl.tensor, head: tl.tensor,
    rows: tl.tensor, mask: tl.tensor,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Beta and the log of the decay. Both are zero where masked, so that such tokens leave the state alone."""
    beta = tl.sigmoid(tl.load(b + rows * b_stride + head, mask, 0.0).to(tl.float32))
    x = tl.load(a + rows * a_stride + head, mask, 0.0).to(tl.float32) + tl.load(dt_bias + head).to(tl.float32)
    small = tl.exp(-tl.abs(x))
    # The second term restores what rounding 1 + small loses, which is most of a slowly forgetting head's decay.
    rounded = 1.0 + small
    softplus = tl.maximum(x, 0.0) + tl.log(rounded) + (small - (rounded - 1.0)) / rounded
    log_decay = -tl.exp(tl.load(a_log + head).to(tl.float32)) * softplus
    return tl.where(mask, beta, 0.0), tl.where(mask, log_decay, 0.0)
