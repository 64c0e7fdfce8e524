"""Causal attention over a paged KV cache."""

from inferd_kernels.attention.interface import PAGE_TOKENS, AttentionLimits, AttentionShape, AttentionStep
from inferd_kernels.attention.paged import PagedAttention

__all__ = ["PAGE_TOKENS", "AttentionLimits", "AttentionShape", "AttentionStep", "PagedAttention"]
