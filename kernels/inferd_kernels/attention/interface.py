"""What every attention back end is built from, and what it gives a model for one forward pass."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

PAGE_TOKENS = 64
FP8_MAX = 448.0


@dataclass(frozen=True)
class AttentionShape:
    """One rank's heads."""

    query_heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int = 0
    """Tokens that a query sees, its own included; 0 for all."""

    @property
    def group(self) -> int:
        """Query heads for each KV head."""
        return self.query_heads // self.kv_heads

    def first_visible(self, position: int) -> int:
        """The first key that the query at `position` sees."""
        return max(0, position - self.window + 1) if self.window else 0


@dataclass(frozen=True)
class AttentionLimits:
    """The most that one step may hold."""

    max_seqs: int
    max_tokens: int
    max_len: int
    max_query: int
    """Tokens of one sequence in a decode step."""
    has_mutual: bool = False
    """Whether a prefill may have runs of tokens that see each other."""


class AttentionStep(ABC):
    """The T tokens of one forward pass, for all layers of one cache group."""

    @abstractmethod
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
        """Normalises each head, rotates q and k, puts k and v into their pages, and returns the new q.

        q is [T, query heads, D]; k and v are [T, KV heads, D], with any token and head strides. k and v are None in a
        layer that reads another's pages. Without q the result is empty. The norms multiply by `weight + norm_offset`;
        v's has no weight. `cos_sin` [T, 2, R/2] rotates the pairs (i, i + R/2) of the first R dimensions.

        The pages get k and v divided by `kv_scales`, to bring them into FP8's range. The new q is multiplied by k's
        scale, so the scores stay; the caller multiplies the attention's result by v's.
        """

    @abstractmethod
    def attend(self, layer: int, q: Tensor, gate: Tensor | None, out: Tensor) -> None:
        """Fills the contiguous `out`, shaped as q, times sigmoid(gate). A query that sees no key gives zeros."""
