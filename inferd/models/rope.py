"""Rotary position embeddings: from a config's settings to the frequency of each pair of dimensions."""

import math
from typing import Annotated, Any

import msgspec
import torch

from inferd.errors import StartupError

_Positive = Annotated[float, msgspec.Meta(gt=0)]
_OF_EVERY_TYPE = ("rope_theta", "partial_rotary_factor")
_NEEDS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "proportional": (),
}


class Rope(msgspec.Struct, frozen=True):
    """Multimodal rope's sections are left out: for text, all their positions are the same."""

    rope_type: str = "default"
    rope_theta: _Positive = 10_000.0
    partial_rotary_factor: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1.0
    factor: _Positive = 1.0
    low_freq_factor: _Positive = 1.0
    high_freq_factor: _Positive = 4.0
    original_max_position_embeddings: _Positive = 1.0

    @classmethod
    def parse(cls, scaling: dict[str, Any] | None, parameters: dict[str, Any] | None, **defaults: Any) -> "Rope":
        """From `rope_scaling` and `rope_parameters`. The former wins, but keeps the base that only the latter names."""
        settings = scaling or parameters or {}
        defaults |= {name: value for name, value in (parameters or {}).items() if name in _OF_EVERY_TYPE}
        kind = settings.get("rope_type", settings.get("type", "default"))
        if settings.get("type", kind) not in (kind, "mrope"):
            raise StartupError(f"config.json's rope has both type={settings['type']!r} and rope_type={kind!r}")
        if not isinstance(kind, str) or kind not in _NEEDS:
            raise StartupError(f"the rope type {kind!r} is not supported (only {', '.join(_NEEDS)})")
        if missing := [name for name in _NEEDS[kind] if name not in settings]:
            raise StartupError(f"config.json's {kind} rope lacks {', '.join(missing)}")
        try:
            return msgspec.convert({**defaults, **settings, "rope_type": kind}, cls)
        except msgspec.ValidationError as error:
            raise StartupError(f"config.json's rope settings are not valid: {error}") from error

    @property
    def is_stretched_from_original(self) -> bool:
        return "original_max_position_embeddings" in _NEEDS[self.rope_type]

    def inverse_frequencies(self, head_dim: int, device: torch.device) -> torch.Tensor:
        """Computed on the CPU in float32, so that every device turns a far position by the same angles."""
        rotated = int(head_dim * self.partial_rotary_factor)
        if rotated < 2 or rotated % 2 or head_dim % 2:
            raise StartupError(f"rope cannot rotate {rotated} of a head's {head_dim} dimensions in pairs")
        span = head_dim if self.rope_type == "proportional" else rotated
        frequencies = 1.0 / self.rope_theta ** (torch.arange(0, span, 2, dtype=torch.float32) / span)
        if self.rope_type == "llama3":
            # Waves that the original context saw many times stay, those it never completed are stretched.
            turns = self.original_max_position_embeddings / (2 * math.pi / frequencies)
            kept = ((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)).clamp(0, 1)
            frequencies = (1 - kept) * frequencies / self.factor + kept * frequencies
        elif self.rope_type != "default":
            frequencies /= self.factor
        frequencies[rotated // 2 :] = 0  # Proportional rope pairs all dimensions and leaves the slow ones still.
        return frequencies.to(device)
