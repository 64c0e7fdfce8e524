"""The vision tower of Qwen3.5 and 3.6: a pre-norm transformer on patches, of which each square becomes one token."""

import math
from typing import Any, ClassVar, Literal

from torch import Tensor
from torch.nn import functional

from inferd.models.builder import Builder
from inferd.models.vision import parts
from inferd.models.vision.parts import AxialRope, LayerNorm, Linear
from inferd.models.vision.tower import Small, TokenId, Tower, TowerConfig, Width

_EPS = 1e-6


class Qwen35TowerConfig(TowerConfig, kw_only=True):
    first_tensor: ClassVar[str] = "visual.pos_embed.weight"

    image_token_id: TokenId = 248_056
    depth: Small = 27
    hidden_size: Width = 1152
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    intermediate_size: Width = 4304
    num_heads: Small = 16
    in_channels: Literal[3] = 3
    patch_size: Small = 16
    spatial_merge_size: Small = 2
    temporal_patch_size: Small = 2
    out_hidden_size: Width = 3584
    num_position_embeddings: Width = 2304
    deepstack_visual_indexes: list[int] | None = None
    rope_parameters: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        parts.rope_theta(self.rope_parameters, 1)
        if self.deepstack_visual_indexes:
            raise ValueError("deepstack_visual_indexes must be empty")
        if self.out_hidden_size != self.text_size or self.hidden_size % (4 * self.num_heads):
            raise ValueError("out_hidden_size must be the text model's, and a head's size a multiple of 4")

    @staticmethod
    def of_text(text: dict[str, Any]) -> dict[str, Any]:
        rope = (text.get("rope_parameters") or {}) | (text.get("rope_scaling") or {})
        return {"rope_sections": rope.get("mrope_section") or (11, 11, 10)}

    @property
    def token_side_pixels(self) -> int:
        return self.patch_size * self.spatial_merge_size

    def build(self, builder: Builder, prefix: str) -> Tower:
        return Qwen35Tower(self, builder, f"{prefix}visual")


class _Block:
    def __init__(self, config: Qwen35TowerConfig, builder: Builder, name: str) -> None:
        size, width, self._heads = config.hidden_size, config.intermediate_size, config.num_heads
        self._before_attention = LayerNorm(builder, f"{name}.norm1", size, _EPS)
        self._qkv = Linear(builder, f"{name}.attn.qkv", 3 * size, size)
        self._out = Linear(builder, f"{name}.attn.proj", size, size)
        self._before_mlp = LayerNorm(builder, f"{name}.norm2", size, _EPS)
        self._up = Linear(builder, f"{name}.mlp.linear_fc1", width, size)
        self._down = Linear(builder, f"{name}.mlp.linear_fc2", size, width)

    def add_to(self, stream: Tensor, rope: AxialRope) -> None:
        stream += self._out(self._attend(stream, rope))
        for x in stream.split(parts.PIECE_PATCHES):
            x += self._down(functional.gelu(self._up(self._before_mlp(x)), approximate="tanh"))

    def _attend(self, stream: Tensor, rope: AxialRope) -> Tensor:
        heads = self._qkv(self._before_attention(stream)).view(len(stream), 3 * self._heads, -1)
        for piece in parts.pieces(len(stream)):
            rope.rotate(heads[piece, : 2 * self._heads], piece)
        q, k, v = heads.chunk(3, 1)
        return parts.attend(q, k, v, q.shape[-1] ** -0.5)


class Qwen35Tower(Tower):
    def __init__(self, config: Qwen35TowerConfig, builder: Builder, name: str) -> None:
        self._config, self._dtype = config, builder.dtype
        size, patch = config.hidden_size, config.patch_size
        self._embed = Linear(builder, f"{name}.patch_embed.proj", size, 3, config.temporal_patch_size, patch, patch)
        self._table = parts.parameter(builder, f"{name}.pos_embed.weight", config.num_position_embeddings, size)
        self._blocks = [_Block(config, builder, f"{name}.blocks.{index}") for index in range(config.depth)]
        merged = size * config.spatial_merge_size**2
        self._norm = LayerNorm(builder, f"{name}.merger.norm", size, _EPS)
        self._mix = Linear(builder, f"{name}.merger.linear_fc1", merged, merged)
        self._project = Linear(builder, f"{name}.merger.linear_fc2", config.text_size, merged)

    def __call__(self, image: Tensor, layers: int | None = None) -> Tensor:
        config, side = self._config, self._config.spatial_merge_size
        height, width = (pixels // config.patch_size for pixels in image.shape[:2])
        stream = self._embed(self._patches(image))
        stream += self._position_embeddings(height, width)
        theta, head_dim = parts.rope_theta(config.rope_parameters, 10_000), config.hidden_size // config.num_heads
        rope = AxialRope(*parts.places(height, width, side, image.device), head_dim, theta, groups=1)
        for block in self._blocks[:layers]:
            block.add_to(stream, rope)
        return self._project(functional.gelu(self._mix(self._norm(stream).view(len(stream) // side**2, -1))))

    def activation_bytes(self, tokens: int) -> int:
        config, item = self._config, self._dtype.itemsize
        size, pixels, patches = config.hidden_size, 3 * config.patch_size**2, tokens * config.spatial_merge_size**2
        # Six copies: the stream, q, k, v, and the attention's output in two layouts.
        most = max(6 * size * item, (1 + config.temporal_patch_size) * pixels * item + size * item)
        piece = min(patches, parts.PIECE_PATCHES) * max(8 * size, 2 * config.intermediate_size * item)
        tables = 6 * size // config.num_heads * patches + 4 * size * config.num_position_embeddings
        return patches * (4 * pixels + most) + piece + tables + tokens * config.text_size * item

    def _patches(self, image: Tensor) -> Tensor:
        """Each is a clip in which the image stands still, as [colour, frame, y, x]."""
        config = self._config
        patches = parts.by_token(parts.squares(image.to(self._dtype), config.patch_size), config.spatial_merge_size)
        return patches.permute(0, 3, 1, 2)[:, :, None].expand(-1, -1, config.temporal_patch_size, -1, -1).flatten(1)

    def _position_embeddings(self, height: int, width: int) -> Tensor:
        """The table is a square grid, which is stretched over the image."""
        side = math.isqrt(len(self._table))
        grid = self._table[: side * side].float().view(1, side, side, -1).permute(0, 3, 1, 2)
        grid = functional.interpolate(grid, (height, width), mode="bilinear", align_corners=True).to(self._dtype)
        return parts.by_token(grid[0].permute(1, 2, 0), self._config.spatial_merge_size)
