"""What a forward pass needs to know about its tokens."""

from dataclasses import dataclass

import torch

from inferd_kernels.attention import AttentionStep
from inferd_kernels.gdn import GdnStep


@dataclass(frozen=True)
class Batch:
    positions: torch.Tensor
    """[T] int32."""
    attention: dict[str, AttentionStep]
    """By the name of the cache group."""
    gdn: GdnStep | None = None
