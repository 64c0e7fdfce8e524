"""The engine's handle on one cache group's attention."""

from typing import Literal

import torch
from torch import Tensor

from inferd_kernels.attention.interface import AttentionLimits, AttentionShape, AttentionStep
from inferd_kernels.attention.plain import PlainAttention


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
        self._backend = PlainAttention(shape, cache, table)
        self.description = "PyTorch"

    @staticmethod
    def scratch_bytes(shape: AttentionShape, limits: AttentionLimits, dtype: torch.dtype) -> int:
        """The most GPU memory that an instance takes, kept or transient, beyond q and the output."""
        return 0

    def warm_up(self) -> None:
        """Compiles and plans every prefill path that a request could meet."""

    def prefill(self, rows: list[int], starts: list[int], lengths: list[int], pages: list[list[int]]) -> AttentionStep:
        """A step of `lengths[i]` tokens from position `starts[i]`. `pages` is the host's copy of each row's table."""
        return self._backend.prefill(rows, starts, lengths, pages)

    def decode(self, rows: Tensor, starts: Tensor, query_len: int, first_key: int = 0) -> AttentionStep:
        """A step of `query_len` tokens for each row, safe to capture in a CUDA graph.

        Keys before `first_key` are masked, and so are those whose page is missing.
        """
        return self._backend.decode(rows, starts, query_len, first_key)
