"""Gives each part of a step to the GPU back end that is fastest on it."""

import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from inferd_kernels.attention.gpu import tiling
from inferd_kernels.attention.gpu.attend import TritonRun
from inferd_kernels.attention.gpu.blocks import WIDE_HEAD, Span, block_sizes, cut_blocks
from inferd_kernels.attention.gpu.flashinfer import FlashInferPrefill, UnavailableError
from inferd_kernels.attention.gpu.segmented import SegmentedPrefill
from inferd_kernels.attention.gpu.work import decode_work, prefill_work, upload
from inferd_kernels.attention.gpu.write import PageWriter
from inferd_kernels.attention.interface import PAGE_TOKENS, AttentionLimits, AttentionShape, AttentionStep
from inferd_kernels.card import Card

# Given a layer's pages, q and the gate, fills some tokens of the output.
_Run = Callable[[Tensor, Tensor, Tensor | None, Tensor], None]


class GpuAttention:
    def __init__(
        self,
        shape: AttentionShape,
        limits: AttentionLimits,
        cache: Tensor,
        table: Tensor,
        dtype: torch.dtype,
        backend: str,
        card: Card,
    ) -> None:
        self._shape, self._limits, self._table, self._dtype, self._card = shape, limits, table, dtype, card
        self._layers = (cache.view(torch.uint8) if cache.dtype == torch.float8_e4m3fn else cache).unbind()
        self._flashinfer: FlashInferPrefill | None = None
        self._segmented: SegmentedPrefill | None = None
        self._refusals: list[str] = []
        variants = card.flashinfer_variants(shape.head_dim, asked_for=backend != "auto")
        if not variants:
            self._refusals.append("no FlashInfer (the others are as fast on Hopper)")
        elif backend != "triton":
            try:
                self._flashinfer = FlashInferPrefill(shape, limits, variants, cache, dtype)
            except UnavailableError as error:
                self._refusals.append(f"no FlashInfer ({error})")
        sizes = block_sizes(shape, limits, dtype)
        if backend == "auto" and sizes and (card.has_large_tiles or shape.head_dim == WIDE_HEAD):
            self._segmented = SegmentedPrefill(shape, card, table, dtype, sizes)

    @property
    def description(self) -> str:
        prefill = [self._segmented.library] if self._segmented else []
        prefill += [f"FlashInfer {self._flashinfer.variant}"] if self._flashinfer else []
        return "; ".join([f"prefill: {', '.join([*prefill, 'Triton'])}", "decode: Triton", *self._refusals])

    def warm_up(self) -> None:
        shape, pages = self._shape, self._layers[0]
        q = pages.new_zeros((1, shape.query_heads, shape.head_dim), dtype=self._dtype)
        # Two pages of the null row, split so that the merge compiles too.
        span = Span(0, 0, min(PAGE_TOKENS, self._limits.max_len - 1), 1)
        tilings = tiling.prefill_tilings(shape, self._dtype, self._card)
        for tiles, mutual in itertools.product(tilings, {False, self._limits.has_mutual}):
            work = prefill_work(shape, tiles, 2, [span], q.device, eager=True, mutual=mutual)
            TritonRun(shape, self._card, self._table, work).attend(pages, q, None, torch.empty_like(q))
        if self._segmented:
            try:
                self._segmented.warm_up(pages)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                self._refusals.append(f"no {self._segmented.library} ({str(error).strip().splitlines()[0][:200]})")
                self._segmented = None

    def prefill(
        self,
        rows: list[int],
        starts: list[int],
        lengths: list[int],
        pages: list[list[int]],
        mutual: Sequence[Sequence[range]] = (),
    ) -> AttentionStep:
        first_tokens = np.cumsum([0, *lengths[:-1]])
        spans = [Span(*fields) for fields in zip(first_tokens.tolist(), rows, starts, lengths, strict=True)]
        places = np.repeat([rows, starts - first_tokens], lengths, axis=1)
        places[1] += np.arange(places.shape[1])
        token_rows, positions = upload(places, self._table.device)
        writer = PageWriter(self._shape, self._table, token_rows, positions, 1)
        if any(mutual):
            return _GpuStep(self._layers, writer, lambda: self._runs_around(spans, mutual))
        return _GpuStep(self._layers, writer, lambda: self._prefill_runs(spans, pages))

    def decode(self, rows: Tensor, starts: Tensor, query_len: int, first_key: int) -> AttentionStep:
        shape, table, rows, starts = self._shape, self._table, rows.contiguous(), starts.contiguous()

        def runs() -> list[_Run]:
            tiles = tiling.decode_tiling(
                shape, self._dtype, self._layers[0].dtype == torch.uint8, self._card, query_len
            )
            wave = tiles.wave(shape, self._card)
            work = decode_work(shape, self._limits, tiles, wave, table, rows, starts, query_len, first_key)
            return [TritonRun(shape, self._card, table, work).attend]

        return _GpuStep(self._layers, PageWriter(shape, table, rows, starts, query_len), runs)

    def padded_prefill(self, row: Tensor, start: Tensor, last: Tensor, tokens: int) -> AttentionStep:
        shape, table = self._shape, self._table

        def runs() -> list[_Run]:
            tiles = tiling.prefill_tiling(shape, self._dtype, self._card, tokens)
            wave = tiles.wave(shape, self._card)
            work = decode_work(shape, self._limits, tiles, wave, table, row, start, tokens, lasts=last)
            return [TritonRun(shape, self._card, table, work).attend]

        return _GpuStep(self._layers, PageWriter(shape, table, row, start, tokens), runs)

    def _prefill_runs(self, spans: list[Span], tables: list[list[int]]) -> list[_Run]:
        if self._segmented:
            blocks, rest = cut_blocks(spans, self._segmented.sizes)
            if blocks:
                runs: list[_Run] = [functools.partial(self._segmented.attend, block) for block in blocks]
                return [*runs, self._triton(rest)] if rest else runs
        if self._flashinfer and self._fills_the_gpu(spans):
            return [functools.partial(self._flashinfer.attend, spans, tables)]
        return [self._triton(spans)]

    def _runs_around(self, spans: list[Span], mutual: Sequence[Sequence[range]]) -> list[_Run]:
        """One launch for the tokens that see each other, and one for those between them."""
        within, between = [], []
        for span, runs in zip(spans, mutual, strict=True):
            edges = [span.start, *(edge for run in runs for edge in (run.start, run.stop)), span.start + span.length]
            parts = [span.part(*pair) for pair in itertools.pairwise(edges)]
            within += parts[1::2]
            between += [part for part in parts[::2] if part.length]
        return [self._triton(within, mutual=True), *([self._triton(between)] if between else [])]

    def _fills_the_gpu(self, spans: list[Span]) -> bool:
        """Whether the queries alone keep every multiprocessor busy for as long as the longest sequence takes."""
        keys = [span.start + span.length - self._shape.first_visible(span.start) for span in spans]
        pairs = sum(span.length * count for span, count in zip(spans, keys, strict=True))
        return pairs * self._shape.query_heads >= 128 * self._card.multiprocessors * max(keys)

    def _triton(self, spans: list[Span], mutual: bool = False) -> _Run:
        tiles = tiling.prefill_tiling(self._shape, self._dtype, self._card, sum(span.length for span in spans))
        wave = tiles.wave(self._shape, self._card)
        work = prefill_work(self._shape, tiles, wave, spans, self._table.device, mutual=mutual)
        return TritonRun(self._shape, self._card, self._table, work).attend


class _GpuStep(AttentionStep):
    def __init__(self, layers: tuple[Tensor, ...], writer: PageWriter, plan: Callable[[], list[_Run]]) -> None:
        self._layers, self._writer, self._plan = layers, writer, plan

    @functools.cached_property
    def _runs(self) -> list[_Run]:
        """Planned when the first layer asks, since the draft layer only writes during a prompt."""
        return self._plan()

    def write(
        self,
        layer: int,
        q: Tensor | None,
        k: Tensor | None,
        v: Tensor | None,
        cos_sin: Tensor,
        q_norm: Tensor | None = None,
        k_norm: Tensor | None = None,
        eps: float = 1e-6,
        norm_offset: float = 0.0,
        v_norm: bool = False,
        kv_scales: tuple[float, float] = (1.0, 1.0),
    ) -> Tensor:
        return self._writer.write(
            self._layers[layer], q, k, v, cos_sin, q_norm, k_norm, eps, norm_offset, v_norm, kv_scales
        )

    def attend(self, layer: int, q: Tensor, gate: Tensor | None, out: Tensor) -> None:
        q = q.contiguous()
        for run in self._runs:
            run(self._layers[layer], q, gate, out)
