"""The entry point: keeps each row's token history and picks the implementation for the device."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from inferd_kernels.sampling.plain import PlainSampler
from inferd_kernels.sampling.settings import IN_PROMPT, MAX_COUNT, TILE_TOKENS, RowSettings

if TYPE_CHECKING:
    from inferd_kernels.sampling.fused import FusedSampler


class Sampler:
    """Draws tokens for rows that each have their own settings. A row that was never set is greedy.

    `interpret` runs the kernels on CPU tensors, for tests.
    """

    def __init__(self, rows: int, vocab_size: int, device: torch.device | str, *, interpret: bool = False) -> None:
        self._history = torch.zeros(rows, vocab_size, dtype=torch.int16, device=device)
        self._backend: PlainSampler | FusedSampler = PlainSampler(self._history)
        if self._history.is_cuda or interpret:
            from inferd_kernels.sampling import fused

            self._backend = fused.FusedSampler(self._history)

    @staticmethod
    def memory_bytes(rows: int, vocab_size: int, max_logit_rows: int) -> int:
        """A bound on the rows' histories and settings, plus the float32 scores and their summaries in one call."""
        return rows * (2 * vocab_size + 4096) + max_logit_rows * (vocab_size + TILE_TOKENS) * 17 // 4

    def set_row(self, row: int, settings: RowSettings, prompt: Sequence[int], output: Sequence[int]) -> None:
        """Give a row to a request that has produced `output` so far. Ordered on the current stream."""
        vocab_size = self._history.shape[1]
        settings.check(vocab_size)
        self._backend.set_row(row, settings)
        if settings.penalized:
            staged = torch.zeros(vocab_size, dtype=torch.int16, pin_memory=self._history.is_cuda)
            history = staged.numpy()
            history[np.asarray(prompt, np.int64)] = IN_PROMPT
            tokens, counts = np.unique(np.asarray(output, np.int64), return_counts=True)
            history[tokens] = np.minimum(counts, MAX_COUNT)
            self._history[row].copy_(staged, non_blocking=True)

    def sample(
        self, logits: Tensor, rows: Tensor, starts: Tensor, drafts: Tensor | None, masks: Tensor, mask_rows: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return tokens [B, Q], accepted [B] and finite [B], all int32, for logits [B * Q, V].

        Logit row (b, j) draws the token at position starts[b] + j + 1, under the bitmask masks[mask_rows[b * Q + j]]
        unless that index is -1. accepted[b] is one more than the number of leading drafts [B, Q - 1] that were drawn,
        and that many tokens enter the row's history. finite[b] is 0 if any of their logits was NaN or +inf.
        """
        return self._backend.sample(logits, rows, starts, drafts, masks, mask_rows)


def top_logprobs(logits: Tensor, tokens: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """Log probabilities of the raw logits [N, V]: of `tokens` [N], then the k best tokens [N, k] and theirs."""
    logprobs = logits.log_softmax(-1, dtype=torch.float32)
    values, best = logprobs.topk(min(k, logits.shape[-1]))
    return logprobs.gather(1, tokens[:, None].long())[:, 0], best.int(), values
