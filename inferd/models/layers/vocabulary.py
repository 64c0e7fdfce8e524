"""Token embeddings and the output head, each divided among the ranks by token."""

import torch
from torch import Tensor

from inferd.models.builder import Builder, exact, split_outputs
from inferd.weights.tensors import Stored, normal
from inferd_kernels.matmul import Dense, Weight, linear


class Embedding:
    def __init__(self, builder: Builder, name: str, vocab_size: int, width: int, dummy_std: float) -> None:
        self._shard = shard = builder.shard
        share = -(-vocab_size // shard.size)
        self._tokens = range(vocab_size)[shard.rank * share : (shard.rank + 1) * share]
        # Gathering needs equal shares, so the last rank fills up with rows that nobody reads.
        self.rows = tuple(rows for rows in (self._tokens, range(share - len(self._tokens))) if rows)
        stored = Stored(f"{name}.weight", (vocab_size, width), builder.dtype, normal(dummy_std), self.rows)
        self.table = builder.tensor(stored)

    def __call__(self, tokens: Tensor) -> Tensor:
        if self._shard.size == 1:
            return self.table.index_select(0, tokens)
        local = tokens - self._tokens.start
        nearest = local.clamp(0, len(self.table) - 1)
        return self._shard.all_reduce(self.table.index_select(0, nearest).masked_fill_((local != nearest)[:, None], 0))


class Vocabulary:
    def __init__(self, builder: Builder, prefix: str, vocab_size: int, hidden_size: int, tied: bool) -> None:
        self._shard, self._vocab_size = builder.shard, vocab_size
        dummy_std = hidden_size**-0.5 if tied else 1.0
        self.embed = Embedding(builder, f"{prefix}.embed_tokens", vocab_size, hidden_size, dummy_std)
        self._head: Weight = Dense(self.embed.table)
        if not tied:
            self._head = builder.weight(exact(split_outputs("lm_head", vocab_size, hidden_size, *self.embed.rows)))

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self._shard.all_gather(linear(hidden, self._head))
        return logits if logits.shape[1] == self._vocab_size else logits[:, : self._vocab_size].contiguous()

    def likeliest(self, hidden: Tensor) -> Tensor:
        """[N] int32, the same on every rank. The ranks exchange only their best token and its logit."""
        own = self.embed.rows[0]
        values, tokens = linear(hidden, self._head)[:, : len(own)].max(-1)
        if self._shard.size == 1:
            return tokens.int()
        # float32 holds every token id exactly.
        best = self._shard.all_gather(torch.stack([values.float(), (tokens + own.start).float()], 1))
        return best[:, 1::2].gather(1, best[:, 0::2].argmax(-1, keepdim=True))[:, 0].int()
