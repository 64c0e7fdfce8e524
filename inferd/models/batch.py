"""What a forward pass needs to know about its tokens."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from inferd_kernels.attention import AttentionStep
from inferd_kernels.gdn import GdnStep

CacheWork = Callable[..., None]
"""A layer's work on the cache. It takes a batch, and tensors with a row for each of its tokens, and fills the last."""
Trunk = tuple[Any, ...]
"""What `Model.trunk` hands on: tensors with a row for each token, or None."""


@dataclass(frozen=True)
class ImageTokens:
    """The N tokens of a batch that stand for squares of images."""

    indices: torch.Tensor
    """[N] int32: which of the batch's tokens they are."""
    embeddings: torch.Tensor
    """[N, H], from the vision tower."""
    heights: torch.Tensor
    widths: torch.Tensor
    """[N] int32 each: their positions on the other two axes, for a rope that has those."""
    rope_sections: tuple[int, int, int] | None
    """How many of the rope's frequencies follow each of the three axes."""


@dataclass(frozen=True)
class Batch:
    positions: torch.Tensor
    """[T] int32, for the rope. From an image on, they may lag behind the tokens' places in the cache."""
    attention: dict[str, AttentionStep]
    """By the name of the cache group."""
    gdn: GdnStep | None = None
    images: ImageTokens | None = None

    def on_cache(self, work: CacheWork, *tensors: torch.Tensor | None) -> None:
        """All else in a forward pass treats each token alone, so only this must know which sequence one belongs to."""
        work(self, *tensors)

    def with_images(self, embedded: torch.Tensor) -> torch.Tensor:
        """Overwrites the embeddings [T, H] of the images' tokens."""
        if self.images:
            embedded[self.images.indices] = self.images.embeddings
        return embedded
