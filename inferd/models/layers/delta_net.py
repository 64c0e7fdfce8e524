"""Gated DeltaNet over one layer of the state group. A rank holds whole key heads, each with its value heads."""

import math

import torch
from torch import Tensor

from inferd.errors import StartupError
from inferd.models.batch import Batch
from inferd.models.builder import Builder, aligned, exact, split_inputs, split_outputs, spread
from inferd.models.cache_groups import StateGroup
from inferd.weights.tensors import Stored, normal, uniform
from inferd_kernels.gdn import GdnWeights
from inferd_kernels.matmul import linear

# Dummy heads remember between about 10 and 10,000 tokens.
_DUMMY_A_LOG = uniform(math.log(1e-4), math.log(1e-1))
# Normalising a sum that nearly cancels magnifies rounding, so dummy layers add little to the stream.
_DUMMY_GAIN = 0.1


class DeltaNet:
    def __init__(
        self,
        builder: Builder,
        name: str,
        hidden_size: int,
        group: StateGroup,
        layer: int,
        eps: float,
        sigmoid_gate: bool,
    ) -> None:
        if group.value_heads % group.key_heads:
            raise StartupError(f"{group.value_heads} value heads cannot share {group.key_heads} key heads equally")
        self._shard, self._layer = builder.shard, layer
        key_heads = builder.shard.part(group.key_heads, "Gated DeltaNet key heads")
        heads = spread(key_heads, group.value_heads // group.key_heads)
        keys, values = group.key_heads * group.key_dim, group.value_heads * group.value_dim
        channels = (
            spread(key_heads, group.key_dim),
            spread(key_heads, group.key_dim, start=keys),
            spread(heads, group.value_dim, start=2 * keys),
        )
        matrices = aligned(
            split_outputs(f"{name}.in_proj_qkv", 2 * keys + values, hidden_size, *channels),
            split_outputs(f"{name}.in_proj_z", values, hidden_size, spread(heads, group.value_dim)),
            exact(split_outputs(f"{name}.in_proj_b", group.value_heads, hidden_size, heads)),
            exact(split_outputs(f"{name}.in_proj_a", group.value_heads, hidden_size, heads)),
        )
        self._in = builder.projections(*matrices)
        self._heads = len(heads)
        conv_shape = (2 * keys + values, 1, group.conv_width)
        conv = Stored(f"{name}.conv1d.weight", conv_shape, builder.dtype, normal(group.conv_width**-0.5), channels)
        per_head = (group.value_heads,)
        self._weights = GdnWeights(
            conv=builder.tensor(conv).view(-1, group.conv_width),
            a_log=builder.tensor(Stored(f"{name}.A_log", per_head, torch.float32, _DUMMY_A_LOG, [heads])),
            dt_bias=builder.tensor(Stored(f"{name}.dt_bias", per_head, torch.float32, normal(0.5), [heads])),
            norm=builder.norm(f"{name}.norm", group.value_dim, dummy_gain=_DUMMY_GAIN),
            eps=eps,
            sigmoid_gate=sigmoid_gate,
        )
        out = split_inputs(f"{name}.out_proj", hidden_size, values, spread(heads, group.value_dim))
        self.out = builder.weight(out)
        widths = sum(matrix.local_outputs for matrix in matrices) + len(out.columns)
        self._token_bytes = widths * builder.dtype.itemsize

    def __call__(self, x: Tensor, cos_sin: Tensor, batch: Batch) -> Tensor:
        return self._shard.all_reduce(linear(self.inner(x, cos_sin, batch), self.out))

    def inner(self, x: Tensor, cos_sin: Tensor, batch: Batch) -> Tensor:
        qkv, z, b, a = self._in.separate(x)
        out = z.new_empty(z.shape)
        batch.on_cache(self._advance, qkv, z, b, a[:, : self._heads], out)
        return out

    def activation_bytes(self, tokens: int) -> int:
        return tokens * self._token_bytes

    def _advance(self, batch: Batch, qkv: Tensor, z: Tensor, b: Tensor, a: Tensor, out: Tensor) -> None:
        assert batch.gdn is not None
        batch.gdn.forward(self._layer, qkv, z, b, a, self._weights, out)
