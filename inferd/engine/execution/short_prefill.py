"""The forward pass over one short chunk and its riders, as a CUDA graph.

What remains of a prompt after a hit is so short that Python takes longer to launch its kernels than they take to run.
"""

import numpy as np
import torch

from inferd.engine.commands import Chunk, Prefill
from inferd.engine.execution.decode import Decoder
from inferd.engine.execution.graphs import GraphPool
from inferd.engine.execution.workspace import Workspace, gdn_sequence
from inferd.models.batch import Batch
from inferd.models.cache_groups import BLOCK_TOKENS


class ShortPrefill:
    """A chunk is padded to `size`. Like rejected drafts, the padding's keys and values land past the sequence's end."""

    def __init__(self, space: Workspace, decoder: Decoder, size: int, riders: int, pool: GraphPool) -> None:
        """`riders` is the size of their batch, or 0."""
        self._space, self._decoder, self._size, self._riders = space, decoder, size, riders
        self._inputs = torch.zeros(5, size, dtype=torch.int32, device=space.device)
        """Tokens, rope positions, the row, the chunk's start, and the index of the last token."""
        self._gdn = space.gdn.padded_prefill(size) if space.gdn else None
        self._assign(Chunk(row=0, start=0, tokens=[0] * size))
        decoder.clear()
        self._forward()
        with pool.capture() as self._graph:
            self._hidden, self._logits = self._forward()

    def takes(self, step: Prefill) -> bool:
        if len(step.chunks) > 1 or (step.riders.size if step.riders else 0) != self._riders:
            return False
        chunk = step.chunks[0]
        within_table = chunk.start + self._size <= self._space.plan.limits.max_blocks * BLOCK_TOKENS
        fits = len(chunk.tokens) <= self._size and chunk.start % BLOCK_TOKENS == 0 and within_table
        return fits and not chunk.images

    def forward(self, chunk: Chunk) -> tuple[torch.Tensor, torch.Tensor]:
        """The hidden states and the last one's logits, which are good until the next graph runs."""
        self._assign(chunk)
        self._graph.replay()
        return self._hidden[: len(chunk.tokens)], self._logits

    def _assign(self, chunk: Chunk) -> None:
        tokens = np.resize(chunk.tokens, self._size)
        positions = chunk.start - chunk.lag * self._space.has_rope_grid + np.arange(self._size)
        inputs = np.stack(np.broadcast_arrays(tokens, positions, chunk.row, chunk.start, len(chunk.tokens) - 1))
        self._inputs.copy_(self._space.staged(inputs), non_blocking=True)
        if self._gdn:
            self._gdn.assign(gdn_sequence(chunk))

    def _forward(self) -> tuple[torch.Tensor, torch.Tensor]:
        space, (tokens, positions, rows, starts, last) = self._space, self._inputs
        attention = {
            space.plan.spec.groups[index].name: paged.padded_prefill(rows[:1], starts[:1], last[:1], self._size)
            for index, paged in space.attention.items()
            if index != space.drafts_group
        }
        batch, drafts = Batch(positions, attention, self._gdn), space.plan.limits.drafts_for(self._riders)
        return self._decoder.forward_with(space.model.trunk, self._riders, drafts, tokens, batch, last[:1])
