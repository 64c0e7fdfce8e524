"""The entry point: checks a step's description and picks the implementation for the pools' device."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from inferd_kernels.gdn.interface import CHUNK_TOKENS, GdnSequence, GdnShape, GdnStep
from inferd_kernels.gdn.plain import PlainDecode, PlainPrefill

if TYPE_CHECKING:
    from inferd_kernels.gdn.chunked import PaddedPrefill


class GatedDeltaNet:
    """All Gated DeltaNet layers of a model, over the engine's state pools. Slot 0 is null.

    conv is [layers, slots, conv_width - 1, channels] in the model's dtype, oldest input first, and recurrent is
    [layers, slots, value_heads, key_dim, value_dim] in float32. `interpret` runs the kernels on CPU tensors, for tests.
    """

    def __init__(
        self,
        shape: GdnShape,
        conv: Tensor,
        recurrent: Tensor,
        max_draft_seqs: int,
        max_query: int,
        *,
        interpret: bool = False,
    ) -> None:
        for name, pool, slot_shape in (
            ("conv", conv, (shape.conv_width - 1, shape.channels)),
            ("recurrent", recurrent, (shape.value_heads, shape.key_dim, shape.value_dim)),
        ):
            expected = (*conv.shape[:2], *slot_shape)
            if pool.shape != expected or not pool.is_contiguous():
                raise ValueError(f"the {name} pool must be contiguous and {expected}, not {tuple(pool.shape)}")
        if recurrent.dtype != torch.float32:
            raise ValueError(f"the recurrent pool must be float32, not {recurrent.dtype}")
        self._shape, self._conv, self._recurrent = shape, conv, recurrent
        self._max_draft_seqs, self._max_query = max_draft_seqs, max_query
        self._decoder = None
        if conv.is_cuda or interpret:
            from inferd_kernels.gdn.recurrent import RecurrentDecoder

            self._decoder = RecurrentDecoder(shape, conv, recurrent, max_draft_seqs, max_query)

    @staticmethod
    def scratch_bytes(
        shape: GdnShape, layers: int, max_tokens: int, max_draft_seqs: int, max_query: int, dtype: torch.dtype
    ) -> int:
        """The kernels' peak beyond their inputs and output: one layer's prefill buffers, and the log of drafts."""
        prefill = (shape.channels + shape.value_channels + 2 * CHUNK_TOKENS * shape.value_heads) * dtype.itemsize
        draft = shape.channels * dtype.itemsize + 4 * (shape.key_channels + shape.value_channels + shape.value_heads)
        return max_tokens * (prefill + 8 * shape.value_heads) + layers * max_draft_seqs * max_query * draft

    def prefill(self, sequences: Sequence[GdnSequence]) -> GdnStep:
        """A step over these sequences' tokens, one sequence after the other."""
        self._check(sequences)
        if self._decoder is None:
            return PlainPrefill(self._shape, self._conv, self._recurrent, sequences)
        from inferd_kernels.gdn.chunked import ChunkedPrefill

        return ChunkedPrefill(self._shape, self._conv, self._recurrent, sequences)

    def padded_prefill(self, tokens: int) -> "PaddedPrefill":
        """A step of `tokens` rows for a CUDA graph. Make it before the capture; it touches no state until assigned."""
        if self._decoder is None:
            raise ValueError("a padded prefill needs pools on a GPU")
        from inferd_kernels.gdn.chunked import PaddedPrefill

        return PaddedPrefill(self._shape, self._conv, self._recurrent, tokens, self._check)

    def decode(self, slots: Tensor, starts: Tensor, query_len: int, snapshot_slots: Tensor) -> GdnStep:
        """A step of query_len tokens for each sequence, the first at starts[b]. It may be captured in a CUDA graph.

        When a committed token brings a sequence's length to a multiple of 64, the state at that length also goes to
        snapshot_slots[b], unless that is 0. A step with drafts must be committed before the next one runs.
        """
        if query_len > 1 and (query_len > self._max_query or len(slots) > self._max_draft_seqs):
            raise ValueError(
                f"{len(slots)} sequences of {query_len} tokens exceed the limits of "
                f"{self._max_draft_seqs} sequences and {self._max_query} tokens"
            )
        if self._decoder is None:
            return PlainDecode(self._shape, self._conv, self._recurrent, slots, starts, snapshot_slots)
        from inferd_kernels.gdn.recurrent import RecurrentDecode

        return RecurrentDecode(self._decoder, slots, starts, query_len, snapshot_slots)

    def _check(self, sequences: Sequence[GdnSequence]) -> None:
        """Sequences run side by side, so a slot that one writes is no other's to touch."""
        writers: dict[int, GdnSequence] = {}
        for sequence in sequences:
            if sequence.length < 1:
                raise ValueError(f"{sequence} has no tokens")
            for position in sequence.snapshots:
                if position % CHUNK_TOKENS or not 0 < position - sequence.start <= sequence.length:
                    raise ValueError(f"{sequence} has a snapshot that is not at a chunk's edge within it")
            for slot in (sequence.source, sequence.target, *sequence.snapshots.values()):
                if not 0 <= slot < self._conv.shape[1]:
                    raise ValueError(f"{sequence} names slot {slot}, outside the pool of {self._conv.shape[1]}")
            for slot in (*sequence.snapshots.values(), sequence.target):
                if slot and slot in writers:
                    raise ValueError(f"slot {slot} is written twice in one step")
                writers[slot] = sequence
        for sequence in sequences:
            if sequence.source not in (0, sequence.target) and sequence.source in writers:
                raise ValueError(f"slot {sequence.source} is both a source and written in one step")
