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
    def key_channels(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def value_channels(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def channels(self) -> int:
        """Of the convolution: q, then k, then v."""
        return 2 * self.key_channels + self.value_channels

    @property
    def group(self) -> int:
        """How many value heads share a key head."""
        return self.value_heads // self.key_heads

    @property
    def tile_dim(self) -> int:
        """A power of two that holds any head, and that tensor cores accept."""
        return 1 << (max(self.key_dim, self.value_dim, 16) - 1).bit_length()

    @property
    def tile_taps(self) -> int:
        """A power of two that holds the convolution's taps."""
        return 1 << (self.conv_width - 1).bit_length()


@dataclass(frozen=True)
class GdnWeights:
    """One layer's contiguous weights."""

    conv: Tensor  # [channels, conv_width]
    a_log: Tensor  # [value_heads], float32
    dt_bias: Tensor  # [value_heads], float32
    norm: Tensor  # [value_dim]
    eps: float
    sigmoid_gate: bool = False  # whether the output is multiplied by sigmoid(z), in place of silu(z)


@dataclass(frozen=True)
class GdnSequence:
    """The tokens [start, start + length) of one sequence in a prefill step."""

    start: int
    length: int
    source: int  # the slot that holds the state at `start`; 0 stands for zeros
    target: int  # the slot that receives the state after the last token
    snapshots: Mapping[int, int] = field(default_factory=dict)  # position -> the slot that receives the state there

    @property
    def saves(self) -> list[tuple[int, int]]:
        """(tokens of this step, slot) for each state to be written, in order, the target last."""
        snapshots = sorted((position - self.start, slot) for position, slot in self.snapshots.items())
        return [*snapshots, (self.length, self.target)]


class GdnStep(ABC):
    """One forward pass, shared by all of the model's layers."""

    @abstractmethod
    def forward(
        self, layer: int, qkv: Tensor, z: Tensor, b: Tensor, a: Tensor, weights: GdnWeights, out: Tensor
    ) -> None:
        """From qkv [T, channels], z [T, Hv * Dv], and b and a [T, Hv], fills the contiguous `out`, shaped as z."""

    def commit(self, accepted: Tensor) -> None:  # noqa: B027
        """Apply each sequence's first accepted[b] tokens. Steps without drafts have done so already."""
