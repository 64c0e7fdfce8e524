"""Mixture of experts: routing, the chosen experts and their weighted sum."""

from torch import Tensor

from inferd_kernels.matmul.layout import partial_sums_bytes
from inferd_kernels.moe import plain
from inferd_kernels.moe.block import Experts, Mlp

__all__ = ["WARM_UP_TOKENS", "Experts", "Mlp", "mixture", "scratch_bytes"]

WARM_UP_TOKENS = (1, 2, 9, 17, 33, 65, 257, 513, 2049)
"""Running these token counts compiles every kernel that any token count needs."""


def mixture(x: Tensor, logits: Tensor, experts: Experts) -> Tensor:
    """The block's output for `x [tokens, hidden]`, given the router's `logits [tokens, experts (+ 1 if shared)]`."""
    if not x.is_cuda:
        return plain.mixture(x, logits, experts)
    from inferd_kernels.moe import few_tokens, many_tokens  # The CPU path must work without Triton.

    path = few_tokens if x.shape[0] <= few_tokens.MAX_TOKENS else many_tokens
    return path.mixture(x.contiguous(), logits, experts)


def scratch_bytes(tokens: int, hidden: int, width: int, count: int, top_k: int, item_bytes: int) -> int:
    """An upper bound on what `mixture` allocates. `width` is this rank's, of the wider of routed and shared experts."""
    pairs = tokens * (top_k + 1)
    activations = (pairs * (hidden + 3 * width) + tokens * hidden) * item_bytes
    rounded_to_fp8 = 2 * (tokens * hidden + pairs * width)
    partial_sums = partial_sums_bytes(tokens, max(hidden, 2 * width))
    return activations + rounded_to_fp8 + partial_sums + 32 * pairs + 4 * count * (tokens + 1)
