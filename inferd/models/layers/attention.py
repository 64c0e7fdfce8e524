"""Grouped-query attention over one layer of a cache group."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from inferd.errors import StartupError
from inferd.models.batch import Batch
from inferd.models.builder import Builder, split_inputs, split_outputs, spread
from inferd.models.cache_groups import AttentionGroup
from inferd_kernels.attention import AttentionStep
from inferd_kernels.matmul import linear

# With dummy scores of this spread a query picks a few keys even among very many, so that answers depend on the cache.
DUMMY_SCORE_STD = 3.0


@dataclass(frozen=True, kw_only=True)
class AttentionStyle:
    """Where the families differ."""

    eps: float
    qk_norm: bool = False
    norm_offset: float = 0.0
    v_norm: bool = False
    gated: bool = False
    """q_proj gives each head's query and then the gate on its output."""
    projects: Literal["qkv", "qk", "q"] = "qkv"
    """With "qk" the values come from the keys' projection. With "q" an earlier layer wrote the keys and values."""


class Attention:
    def __init__(
        self,
        builder: Builder,
        name: str,
        hidden_size: int,
        group: AttentionGroup,
        layer: int,
        style: AttentionStyle,
        writer: str | None = None,
    ) -> None:
        """`writer` names the attention whose keys and values this one reads, if they are not its own."""
        if group.query_heads % group.kv_heads:
            raise StartupError(f"{group.query_heads} query heads cannot share {group.kv_heads} KV heads equally")
        self._shard, self._group, self._layer, self._style = builder.shard, group, layer, style
        heads, kv_heads = builder.shard.part(group.query_heads, "query heads"), builder.shard.kv_heads(group.kv_heads)
        size, query_size = group.head_dim, group.head_dim * (1 + style.gated)
        query = split_outputs(f"{name}.q_proj", group.query_heads * query_size, hidden_size, spread(heads, query_size))
        keys_and_values = [
            split_outputs(f"{name}.{letter}_proj", group.kv_heads * size, hidden_size, spread(kv_heads, size))
            for letter in style.projects[1:]
        ]
        self._qkv = builder.projections(query, *keys_and_values)
        self._head_counts = [matrix.local_outputs // size for matrix in (query, *keys_and_values)]
        self.out = builder.weight(
            split_inputs(f"{name}.o_proj", hidden_size, group.query_heads * size, spread(heads, size))
        )
        self._q_norm = self._k_norm = None
        if style.qk_norm:
            gain = DUMMY_SCORE_STD / (group.scale * size**0.5)
            self._q_norm = builder.norm(f"{name}.q_norm", size, style.norm_offset, gain)
            if keys_and_values:
                self._k_norm = builder.norm(f"{name}.k_norm", size, style.norm_offset)
        self._kv_scales = builder.kv_scale(writer or name, "k"), builder.kv_scale(writer or name, "v")
        # Gemma's checkpoints keep what some layers have no use for.
        if style.projects == "q":
            for module in ("k_proj", "v_proj", "k_norm"):
                builder.pass_over(f"{name}.{module}")
        elif style.projects == "qk":
            builder.pass_over(f"{name}.v_proj", copy_of=f"{name}.k_proj")
        # The projections (twice while several formats are joined), the rotated queries and the heads' outputs.
        self._token_bytes = 2 * (sum(self._head_counts) + len(heads)) * size * builder.dtype.itemsize

    def __call__(self, x: Tensor, cos_sin: Tensor, batch: Batch) -> Tensor:
        return self._shard.all_reduce(linear(self.inner(x, cos_sin, batch), self.out))

    def inner(self, x: Tensor, cos_sin: Tensor, batch: Batch) -> Tensor:
        q, k, v = self._project(x)
        gate = None
        if self._style.gated:
            q, gate = q[:, 0::2], q[:, 1::2]
        out, value_scale = q.new_empty(q.shape), self._kv_scales[1]
        batch.on_cache(self._attend, q, k, v, cos_sin, gate, out)
        return (out if value_scale == 1 else out.mul_(value_scale)).flatten(1)

    def write_kv(self, x: Tensor, cos_sin: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Returns the keys' and the values' projections."""
        _, k, v = self._project(x)
        assert k is not None and v is not None
        self._write(batch.attention[self._group.name], None, k, v, cos_sin)
        return k, v

    def fill_cache(self, x: Tensor, cos_sin: Tensor, batch: Batch) -> Tensor:
        """The end of `Model.fill_cache`."""
        sums = [heads.sum((1, 2), dtype=torch.float32) for heads in self.write_kv(x, cos_sin, batch)]
        return self._shard.all_reduce(torch.stack(sums, 1))

    def activation_bytes(self, tokens: int) -> int:
        return tokens * self._token_bytes

    def _attend(
        self,
        batch: Batch,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        cos_sin: Tensor,
        gate: Tensor | None,
        out: Tensor,
    ) -> None:
        step = batch.attention[self._group.name]
        step.attend(self._layer, self._write(step, q, k, v, cos_sin), gate, out)

    def _write(
        self, step: AttentionStep, q: Tensor | None, k: Tensor | None, v: Tensor | None, cos_sin: Tensor
    ) -> Tensor:
        style, norms = self._style, (None if q is None else self._q_norm, self._k_norm)
        return step.write(
            self._layer, q, k, v, cos_sin, *norms, style.eps, style.norm_offset, style.v_norm, self._kv_scales
        )

    def _project(self, x: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        heads = self._qkv.joined(x).view(x.shape[0], -1, self._group.head_dim)
        q, *kv = heads.split_with_sizes(self._head_counts, 1)
        return (q, kv[0], kv[-1]) if kv else (q, None, None)
