"""Paged attention in plain PyTorch: gather a sequence's pages, then call SDPA."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from inferd_kernels.attention.interface import FP8_MAX, PAGE_TOKENS, AttentionShape, AttentionStep
from inferd_kernels.fused.plain import normalised

# SDPA computes every masked score too, so a long chunk goes in pieces that each stop at their own last key.
_PIECE_TOKENS = 256


@dataclass(frozen=True)
class _Sequence:
    start: int
    length: int
    pages: list[int]
    mutual: Sequence[range] = ()


@dataclass(frozen=True)
class _Piece:
    """Some queries of one sequence, and the gathered keys that any of them sees."""

    tokens: slice
    keys: slice
    mask: Tensor | None


class PlainAttention:
    description = "PyTorch"

    def __init__(self, shape: AttentionShape, cache: Tensor, table: Tensor) -> None:
        self._shape, self._cache, self._table = shape, cache, table

    def warm_up(self) -> None:
        """Nothing here is compiled or planned."""

    def prefill(
        self,
        rows: list[int],
        starts: list[int],
        lengths: list[int],
        pages: list[list[int]],
        mutual: Sequence[Sequence[range]] = (),
    ) -> AttentionStep:
        fields = zip(starts, lengths, map(list, pages), mutual or [()] * len(rows), strict=True)
        sequences = [_Sequence(*one) for one in fields]
        return _PlainStep(self._shape, self._cache, sequences, first_key=0)

    def decode(self, rows: Tensor, starts: Tensor, query_len: int, first_key: int) -> AttentionStep:
        sequences = [
            _Sequence(start, query_len, self._table[row, : (start + query_len - 1) // PAGE_TOKENS + 1].tolist())
            for row, start in zip(rows.tolist(), starts.tolist(), strict=True)
        ]
        return _PlainStep(self._shape, self._cache, sequences, first_key)


class _PlainStep(AttentionStep):
    def __init__(self, shape: AttentionShape, cache: Tensor, sequences: list[_Sequence], first_key: int) -> None:
        self._shape, self._cache, self._sequences, self._first_key = shape, cache, sequences, first_key
        pages, offsets = [], []
        for sequence in sequences:
            for position in range(sequence.start, sequence.start + sequence.length):
                block, offset = divmod(position, PAGE_TOKENS)
                pages.append(sequence.pages[block] if block < len(sequence.pages) else 0)
                offsets.append(offset)
        self._pages, self._offsets = torch.tensor([pages, offsets])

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
        if k is not None and v is not None:
            keys = _rotated(k if k_norm is None else normalised(k, k_norm, eps, norm_offset), cos_sin)
            values = normalised(v, None, eps) if v_norm else v.float()
            both = torch.stack((keys / kv_scales[0], values / kv_scales[1]), dim=1)
            if self._cache.dtype == torch.float8_e4m3fn:
                both.clamp_(-FP8_MAX, FP8_MAX)
            self._cache[layer][self._pages, :, :, self._offsets] = both.to(self._cache.dtype)
        if q is None:
            return cos_sin.new_empty(0)
        queries = _rotated(q if q_norm is None else normalised(q, q_norm, eps, norm_offset), cos_sin)
        return queries.mul_(kv_scales[0]).to(q.dtype)

    def attend(self, layer: int, q: Tensor, gate: Tensor | None, out: Tensor) -> None:
        shape = self._shape
        answers = torch.zeros(q.shape)
        queries = q.float()
        page_heads = self._cache[layer].flatten(0, 2)
        for index, pieces in self._plan:
            gathered = page_heads.index_select(0, index).float().view(2, 1, shape.kv_heads, -1, shape.head_dim)
            for piece in pieces:
                keys, values = gathered[:, :, :, piece.keys]
                # Without a mask, the heads that share a KV head can pose as its queries and read it only once.
                if piece.mask is None:
                    asked = queries[piece.tokens].reshape(1, shape.kv_heads, shape.group, shape.head_dim)
                    answer = functional.scaled_dot_product_attention(asked, keys, values, scale=shape.scale)
                    answers[piece.tokens] = answer.reshape(shape.query_heads, shape.head_dim)
                else:
                    asked = queries[None, piece.tokens].transpose(1, 2)
                    answers[piece.tokens] = functional.scaled_dot_product_attention(
                        asked, keys, values, piece.mask, scale=shape.scale, enable_gqa=True
                    )[0].transpose(0, 1)
        out.copy_(answers if gate is None else answers * gate.float().sigmoid())

    @cached_property
    def _plan(self) -> list[tuple[Tensor, list[_Piece]]]:
        """For each sequence, which heads of which pages to gather, and the pieces to compute from them."""
        plan, first_token = [], 0
        heads = 2 * self._shape.kv_heads
        for sequence in self._sequences:
            first_block = self._shape.first_visible(sequence.start) // PAGE_TOKENS
            end_block = min(len(sequence.pages), (sequence.start + sequence.length - 1) // PAGE_TOKENS + 1)
            blocks = [block for block in range(first_block, end_block) if sequence.pages[block]]
            if blocks:
                index = torch.tensor([sequence.pages[block] for block in blocks]) * heads + torch.arange(heads)[:, None]
                positions = (torch.tensor(blocks)[:, None] * PAGE_TOKENS + torch.arange(PAGE_TOKENS)).flatten()
                plan.append((index.flatten(), self._pieces(sequence, first_token, positions)))
            first_token += sequence.length
        return plan

    def _pieces(self, sequence: _Sequence, first_token: int, key_positions: Tensor) -> list[_Piece]:
        """Keys that no query sees are cut off and not only masked, since they may hold NaN."""
        pieces = []
        last_seen = torch.arange(sequence.start, sequence.start + sequence.length)
        for run in sequence.mutual:
            last_seen[run.start - sequence.start : run.stop - sequence.start] = run[-1]
        for done in range(0, sequence.length, _PIECE_TOKENS):
            start, count = sequence.start + done, min(_PIECE_TOKENS, sequence.length - done)
            first_key = max(self._first_key, self._shape.first_visible(start))
            bounds = torch.tensor([first_key, int(last_seen[done + count - 1]) + 1])
            keys = slice(*torch.searchsorted(key_positions, bounds).tolist())
            if keys.start >= keys.stop:
                continue
            mask = None
            if count > 1:
                hidden = key_positions[keys] > last_seen[done : done + count, None]
                if self._shape.window:
                    hidden |= torch.arange(start, start + count)[:, None] - key_positions[keys] >= self._shape.window
                mask = torch.zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
            pieces.append(_Piece(slice(first_token + done, first_token + done + count), keys, mask))
        return pieces


def _rotated(x: Tensor, cos_sin: Tensor) -> Tensor:
    half = cos_sin.shape[-1]
    cos, sin = cos_sin[:, 0, None], cos_sin[:, 1, None]
    low, high, rest = x.float().split((half, half, x.shape[-1] - 2 * half), dim=-1)
    return torch.cat((low * cos - high * sin, high * cos + low * sin, rest), dim=-1)
