"""What a model keeps between steps. The engine allocates, shares and offloads from these declarations alone."""

from dataclasses import dataclass
from typing import Literal

BLOCK_TOKENS = 64


@dataclass(frozen=True)
class AttentionGroup:
    """Attention layers whose pages have one shape. Head counts are those of the whole model, not of one rank."""

    name: str
    layers: int
    query_heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int = 0
    """Tokens that a query sees, its own included; 0 for all."""
    drafts: bool = False
    """The MTP layer's group: it only makes drafts better, so a hit never needs it."""

    @property
    def kind(self) -> Literal["paged", "window", "optional"]:
        return "optional" if self.drafts else "window" if self.window else "paged"

    @property
    def parts(self) -> int:
        return self.kv_heads

    @property
    def window_blocks(self) -> int:
        """The blocks before a block boundary that the next token still sees."""
        return blocks_for(self.window - 1) if self.window else 0


@dataclass(frozen=True)
class StateGroup:
    """Gated DeltaNet layers. Head counts are those of the whole model."""

    name: str
    layers: int
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    @property
    def kind(self) -> Literal["state"]:
        return "state"

    @property
    def parts(self) -> int:
        return self.key_heads

    @property
    def window_blocks(self) -> int:
        return 0


CacheGroup = AttentionGroup | StateGroup


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def heads_of_rank(heads: int, rank: int, ranks: int) -> range:
    """The heads that one rank holds. With fewer heads than ranks, neighbouring ranks hold the same one."""
    first = rank * heads // ranks
    return range(first, first + max(1, heads // ranks))
