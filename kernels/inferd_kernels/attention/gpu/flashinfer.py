"""Prefill through FlashInfer's paged attention. Its kernels never load a page's unused tail."""

import numpy as np
import torch
from torch import Tensor

from inferd_kernels.attention.gpu.blocks import Span
from inferd_kernels.attention.interface import PAGE_TOKENS, AttentionLimits, AttentionShape

# What a wrapper allocates by itself while it is built, before it is given our workspace.
_WRAPPER_BYTES = 9 << 20
# Only split keys need a float workspace, and steps that gain from splitting go to Triton.
_FLOAT_WORKSPACE_BYTES = 256


class UnavailableError(Exception):
    """Says why FlashInfer cannot serve a cache group."""


def _plan_bytes(shape: AttentionShape, limits: AttentionLimits) -> int:
    """At most 7 int32 for each tile of each query head. Only a sequence's last tile has fewer than 16 tokens."""
    return 7 * 4 * shape.query_heads * (limits.max_tokens // 16 + limits.max_seqs + 1) + 4096


def flashinfer_scratch_bytes(shape: AttentionShape, limits: AttentionLimits) -> int:
    page_lists = 4 * min(limits.max_seqs, limits.max_tokens) * (limits.max_len // PAGE_TOKENS + 4)
    return _WRAPPER_BYTES + _plan_bytes(shape, limits) + 2 * page_lists


class FlashInferPrefill:
    def __init__(
        self, shape: AttentionShape, limits: AttentionLimits, variants: list[str], cache: Tensor, dtype: torch.dtype
    ) -> None:
        """Uses the first of FlashInfer's `variants` that loads."""
        if dtype == torch.float32 or cache.dtype != dtype:
            raise UnavailableError(f"the pages are {str(cache.dtype).removeprefix('torch.')}")
        if shape.head_dim not in (64, 128, 256, 512):
            raise UnavailableError(f"it has no kernel for head size {shape.head_dim}")
        self._shape, self._dtype = shape, dtype
        self._planned: list[Span] | None = None
        for self.variant in variants:
            try:
                self._load(limits, cache[0])
                return
            # These are what a missing package, compiler, header or prebuilt module raise.
            except (ImportError, OSError, RuntimeError) as error:
                reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
        raise UnavailableError(reason)

    def _load(self, limits: AttentionLimits, pages: Tensor) -> None:
        """Runs one query on the null page, which compiles or loads the kernels."""
        from flashinfer import BatchPrefillWithPagedKVCacheWrapper

        self._uploaded = torch.cuda.Event()
        floats = torch.empty(_FLOAT_WORKSPACE_BYTES, dtype=torch.uint8, device=pages.device)
        self._wrapper = BatchPrefillWithPagedKVCacheWrapper(floats, "HND", backend=self.variant)
        self._wrapper.reset_workspace_buffer(floats, floats.new_empty(_plan_bytes(self._shape, limits)))
        q = pages.new_zeros((1, self._shape.query_heads, self._shape.head_dim))
        self.attend([Span(0, 0, 0, 1)], [[0]], pages, q, q, torch.empty_like(q))

    def attend(
        self, spans: list[Span], tables: list[list[int]], pages: Tensor, q: Tensor, gate: Tensor | None, out: Tensor
    ) -> None:
        """`spans` are all the tokens of q, and `tables` their rows."""
        if self._planned is not spans:
            self._plan(spans, tables)
        self._wrapper.run(q, pages, out=out)
        if gate is not None:
            out.mul_(gate.sigmoid())

    def _plan(self, spans: list[Span], tables: list[list[int]]) -> None:
        shape = self._shape
        used = [
            table[shape.first_visible(span.start) // PAGE_TOKENS : (span.start + span.length - 1) // PAGE_TOKENS + 1]
            for span, table in zip(spans, tables, strict=True)
        ]
        lists = (
            np.cumsum([0] + [span.length for span in spans]),
            np.cumsum([0] + [len(pages) for pages in used]),
            np.concatenate(used),
            np.array([(span.start + span.length - 1) % PAGE_TOKENS + 1 for span in spans]),
        )
        # The wrapper writes every plan into one pinned buffer. The last upload was queued a whole step ago, so this
        # seldom waits, but without it a slow GPU would read the new plan for the old step.
        self._uploaded.synchronize()
        self._wrapper.plan(
            *(torch.from_numpy(numbers.astype(np.int32)).pin_memory() for numbers in lists),
            shape.query_heads,
            shape.kv_heads,
            shape.head_dim,
            PAGE_TOKENS,
            causal=True,
            sm_scale=shape.scale,
            window_left=shape.window - 1,
            q_data_type=self._dtype,
            disable_split_kv=True,
        )
        self._uploaded.record()
        self._planned = spans
