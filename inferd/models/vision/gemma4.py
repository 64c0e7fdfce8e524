"""Gemma 4's vision towers: a transformer on patches that are then averaged, or in the 12B only a projection."""

from typing import Any, ClassVar, Literal

from torch import Tensor
from torch.nn import functional

from inferd.models.builder import Builder
from inferd.models.vision import parts
from inferd.models.vision.parts import AxialRope, LayerNorm, Linear, rms_norm
from inferd.models.vision.tower import Positive, Small, TokenId, Tower, TowerConfig, Width
from inferd.weights.tensors import normal

_LAYER_NORM_EPS = 1e-5
_DUMMY_CLIP = 8.0


class _GemmaTowerConfig(TowerConfig, kw_only=True):
    first_tensor: ClassVar[str] = "embed_vision.embedding_projection.weight"

    image_token_id: TokenId = 258_880
    patch_size: Small = 16
    pooling_kernel_size: Small = 3
    rms_norm_eps: Positive = 1e-6

    @staticmethod
    def of_text(text: dict[str, Any]) -> dict[str, Any]:
        is_mutual = text.get("use_bidirectional_attention") == "vision"
        return {"is_mutual": is_mutual, "pad_token_id": text.get("pad_token_id") or 0}

    @property
    def token_side_pixels(self) -> int:
        return self.patch_size * self.pooling_kernel_size


class Gemma4TowerConfig(_GemmaTowerConfig, kw_only=True):
    hidden_size: Width = 768
    intermediate_size: Width = 3072
    num_hidden_layers: Small = 16
    num_attention_heads: Small = 12
    num_key_value_heads: Small = 12
    head_dim: Small = 64
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    rope_parameters: dict[str, Any] | None = None
    position_embedding_size: Width = 10_240
    use_clipped_linears: bool = False
    standardize: bool = False

    def __post_init__(self) -> None:
        parts.rope_theta(self.rope_parameters, 1)
        if self.num_key_value_heads != self.num_attention_heads or self.head_dim % 4:
            raise ValueError("each head needs keys and values of its own, and a size that is a multiple of 4")

    @property
    def most_tokens(self) -> int:
        return self.position_embedding_size // self.pooling_kernel_size

    def build(self, builder: Builder, prefix: str) -> Tower:
        return Gemma4Tower(self, builder, prefix)


class UnifiedTowerConfig(_GemmaTowerConfig, kw_only=True):
    mm_embed_dim: Width = 3840
    mm_posemb_size: Width = 1120

    @property
    def most_tokens(self) -> int:
        return self.mm_posemb_size

    def build(self, builder: Builder, prefix: str) -> Tower:
        return UnifiedTower(self, builder, prefix)


class _Projection:
    """Into the text model's stream."""

    def __init__(self, config: _GemmaTowerConfig, builder: Builder, prefix: str, size: int) -> None:
        self._linear = Linear(builder, f"{prefix}embed_vision.embedding_projection", config.text_size, size, bias=False)
        self._eps = config.rms_norm_eps

    def __call__(self, x: Tensor) -> Tensor:
        return self._linear(rms_norm(x, None, self._eps))


class _ClippedLinear:
    """The small models were trained with bounds on each product's input and output."""

    def __init__(self, config: Gemma4TowerConfig, builder: Builder, name: str, outputs: int, inputs: int) -> None:
        self._linear = Linear(builder, f"{name}.linear", outputs, inputs, bias=False)
        self._bounds = [
            builder.scalar(f"{name}.{side}_{end}", normal(0, dummy))
            for side in ("input", "output")
            for end, dummy in (("min", -_DUMMY_CLIP), ("max", _DUMMY_CLIP))
            if config.use_clipped_linears
        ]

    def __call__(self, x: Tensor) -> Tensor:
        if not self._bounds:
            return self._linear(x)
        lowest_input, highest_input, lowest_output, highest_output = self._bounds
        return self._linear(x.clamp(lowest_input, highest_input)).clamp_(lowest_output, highest_output)


class _Layer:
    def __init__(self, config: Gemma4TowerConfig, builder: Builder, name: str) -> None:
        size, width, head_dim = config.hidden_size, config.intermediate_size, config.head_dim
        self._head_dim, self._eps, inner = head_dim, config.rms_norm_eps, config.num_attention_heads * head_dim
        self._qkv = [_ClippedLinear(config, builder, f"{name}.self_attn.{x}_proj", inner, size) for x in "qkv"]
        self._head_norms = [
            builder.norm(f"{name}.self_attn.q_norm", head_dim, dummy_gain=head_dim**-0.5),
            builder.norm(f"{name}.self_attn.k_norm", head_dim),
            None,
        ]
        self._out = _ClippedLinear(config, builder, f"{name}.self_attn.o_proj", size, inner)
        self._gate = _ClippedLinear(config, builder, f"{name}.mlp.gate_proj", width, size)
        self._up = _ClippedLinear(config, builder, f"{name}.mlp.up_proj", width, size)
        self._down = _ClippedLinear(config, builder, f"{name}.mlp.down_proj", size, width)
        self._before_attention, self._after_attention, self._before_mlp, self._after_mlp = (
            builder.norm(f"{name}.{where}_layernorm", size)
            for where in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        )

    def add_to(self, stream: Tensor, rope: AxialRope) -> None:
        stream += rms_norm(self._out(self._attend(stream, rope)), self._after_attention, self._eps)
        for piece in stream.split(parts.PIECE_PATCHES):
            piece += rms_norm(self._mlp(rms_norm(piece, self._before_mlp, self._eps)), self._after_mlp, self._eps)

    def _attend(self, stream: Tensor, rope: AxialRope) -> Tensor:
        x = rms_norm(stream, self._before_attention, self._eps)
        q, k, v = (
            rms_norm(project(x).view(len(x), -1, self._head_dim), norm, self._eps)
            for project, norm in zip(self._qkv, self._head_norms, strict=True)
        )
        for piece in parts.pieces(len(x)):
            rope.rotate(q[piece], piece)
            rope.rotate(k[piece], piece)
        return parts.attend(q, k, v, 1.0)

    def _mlp(self, x: Tensor) -> Tensor:
        return self._down(functional.gelu(self._gate(x), approximate="tanh").mul_(self._up(x)))


class Gemma4Tower(Tower):
    def __init__(self, config: Gemma4TowerConfig, builder: Builder, prefix: str) -> None:
        self._config, self._dtype = config, builder.dtype
        name, size = f"{prefix}vision_tower", config.hidden_size
        self._embed = Linear(builder, f"{name}.patch_embedder.input_proj", size, 3 * config.patch_size**2, bias=False)
        table = f"{name}.patch_embedder.position_embedding_table"
        self._tables = parts.parameter(builder, table, 2, config.position_embedding_size, size)
        self._layers = [_Layer(config, builder, f"{name}.encoder.layers.{n}") for n in range(config.num_hidden_layers)]
        if config.standardize:
            self._bias = parts.parameter(builder, f"{name}.std_bias", size)
            self._scale = parts.parameter(builder, f"{name}.std_scale", size, mean=1)
        self._project = _Projection(config, builder, prefix, size)

    def __call__(self, image: Tensor, layers: int | None = None) -> Tensor:
        config, side = self._config, self._config.pooling_kernel_size
        grid = parts.squares((image - 0.5).mul_(2).to(self._dtype), config.patch_size)
        rows, columns = parts.places(grid.shape[0], grid.shape[1], side, image.device)
        stream = self._embed(parts.by_token(grid, side).flatten(1))
        stream += self._tables[0, columns] + self._tables[1, rows]
        rope = AxialRope(columns, rows, config.head_dim, parts.rope_theta(config.rope_parameters, 100), groups=2)
        for layer in self._layers[:layers]:
            layer.add_to(stream, rope)
        # These values would overflow float16.
        pooled = stream.unflatten(0, (-1, side**2)).float().mean(1).mul_(config.hidden_size**0.5)
        if config.standardize:
            pooled = (pooled - self._bias) * self._scale
        return self._project(pooled.to(self._dtype))

    def activation_bytes(self, tokens: int) -> int:
        config, item = self._config, self._dtype.itemsize
        size = max(config.hidden_size, config.num_attention_heads * config.head_dim)
        pixels, patches = 3 * config.patch_size**2, tokens * config.pooling_kernel_size**2
        # Seven copies: the stream, its norm, q, k, v, and the attention's output in two layouts.
        each = pixels * (4 + item) + max(7 * size * item, 4 * pixels + size * item) + 6 * config.head_dim
        piece = min(patches, parts.PIECE_PATCHES) * max(4 * size, 2 * config.intermediate_size * item)
        return patches * each + piece + tokens * config.text_size * item


class UnifiedTower(Tower):
    def __init__(self, config: UnifiedTowerConfig, builder: Builder, prefix: str) -> None:
        self._config, self._dtype = config, builder.dtype
        name, size, pixels = f"{prefix}vision_embedder", config.mm_embed_dim, 3 * config.token_side_pixels**2
        self._pixel_norm = LayerNorm(builder, f"{name}.patch_ln1", pixels, _LAYER_NORM_EPS)
        self._embed = Linear(builder, f"{name}.patch_dense", size, pixels)
        self._patch_norm = LayerNorm(builder, f"{name}.patch_ln2", size, _LAYER_NORM_EPS)
        self._tables = parts.parameter(builder, f"{name}.pos_embedding", config.mm_posemb_size, 2, size)
        self._norm = LayerNorm(builder, f"{name}.pos_norm", size, _LAYER_NORM_EPS)
        self._project = _Projection(config, builder, prefix, size)

    def __call__(self, image: Tensor, layers: int | None = None) -> Tensor:
        grid = parts.squares(image.to(self._dtype), self._config.token_side_pixels).flatten(2)
        x = self._patch_norm(self._embed(self._pixel_norm(grid)))
        x += self._tables[None, : grid.shape[1], 0] + self._tables[: grid.shape[0], None, 1]
        return self._project(self._norm(x.flatten(0, 1)))

    def activation_bytes(self, tokens: int) -> int:
        config, item = self._config, self._dtype.itemsize
        pixels = 3 * config.token_side_pixels**2
        return tokens * (pixels * (4 + 2 * item) + (4 * config.mm_embed_dim + config.text_size) * item)
