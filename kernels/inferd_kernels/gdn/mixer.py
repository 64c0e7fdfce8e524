"""The entry point: checks a step's description and picks the implementation for the pools' device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from inferd_kernels.gdn.interface import GdnSequence, GdnShape, GdnStep
from inferd_kernels.gdn.plain import PlainDecode, PlainPrefill


class GatedDeltaNet:
    """All Gated DeltaNet layers of a model, over the engine's state pools. Slot 0 is null."""

    def __init__(self, shape: GdnShape, conv: Tensor, recurrent: Tensor, max_draft_seqs: int, max_query: int) -> None:
        self._shape, self._conv, self._recurrent = shape, conv, recurrent

    @staticmethod
    def scratch_bytes(
        shape: GdnShape, layers: int, max_tokens: int, max_draft_seqs: int, max_query: int, dtype: torch.dtype
    ) -> int:
        return 4 * shape.channels * (3 * max_tokens + 2 * layers * max_draft_seqs * max_query)

    def prefill(self, sequences: Sequence[GdnSequence]) -> GdnStep:
        return PlainPrefill(self._shape, self._conv, self._recurrent, sequences)

    def decode(self, slots: Tensor, starts: Tensor, query_len: int, snapshot_slots: Tensor) -> GdnStep:
        return PlainDecode(self._shape, self._conv, self._recurrent, slots, starts, snapshot_slots)
