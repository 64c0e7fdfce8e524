"""What a family provides to take images: a config that says how their tokens behave, and a tower built from it."""

from abc import ABC, abstractmethod
from typing import Annotated, Any, ClassVar, Self

import msgspec
from torch import Tensor

from inferd.errors import StartupError
from inferd.models.builder import Builder

Small = Annotated[int, msgspec.Meta(ge=1, le=256)]
Width = Annotated[int, msgspec.Meta(ge=1, le=1 << 16)]
TokenId = Annotated[int, msgspec.Meta(ge=0)]
Positive = Annotated[float, msgspec.Meta(gt=0)]


class TowerConfig(msgspec.Struct, kw_only=True):
    """The fields of `vision_config` that a tower reads, with transformers' defaults. All are part of images' keys."""

    first_tensor: ClassVar[str]
    """By which to tell whether the tower's names begin with "model."."""

    # These come from elsewhere in config.json.
    text_size: int
    image_token_id: TokenId
    pad_token_id: TokenId = 0
    """What the text model is given as the id of an image's tokens."""
    is_mutual: bool = False
    """In sliding-window layers, an image's tokens see each other."""
    rope_sections: tuple[TokenId, TokenId, TokenId] | None = None
    """With these, an image's tokens lie on a grid of positions, and it takes up only those of its longer side."""

    @classmethod
    def parse(cls, settings: dict[str, Any], text_size: int, vocab_size: int) -> Self:
        if not (vision := settings.get("vision_config")) or not isinstance(vision, dict):
            raise StartupError("the checkpoint has no vision tower: its config.json lacks a vision_config")
        shared = {"text_size": text_size, "pad_token_id": 0, "is_mutual": False, "rope_sections": None}
        shared |= {name: settings[name] for name in ("image_token_id",) if name in settings}
        try:
            config = msgspec.convert(vision | shared | cls.of_text(settings.get("text_config") or settings), cls)
        except msgspec.ValidationError as error:
            raise StartupError(f"config.json's settings for the vision tower are not supported: {error}") from error
        if max(config.image_token_id, config.pad_token_id) >= vocab_size:
            raise StartupError("config.json's image_token_id or pad_token_id lies outside the vocabulary")
        return config

    @staticmethod
    def of_text(text: dict[str, Any]) -> dict[str, Any]:
        """The fields that follow from the text model's settings."""
        raise NotImplementedError

    @property
    def token_side_pixels(self) -> int:
        raise NotImplementedError

    @property
    def most_tokens(self) -> int:
        """In an image that is one token high, or wide."""
        return 1 << 20

    def build(self, builder: Builder, prefix: str) -> "Tower":
        raise NotImplementedError


class Tower(ABC):
    """It is never quantised or divided among ranks, and launches its kernels without waiting for any."""

    identity = ""
    """All that decides its numbers and that the keys of text do not cover."""

    @abstractmethod
    def __call__(self, image: Tensor, layers: int | None = None) -> Tensor:
        """From normalised float32 pixels [height, width, 3] to embeddings [tokens, H], row by row.

        `layers` runs only the first so many, which launch the same kernels and take as much memory as all.
        """

    @abstractmethod
    def activation_bytes(self, tokens: int) -> int:
        """The most that a call holds at once, its input included."""
