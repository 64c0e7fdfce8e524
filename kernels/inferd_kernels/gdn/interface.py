"""The types that callers and both implementations of Gated DeltaNet share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor

# Chunks end at absolute multiples of this, so a state at such a position does not depend on how a prompt was split.
CHUNK_TOKENS = 64
L2_EPS = 1e-6


@dataclass(frozen=True)
class GdnShape:
    """One rank's heads."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


@dataclass(frozen=True)
class GdnWeights:
    """One layer's contiguous weights."""

    conv: Tensor  # [channels, conv_width]
    a_log: Tensor  # [value_heads], float32
    dt_bias: Tensor  # [value_heads], float32
    norm: Tensor  # [value_dim]
    eps: float


@dataclass(frozen=True)
class GdnSequence:
    """The tokens [start, start + length) of one sequence in a prefill step."""

    start: int
    length: int
    source: int  # the slot that holds the state at `start`; 0 stands for zeros
    target: int  # the slot that receives the state after the last token
    snapshots: Mapping[int, int] = field(default_factory=dict)  # position -> the slot that receives the state there


class GdnStep(ABC):
    """One forward pass, shared by all of the model's layers."""

    @abstractmethod
    def forward(self, layer: int, qkv: Tensor, z: Tensor, b: Tensor, a: Tensor, weights: GdnWeights) -> Tensor:
        """Map qkv [T, channels], z [T, Hv * Dv], b and a [T, Hv] to the output projection's input, [T, Hv * Dv]."""

    def commit(self, accepted: Tensor) -> None:  # noqa: B027
        """Apply each sequence's first accepted[b] tokens. Steps without drafts have done so already."""
