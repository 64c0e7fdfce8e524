"""Attention over contiguous keys for heads of 512, as two cuBLAS products with a softmax between them.

A fused kernel cannot hold such a head's output in its registers for enough queries, so it computes every score twice.
With 2,048 operations for each score, sending the scores through memory costs less.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from inferd_kernels.attention.gpu.blocks import WIDE_KEYS, WIDE_ROWS


@triton.jit(do_not_specialize=["first_end", "end_step"])
def _softmax_kernel(
    scores_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    logs_ptr: tl.tensor,
    keys: int,
    first_end: int,
    end_step: int,
    SCALE: tl.constexpr,
    GROUP: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One row of one KV head. Token t sees the keys before `first_end + t * end_step`. SCALE is for base 2."""
    row = (tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)).to(tl.int64)
    key = tl.arange(0, COLUMNS)
    scores = tl.load(scores_ptr + row * keys + key, key < keys, 0.0) * SCALE
    scores = tl.where(key < first_end + tl.program_id(0) // GROUP * end_step, scores, -float("inf"))
    top = tl.max(scores)
    shares = tl.exp2(scores - top)
    weight = tl.sum(shares)
    tl.store(shares_ptr + row * keys + key, shares * (1 / weight), key < keys)
    tl.store(logs_ptr + row, (top + tl.log2(weight)) * 0.6931471805599453)


def _scores(q: Tensor, k: Tensor) -> Tensor:
    """In float32: Gemma does not scale its scores, and bfloat16 would round a large one by an eighth."""
    return torch.bmm(q, k.mT, out_dtype=torch.float32)


def wide_attention(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    """q is [tokens, heads, D] for a power of two of tokens, and k and v are [KV heads, at most WIDE_KEYS, D].

    Returns the output, shaped as q, and its natural log-sum-exp [heads, tokens].
    """
    (tokens, heads, dim), kv_heads = q.shape, len(k)
    group, slab_tokens = heads // kv_heads, min(tokens, WIDE_ROWS // triton.next_power_of_2(heads))
    slabs = q.view(-1, slab_tokens, kv_heads, group, dim).transpose(1, 2).flatten(2, 3).contiguous()
    out, logs = torch.empty_like(slabs), slabs.new_empty(slabs.shape[:-1], dtype=torch.float32)
    for index, slab in enumerate(slabs):
        keys = (index + 1) * slab_tokens if causal else k.shape[1]
        scores = _scores(slab, k[:, :keys])
        shares = torch.empty_like(scores, dtype=q.dtype)
        ends = (index * slab_tokens + 1, 1) if causal else (keys, 0)
        _softmax_kernel[slab_tokens * group, kv_heads](
            scores, shares, logs[index], keys, *ends, scale * math.log2(math.e), group, WIDE_KEYS, num_warps=8
        )
        torch.bmm(shares, v[:, :keys], out=out[index])
        del scores, shares
    by_token = out.unflatten(2, (slab_tokens, group)).transpose(1, 2).reshape(q.shape)
    return by_token, logs.unflatten(2, (slab_tokens, group)).permute(1, 3, 0, 2).reshape(heads, tokens).contiguous()
