"""The cache groups of some models in bf16, laid out as an engine keeps them: layer first, so a page is scattered."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kvd.client import Group
from kvd.protocol import Kind

BLOCK_TOKENS = 64
Allocate = Callable[[tuple[int, ...]], Any]
"""Makes a uint8 array of this shape."""


@dataclass(frozen=True)
class Attention:
    name: str
    layers: int
    heads: int
    head_dim: int
    window_blocks: int = 0

    def blocks(self, prompt_blocks: int) -> range:
        """The blocks whose objects are needed to resume at the end of a prompt."""
        return range(max(0, prompt_blocks - self.window_blocks) if self.window_blocks else 0, prompt_blocks)

    def group(self, allocate: Allocate, slots: int) -> Group:
        cache = allocate((self.layers, slots, 2, self.heads, BLOCK_TOKENS * self.head_dim * 2))
        kind: Kind = "window" if self.window_blocks else "paged"
        return Group(self.name, kind, [cache.transpose(1, 3, 0, 2, 4)], self.window_blocks)


@dataclass(frozen=True)
class DeltaNet:
    name: str
    layers: int
    value_heads: int
    key_heads: int = 16
    head_dim: int = 128

    def blocks(self, prompt_blocks: int) -> range:
        return range(prompt_blocks - 1, prompt_blocks)

    def group(self, allocate: Allocate, slots: int) -> Group:
        values = self.value_heads // self.key_heads
        recurrent = allocate((self.layers, slots, self.key_heads, values * self.head_dim**2 * 4))
        # The convolution's last three inputs, with the channels of all queries, then all keys, then all values.
        conv = allocate((self.layers, slots, 3, 2 + values, self.key_heads * self.head_dim * 2))
        sections = [conv[:, :, :, start:stop] for start, stop in ((0, 1), (1, 2), (2, 2 + values))]
        by_head = [section.reshape(self.layers, slots, 3, self.key_heads, -1) for section in sections]
        arrays = [recurrent.transpose(1, 2, 0, 3), *(array.transpose(1, 3, 0, 2, 4) for array in by_head)]
        return Group(self.name, "state", arrays)


SHAPES: dict[str, list[Attention | DeltaNet]] = {
    "Qwen3.5-27B": [Attention("kv", 16, 4, 256), DeltaNet("state", 48, 48)],
    "Qwen3.6-35B": [Attention("kv", 10, 2, 256), DeltaNet("state", 30, 32)],
    "Gemma-4-31B": [Attention("global", 10, 4, 512), Attention("sliding", 50, 16, 256, window_blocks=16)],
}
