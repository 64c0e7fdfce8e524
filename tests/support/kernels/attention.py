"""Random sequences in a paged cache that holds NaN everywhere else, and attention over them in float64."""

import torch

from inferd_kernels.attention import AttentionLimits, PagedAttention

FP8 = torch.float8_e4m3fn
# The error of a token's output relative to its length: a few roundings of the type.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 1.5e-3, torch.bfloat16: 1e-2}


def attended(step, q, gate):
    out = q.new_full(q.shape, torch.nan)
    step.attend(1, q, gate, out)
    return out.flatten(1)


class Sequences:
    """Sequence i has `ends[i]` tokens and table row i + 1, in layer 1 of the cache."""

    def __init__(self, shape, ends, dtype=torch.float32, device="cpu", page_dtype=None, first_page=1, max_tokens=8192):
        self.shape, self.dtype, self.device = shape, dtype, device
        self.generator = torch.Generator(device).manual_seed(0)
        counts = [-(-end // 64) for end in ends]
        self.limits = AttentionLimits(len(ends) + 2, max_tokens, max(counts) * 64, 8)
        size = (2, first_page + sum(counts), 2, shape.kv_heads, 64, shape.head_dim)
        if size[1] > 4096:  # The layers share their memory, which halves a huge cache.
            self.cache = torch.empty(size[1:], dtype=page_dtype or dtype, device=device).expand(size)
        else:
            self.cache = torch.empty(size, dtype=page_dtype or dtype, device=device)
        for layer in self.cache:
            layer.view(torch.uint8).fill_(0xFF)  # NaN in every type
        free = (torch.randperm(sum(counts), generator=torch.Generator().manual_seed(0)) + first_page).split(counts)
        self.table = torch.zeros(len(ends) + 1, max(counts), dtype=torch.int32, device=device)
        self.tokens, self.present = [], []
        for i, (end, pages) in enumerate(zip(ends, free, strict=True)):
            self.table[i + 1, : len(pages)].copy_(pages, non_blocking=True)
            tokens = self.random(end, 2, shape.kv_heads, shape.head_dim).to(self.cache.dtype)
            self._put(i, torch.arange(end, device=device), tokens.view(torch.uint8))
            self.tokens.append(tokens)
            self.present.append(torch.ones(end, dtype=torch.bool, device=device))

    def _put(self, sequence, positions, data):
        pages = self.table[sequence + 1, positions // 64].long()
        self.cache[1].view(torch.uint8)[pages, :, :, positions % 64] = data

    def random(self, *size):
        return torch.randn(size, generator=self.generator, device=self.device).to(self.dtype)

    def poison(self, sequence, first, end):
        self._put(sequence, torch.arange(first, end, device=self.device), 0xFF)
        self.present[sequence][first:end] = False

    def drop_blocks(self, sequence, first, end):
        self.poison(sequence, first * 64, end * 64)
        self.table[sequence + 1, first:end] = 0

    def attention(self, backend):
        """`backend` is "plain", or one for `PagedAttention`. On the CPU, Triton's interpreter stands in for a GPU."""
        arguments = self.shape, self.limits, self.cache, self.table, self.dtype
        if backend == "plain":
            return PagedAttention(*arguments)
        if self.device == "cuda":
            return PagedAttention(*arguments, backend)
        from inferd_kernels.attention.gpu.backend import GpuAttention
        from inferd_kernels.card import Card

        return GpuAttention(*arguments, backend, Card(8, (9, 0) if backend == "auto" else (8, 6)))

    def queries(self, tokens):
        """q, scaled so that scores vary by about 2, and a gate, as column slices of one projection."""
        shape = self.shape
        q, gate = self.random(tokens, shape.query_heads, 2, shape.head_dim).unbind(2)
        return q.mul_(2 / (shape.scale * shape.head_dim**0.5)), gate

    def integers(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def expected(self, sequence, positions, q, mutual=()):
        keys, values = self.tokens[sequence].double().unbind(1)
        places = torch.arange(len(keys), device=self.device)
        distance = positions[:, None] - places
        seen = distance >= 0
        for run in mutual:
            seen |= ((positions >= run.start) & (positions < run.stop))[:, None] & (places < run.stop)
        seen &= (distance < (self.shape.window or len(keys))) & self.present[sequence]
        q = q.double().unflatten(1, (self.shape.kv_heads, -1))
        scores = torch.einsum("qhgd,khd->hgqk", q, keys).mul_(self.shape.scale).masked_fill_(~seen, -torch.inf)
        return torch.einsum("hgqk,khd->qhgd", scores.softmax(-1).nan_to_num_(0.0), values).flatten(1, 2)

    def check(self, out, starts, lengths, q, gate, mutual=()):
        """Compares every token of a short sequence, and a sample with both ends of a long one."""
        assert out.dtype == self.dtype
        assert out.shape == (len(q), q[0].numel())
        assert out[: sum(lengths)].isfinite().all()
        first, excess = 0, []
        for sequence, (start, length) in enumerate(zip(starts, lengths, strict=True)):
            chosen = torch.linspace(0, length - 1, min(length, 200), device=self.device).round().long()
            expected = self.expected(sequence, start + chosen, q[first + chosen], mutual and mutual[sequence])
            if gate is not None:
                expected *= gate[first + chosen].double().sigmoid()
            error = (out[first + chosen] - expected.flatten(1)).norm(dim=1)
            bound = TOLERANCE[self.dtype] * expected.flatten(1).norm(dim=1)
            excess.append((error - bound).max())
            first += length
        assert (~(torch.stack(excess) <= 0)).nonzero().tolist() == [], "these sequences are beyond the tolerance"

    def prefill(self, attention, starts, lengths, mutual=()):
        return attention.prefill(list(range(1, len(starts) + 1)), starts, lengths, self.table[1:].tolist(), mutual)

    def check_prefill(self, attention, starts, lengths, gated=True, mutual=()):
        self.free_behind_windows(starts)
        q, gate = self.queries(sum(lengths))
        gate = gate if gated else None
        out = attended(self.prefill(attention, starts, lengths, mutual), q, gate)
        self.check(out, starts, lengths, q, gate, mutual)

    def check_decode(self, attention, starts, query_len, first_key=0, gated=True):
        """Adds two padding rows, which must give zeros."""
        self.free_behind_windows(starts)
        rows = self.integers([*range(1, len(starts) + 1), 0, 0])
        q, gate = self.queries(len(rows) * query_len)
        gate = gate if gated else None
        out = attended(attention.decode(rows, self.integers([*starts, 0, 0]), query_len, first_key), q, gate)
        self.check(out, starts, [query_len] * len(starts), q, gate)
        assert (out[-2 * query_len :] == 0).all()

    def check_padded_prefill(self, attention, start, length, tokens):
        """Of the first sequence, which ends with the chunk."""
        self.free_behind_windows([start])
        q, gate = self.queries(tokens)
        out = attended(attention.padded_prefill(*self.integers([[1], [start], [length - 1]]), tokens), q, gate)
        self.check(out, [start], [length], q, gate)
        assert out.isfinite().all()

    def free_behind_windows(self, starts):
        if self.shape.window:
            for sequence, start in enumerate(starts):
                self.drop_blocks(sequence, 0, max(0, start - self.shape.window + 1) // 64)
