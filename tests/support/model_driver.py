"""Runs one sequence through a model on the kernels' own interfaces, with no engine."""

import torch

from inferd.config import EngineConfig
from inferd.models.batch import Batch
from inferd.models.cache_groups import BLOCK_TOKENS, StateGroup, heads_of_rank
from inferd.models.loading import open_model
from inferd.models.shard import Shard
from inferd_kernels.attention import AttentionLimits, AttentionShape, PagedAttention
from inferd_kernels.gdn import GatedDeltaNet, GdnSequence, GdnShape

ROW = SLOT = 1


def source_of(folder, device="cpu", **flags):
    return open_model(EngineConfig(model=str(folder), **flags), device)


class Driver:
    """Its caches start as NaN, so whatever a model reads before writing it shows in the logits."""

    def __init__(self, folder, device="cpu", shard=None, max_len=512, backend="auto", **flags):
        shard = shard or Shard()
        self.source = source_of(folder, device, tensor_parallel_size=shard.size, **flags)
        self.model = self.source.load(device, shard)
        self.device, self.attention, self.gdn = device, {}, None
        dtype = self.source.spec.dtype
        self.pages = list(range(max_len // BLOCK_TOKENS, 0, -1))
        table = self.ints([[0] * len(self.pages), self.pages])

        def poisoned(*shape, dtype=dtype):
            return torch.full(shape, torch.nan, dtype=dtype, device=device)

        for group in self.source.spec.groups:
            if isinstance(group, StateGroup):
                keys, values = group.key_heads // shard.size, group.value_heads // shard.size
                channels = 2 * keys * group.key_dim + values * group.value_dim
                conv = poisoned(group.layers, 2, group.conv_width - 1, channels)
                recurrent = poisoned(group.layers, 2, values, group.key_dim, group.value_dim, dtype=torch.float32)
                shape = GdnShape(keys, values, group.key_dim, group.value_dim, group.conv_width)
                self.gdn = GatedDeltaNet(shape, conv, recurrent, 1, 1)
            else:
                kv_heads = len(heads_of_rank(group.kv_heads, shard.rank, shard.size))
                shape = AttentionShape(
                    group.query_heads // shard.size, kv_heads, group.head_dim, group.scale, group.window
                )
                cache = poisoned(group.layers, len(self.pages) + 1, 2, kv_heads, BLOCK_TOKENS, group.head_dim)
                limits = AttentionLimits(1, max_len, max_len, 1)
                self.attention[group.name] = PagedAttention(shape, limits, cache, table, dtype, backend)

    def ints(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def prefill_batch(self, start, length):
        steps = {name: one.prefill([ROW], [start], [length], [self.pages]) for name, one in self.attention.items()}
        gdn = self.gdn and self.gdn.prefill([GdnSequence(start, length, SLOT if start else 0, SLOT, {})])
        return Batch(self.ints(list(range(start, start + length))), steps, gdn)

    def decode_batch(self, position):
        starts = self.ints([position])
        steps = {name: one.decode(self.ints([ROW]), starts, 1) for name, one in self.attention.items()}
        return Batch(starts, steps, self.gdn and self.gdn.decode(self.ints([SLOT]), starts, 1, self.ints([0])))

    def hidden(self, tokens, chunks):
        """Prefills `chunks` from the start of `tokens`, then decodes the others one by one."""
        states, start = [], 0
        for length in chunks:
            batch = self.prefill_batch(start, length)
            states.append(self.model.forward(self.ints(tokens[start : start + length]), batch))
            start += length
        for position in range(start, len(tokens)):
            batch = self.decode_batch(position)
            states.append(self.model.forward(self.ints([tokens[position]]), batch))
            if batch.gdn:
                batch.gdn.commit(self.ints([1]))
        return torch.cat(states)

    def logits(self, tokens, chunks):
        return self.model.logits(self.hidden(tokens, chunks)).float().cpu()

    def mtp_logits(self, tokens, cached):
        """The head's logits for the pairs (hidden[i], tokens[i + 1]) from i = `cached` on. The last one is decoded."""
        last = len(tokens) - 2
        hidden, following, head = self.hidden(tokens[:-1], [last + 1]), self.ints(tokens[1:]), self.model.mtp
        head.write_kv(following[:cached], hidden[:cached], self.prefill_batch(0, cached))
        middle = head.forward(following[cached:last], hidden[cached:last], self.prefill_batch(cached, last - cached))
        end = head.forward(following[last:], hidden[last:], self.decode_batch(last))
        return self.model.logits(torch.cat([middle, end])).float().cpu()
