"""The engine's handle on one cache group's attention."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

import torch
from torch import Tensor

from inferd_kernels.attention.gpu.blocks import segmented_scratch_bytes
from inferd_kernels.attention.gpu.flashinfer import flashinfer_scratch_bytes
from inferd_kernels.attention.gpu.tiling import triton_scratch_bytes
from inferd_kernels.attention.interface import PAGE_TOKENS, AttentionLimits, AttentionShape, AttentionStep
from inferd_kernels.attention.plain import PlainAttention
from inferd_kernels.card import card_of

if TYPE_CHECKING:
    from inferd_kernels.attention.gpu.backend import GpuAttention


class PagedAttention:
    """Makes the steps of one cache group.

    `cache` is [layers, pages, 2, KV heads, 64, D], in `dtype` or float8_e4m3fn. `table` is [rows, pages a row] int32,
    kept by the engine, where 0 means no page. Whatever no token has written may hold NaN.
    """

    def __init__(
        self,
        shape: AttentionShape,
        limits: AttentionLimits,
        cache: Tensor,
        table: Tensor,
        dtype: torch.dtype,
        backend: Literal["auto", "flashinfer", "triton"] = "auto",
    ) -> None:
        if cache.shape[2:] != (2, shape.kv_heads, PAGE_TOKENS, shape.head_dim) or not cache[0].is_contiguous():
            raise ValueError(f"a cache shaped {tuple(cache.shape)} does not hold contiguous pages of {shape}")
        if table.dtype != torch.int32 or not table.is_contiguous():
            raise ValueError("the page table must be contiguous int32")
        self._backend: PlainAttention | GpuAttention
        if cache.is_cuda:
            from inferd_kernels.attention.gpu import backend as gpu  # Imports Triton, which a CPU install lacks.

            self._backend = gpu.GpuAttention(shape, limits, cache, table, dtype, backend, card_of(cache.device))
        else:
            self._backend = PlainAttention(shape, cache, table)

    @property
    def description(self) -> str:
        """Which back ends serve this group, and why any does not. Final after `warm_up`."""
        return self._backend.description

    @staticmethod
    def scratch_bytes(shape: AttentionShape, limits: AttentionLimits, dtype: torch.dtype) -> int:
        """The most GPU memory that an instance takes, kept or transient, beyond q and the output."""
        return (
            triton_scratch_bytes(shape, limits, dtype)
            + segmented_scratch_bytes(shape, limits, dtype)
            + flashinfer_scratch_bytes(shape, limits)
        )

    def warm_up(self) -> None:
        """Compiles and plans every prefill path that a request could meet. Call it on the thread that runs steps."""
        self._backend.warm_up()

    def prefill(
        self,
        rows: list[int],
        starts: list[int],
        lengths: list[int],
        pages: list[list[int]],
        mutual: Sequence[Sequence[range]] = (),
    ) -> AttentionStep:
        """A step of `lengths[i]` tokens from position `starts[i]`. `pages` is the host's copy of each row's table.

        `mutual[i]` has ascending runs of that sequence's positions in this step. A token of a run also sees the later
        ones of that run, however far ahead.
        """
        return self._backend.prefill(rows, starts, lengths, pages, mutual)

    def padded_prefill(self, row: Tensor, start: Tensor, last: Tensor, tokens: int) -> AttentionStep:
        """A step of one sequence in `tokens` rows, for a CUDA graph. The three tensors have one int32 each.

        The rows after the index `last` are padding: their outputs are finite and of no use.
        """
        if isinstance(self._backend, PlainAttention):
            raise ValueError("a padded prefill needs pages on a GPU")
        return self._backend.padded_prefill(row, start, last, tokens)

    def decode(self, rows: Tensor, starts: Tensor, query_len: int, first_key: int = 0) -> AttentionStep:
        """A step of `query_len` tokens for each row, safe to capture in a CUDA graph.

        Keys before `first_key` are masked, and so are those whose page is missing. The first `attend` reads the
        lengths for all layers, so a step serves one forward pass, or one capture.
        """
        return self._backend.decode(rows, starts, query_len, first_key)
