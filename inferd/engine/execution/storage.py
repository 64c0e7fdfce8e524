"""The tensors behind a cache group on one rank, and how kvd sees them.

The order of bytes within a part is a stored format. Changing it needs a new `LAYOUT_VERSION`.
"""

import math
from dataclasses import dataclass

import torch

from inferd.models.cache_groups import BLOCK_TOKENS, AttentionGroup, CacheGroup, StateGroup
from inferd_kernels.attention import AttentionShape
from inferd_kernels.gdn import GdnShape

LAYOUT_VERSION = 1


@dataclass(frozen=True)
class Layout:
    """What, beside the groups themselves, decides the shapes."""

    dtype: torch.dtype
    kv_dtype: torch.dtype
    hidden_size: int
    ranks: int

    def attention_shape(self, group: AttentionGroup) -> AttentionShape:
        kv_heads = max(1, group.kv_heads // self.ranks)
        return AttentionShape(group.query_heads // self.ranks, kv_heads, group.head_dim, group.scale, group.window)

    def gdn_shape(self, group: StateGroup) -> GdnShape:
        key_heads, value_heads = group.key_heads // self.ranks, group.value_heads // self.ranks
        return GdnShape(key_heads, value_heads, group.key_dim, group.value_dim, group.conv_width)

    def tensors(self, group: CacheGroup, units: int) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        if isinstance(group, StateGroup):
            gdn = self.gdn_shape(group)
            channels = 2 * gdn.key_heads * gdn.key_dim + gdn.value_heads * gdn.value_dim
            return {
                "recurrent": ((group.layers, units, gdn.value_heads, gdn.key_dim, gdn.value_dim), torch.float32),
                "conv": ((group.layers, units, gdn.conv_width - 1, channels), self.dtype),
            }
        heads = self.attention_shape(group).kv_heads
        pages = {"kv": ((group.layers, units, 2, heads, BLOCK_TOKENS, group.head_dim), self.kv_dtype)}
        # Each part has the block's whole last hidden state, since a rank reads only its own parts.
        return pages | ({"hidden": ((units, heads, self.hidden_size), self.dtype)} if group.drafts else {})

    def unit_bytes(self, group: CacheGroup) -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.tensors(group, 1).values())

    def allocate(self, group: CacheGroup, units: int, device: torch.device) -> dict[str, torch.Tensor]:
        """Units 1 to `units`, and the null unit 0."""
        shapes = self.tensors(group, units + 1)
        tensors = {name: torch.empty(shape, dtype=dtype, device=device) for name, (shape, dtype) in shapes.items()}
        if device.type == "cuda":  # On the CPU, untouched memory costs nothing.
            for tensor in tensors.values():
                tensor.view(torch.uint8).zero_()
        return tensors

    def part_views(self, group: CacheGroup, tensors: dict[str, torch.Tensor]) -> list[torch.Tensor]:
        """Byte views shaped [units, parts, ...]."""
        raw = {name: tensor.view(torch.uint8) for name, tensor in tensors.items()}
        if isinstance(group, AttentionGroup):
            return [raw["kv"].flatten(4).permute(1, 3, 0, 2, 4), *([raw["hidden"]] if group.drafts else [])]
        gdn = self.gdn_shape(group)
        key_bytes = gdn.key_heads * gdn.key_dim * self.dtype.itemsize
        convs = raw["conv"].tensor_split([key_bytes, 2 * key_bytes], -1)
        return [
            raw["recurrent"].flatten(2).unflatten(2, (gdn.key_heads, -1)).permute(1, 2, 0, 3),
            *(conv.unflatten(3, (gdn.key_heads, -1)).permute(1, 3, 0, 2, 4) for conv in convs),
        ]
