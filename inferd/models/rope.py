"""Rotary position embeddings: from a config's settings to the frequency of each pair of dimensions."""

import math
from typing import Annotated, Any

import msgspec
import torch
from torch import Tensor

from inferd.errors import StartupError
from inferd.models.batch import Batch
from inferd_kernels.fused import rope_table

_Positive = Annotated[float, msgspec.Meta(gt=0)]
_OF_EVERY_TYPE = ("rope_theta", "partial_rotary_factor")
_NEEDS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "proportional": (),
    "yarn": ("factor",),
}


class Rope(msgspec.Struct, frozen=True):
    """Multimodal rope's sections belong to the vision tower's config: for text, all their positions are the same."""

    rope_type: str = "default"
    rope_theta: _Positive = 10_000.0
    partial_rotary_factor: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1.0
    factor: _Positive = 1.0
    low_freq_factor: _Positive = 1.0
    high_freq_factor: _Positive = 4.0
    original_max_position_embeddings: _Positive = 1.0

    @classmethod
    def parse(
        cls, scaling: dict[str, Any] | None, parameters: dict[str, Any] | None, positions: int, **defaults: Any
    ) -> "Rope":
        """From `rope_scaling` and `rope_parameters`. The former wins, but keeps the base that only the latter names.

        `positions` is the config's `max_position_embeddings`.
        """
        settings = scaling or parameters or {}
        defaults |= {name: value for name, value in (parameters or {}).items() if name in _OF_EVERY_TYPE}
        kind = settings.get("rope_type", settings.get("type", "default"))
        if settings.get("type", kind) not in (kind, "mrope"):
            raise StartupError(f"config.json's rope has both type={settings['type']!r} and rope_type={kind!r}")
        if not isinstance(kind, str) or kind not in _NEEDS:
            raise StartupError(f"the rope type {kind!r} is not supported (only {', '.join(_NEEDS)})")
        if missing := [name for name in _NEEDS[kind] if name not in settings]:
            raise StartupError(f"config.json's {kind} rope lacks {', '.join(missing)}")
        if kind == "yarn":
            defaults["original_max_position_embeddings"] = positions
            settings = {name: value for name, value in settings.items() if value is not None or name == "factor"}
        try:
            return msgspec.convert({**defaults, **settings, "rope_type": kind}, Yarn if kind == "yarn" else Rope)
        except msgspec.ValidationError as error:
            raise StartupError(f"config.json's rope settings are not valid: {error}") from error

    @property
    def is_stretched_from_original(self) -> bool:
        return self.rope_type in ("llama3", "yarn")

    @property
    def magnitude(self) -> float:
        """The factor on the rotated dimensions of queries and keys."""
        return 1.0

    def max_positions(self, declared: int) -> int:
        return declared

    def inverse_frequencies(self, head_dim: int, device: torch.device) -> Tensor:
        """Computed on the CPU in float32, so that every device turns a far position by the same angles."""
        rotated = int(head_dim * self.partial_rotary_factor)
        if rotated < 2 or rotated % 2 or head_dim % 2:
            raise StartupError(f"rope cannot rotate {rotated} of a head's {head_dim} dimensions in pairs")
        span = head_dim if self.rope_type == "proportional" else rotated
        frequencies = 1.0 / self.rope_theta ** (torch.arange(0, span, 2, dtype=torch.float32) / span)
        frequencies = self._stretched(frequencies)
        frequencies[rotated // 2 :] = 0  # Proportional rope pairs all dimensions and leaves the slow ones still.
        return frequencies.to(device)

    def _stretched(self, frequencies: Tensor) -> Tensor:
        if self.rope_type != "llama3":
            return frequencies if self.rope_type == "default" else frequencies / self.factor
        # Waves that the original context saw many times stay, those it never completed are stretched.
        turns = self.original_max_position_embeddings / (2 * math.pi / frequencies)
        kept = ((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)).clamp(0, 1)
        return (1 - kept) * frequencies / self.factor + kept * frequencies


class Yarn(Rope, frozen=True):
    """Like Llama 3's rope, but it blends by a pair's number and not by its turns, and it sharpens the attention."""

    beta_fast: _Positive = 32.0
    beta_slow: _Positive = 1.0
    truncate: bool = True
    attention_factor: _Positive | None = None
    mscale: Annotated[float, msgspec.Meta(ge=0)] = 0.0
    mscale_all_dim: Annotated[float, msgspec.Meta(ge=0)] = 0.0

    def __post_init__(self) -> None:
        if self.rope_theta <= 1 or not 1 <= self.factor * self.original_max_position_embeddings < 1 << 31:
            raise ValueError("YaRN needs a rope_theta above 1, and a stretched length below 2**31")

    @property
    def magnitude(self) -> float:
        def gain(weight: float) -> float:
            return 1 + 0.1 * weight * math.log(max(1, self.factor))

        usual = gain(self.mscale) / gain(self.mscale_all_dim) if self.mscale and self.mscale_all_dim else gain(1)
        return self.attention_factor or usual

    def max_positions(self, declared: int) -> int:
        """Model cards have users add YaRN and leave `max_position_embeddings` as it is."""
        return max(declared, int(self.factor * self.original_max_position_embeddings))

    def _stretched(self, frequencies: Tensor) -> Tensor:
        pairs = len(frequencies)
        first, last = (
            pairs * math.log(self.original_max_position_embeddings / (2 * math.pi * turns), self.rope_theta)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        stretched = ((torch.arange(pairs) - first) / (last - first or 0.001)).clamp(0, 1)
        return stretched * frequencies / self.factor + (1 - stretched) * frequencies


class RopeTable:
    """Gives a batch's positions their cosines and sines."""

    def __init__(self, rope: Rope, head_dim: int, device: torch.device) -> None:
        self._frequencies, self._magnitude = rope.inverse_frequencies(head_dim, device), rope.magnitude
        self.token_bytes = 2 * self._frequencies.nbytes

    def __call__(self, positions: Tensor) -> Tensor:
        table = rope_table(positions, self._frequencies)
        return table if self._magnitude == 1 else table.mul_(self._magnitude)

    def of_batch(self, batch: Batch) -> Tensor:
        """For an image's tokens, the frequencies take turns to follow the position, the height and the width."""
        table, images = self(batch.positions), batch.images
        if images and images.rope_sections:
            for axis, positions in enumerate((images.heights, images.widths), 1):
                turns = slice(axis, 3 * images.rope_sections[axis], 3)
                table[images.indices, :, turns] = self(positions)[:, :, turns]
        return table
