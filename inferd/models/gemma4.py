"""Gemma 4's text models: sliding and global attention, with experts (26B-A4B) or per-layer embeddings (E2B, E4B)."""

from typing import Any, Literal

import msgspec
import torch
from torch import Tensor

from inferd.errors import StartupError
from inferd.models.batch import Batch, Trunk
from inferd.models.builder import Builder, exact, replicated
from inferd.models.cache_groups import AttentionGroup, CacheGroup
from inferd.models.family import Count, FamilyConfig, Model, Positive, Size, SizeOrZero
from inferd.models.layers.attention import Attention, AttentionStyle
from inferd.models.layers.feed_forward import Mixture, Mlp
from inferd.models.layers.vocabulary import Embedding, Vocabulary
from inferd.models.rope import Rope, RopeTable
from inferd.models.vision.gemma4 import Gemma4TowerConfig, UnifiedTowerConfig
from inferd.models.vision.tower import TowerConfig
from inferd.weights.tensors import Stored, normal, uniform
from inferd_kernels.fused import activate_and_multiply, rms_norm, sandwich_norm, soft_cap
from inferd_kernels.matmul import linear

SLIDING, GLOBAL = "sliding_attention", "full_attention"
_DEFAULT_ROPES = {
    SLIDING: {"rope_type": "default", "rope_theta": 10_000.0},
    GLOBAL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
}
# The stream and its norm, two branches with their norms, and the next stream and its norm.
STREAM_COPIES = 8
# Dummy blocks change the stream little, or sixty of them would magnify rounding until it decided the answer.
DUMMY_BLOCK_GAIN = 0.1


class Heads(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What transformers saves for each global layer, in place of the published `global_*` fields."""

    head_dim: Count | None = None
    num_key_value_heads: Count | None = None


class Gemma4Config(FamilyConfig, kw_only=True):
    intermediate_size: Size
    layer_types: list[str]
    tie_word_embeddings: bool = True
    hidden_activation: str = "gelu_pytorch_tanh"
    final_logit_softcapping: Positive | None = None
    use_bidirectional_attention: str | None = None
    rope_parameters: dict[str, dict[str, Any]] | None = None

    sliding_window: Size = 512
    num_key_value_heads: Count = 4
    head_dim: Count = 256
    num_global_key_value_heads: Count | None = None
    global_head_dim: Count = 512
    per_layer_config: dict[str, Heads] | None = None
    attention_k_eq_v: bool = False

    num_kv_shared_layers: SizeOrZero = 0
    use_double_wide_mlp: bool = False
    hidden_size_per_layer_input: SizeOrZero = 256
    vocab_size_per_layer_input: Size = 262_144

    enable_moe_block: bool = False
    num_experts: Count | None = None
    top_k_experts: Count | None = None
    moe_intermediate_size: Size | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("hidden_activation", "gelu_pytorch_tanh")
        self.require("use_bidirectional_attention", None, "vision")
        self.check_layer_types(self.layer_types, SLIDING, GLOBAL)
        if self.layer_types[-1] != GLOBAL:
            raise StartupError(f"the last of config.json's layer_types must be {GLOBAL}")
        if set(self.writing_layers) != set(self.layer_types):
            raise StartupError(f"num_kv_shared_layers={self.num_kv_shared_layers} leaves no layer to share KV with")
        if self.hidden_size_per_layer_input:
            self.require("vocab_size_per_layer_input", self.vocab_size)

    @property
    def writing_layers(self) -> list[str]:
        """The types of the layers that have keys and values of their own. They come first."""
        return self.layer_types[: max(0, self.num_hidden_layers - self.num_kv_shared_layers)]

    def attention(self, kind: str) -> AttentionGroup:
        heads = self._heads(kind)
        return AttentionGroup(
            name="sliding" if kind == SLIDING else "global",
            layers=self.writing_layers.count(kind),
            query_heads=self.num_attention_heads,
            kv_heads=heads.num_key_value_heads or self.num_key_value_heads,
            head_dim=heads.head_dim or self.head_dim,
            scale=1.0,
            window=self.sliding_window if kind == SLIDING else 0,
        )

    @property
    def rope(self) -> dict[str, Rope]:
        settings, kinds = self.rope_parameters or _DEFAULT_ROPES, sorted(set(self.layer_types))
        if missing := [kind for kind in kinds if kind not in settings]:
            raise StartupError(f"config.json's rope_parameters lack {missing[0]}")
        return {kind: Rope.parse(None, settings[kind], self.max_position_embeddings) for kind in kinds}

    def groups(self) -> list[CacheGroup]:
        return [self.attention(GLOBAL), self.attention(SLIDING)]

    def tower(self, settings: dict[str, Any]) -> TowerConfig:
        return Gemma4TowerConfig.parse(settings, self.hidden_size, self.vocab_size)

    def build(self, builder: Builder, prefix: str, drafts: bool) -> Model:
        return Gemma4(self, builder, prefix)

    def _heads(self, kind: str) -> Heads:
        if self.per_layer_config is None:
            kv_heads = self.num_global_key_value_heads if self.attention_k_eq_v else None
            return Heads(self.global_head_dim, kv_heads) if kind == GLOBAL else Heads()
        # The keys are layer numbers, padded with zeros to one length.
        by_layer = {key.lstrip("0") or "0": heads for key, heads in self.per_layer_config.items()}
        found = {by_layer.get(str(index), Heads()) for index, one in enumerate(self.layer_types) if one == kind}
        if len(found) > 1:
            raise StartupError(f"a per_layer_config whose {kind} layers differ from one another is not supported")
        return found.pop() if found else Heads()


class Gemma4UnifiedConfig(Gemma4Config, kw_only=True):
    """The 12B only projects images and sound. Its text model is the plain one, with other defaults."""

    sliding_window: Size = 1024
    hidden_size_per_layer_input: SizeOrZero = 0

    def __post_init__(self) -> None:
        self.require("hidden_size_per_layer_input", 0)
        self.require("enable_moe_block", False)
        super().__post_init__()

    def tower(self, settings: dict[str, Any]) -> TowerConfig:
        return UnifiedTowerConfig.parse(settings, self.hidden_size, self.vocab_size)


class RoutedBranch:
    """The experts that run beside a layer's MLP."""

    def __init__(self, config: Gemma4Config, builder: Builder, name: str) -> None:
        size, count, self._eps = config.hidden_size, config.num_experts, config.rms_norm_eps
        top_k, width = config.top_k_experts, config.moe_intermediate_size
        if not (count and top_k and width):
            raise StartupError("enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size")
        self._router_norm = builder.tensor(Stored(f"{name}.router.scale", (size,), torch.float32, normal(0.1, 1)))
        self._router_norm *= size**-0.5
        self._router = builder.weight(exact(replicated(f"{name}.router.proj", count, size)))
        scales = builder.tensor(Stored(f"{name}.router.per_expert_scale", (count,), builder.dtype, normal(0.1, 1)))
        self.mixture = Mixture(
            builder, name, size, count=count, top_k=top_k, width=width, activation="gelu_tanh", scales=scales
        )
        self._norm_before = builder.norm(f"{name}.pre_feedforward_layernorm_2", size)
        self._norm_after = builder.norm(f"{name}.post_feedforward_layernorm_2", size)
        self._dense_norm = builder.norm(f"{name}.post_feedforward_layernorm_1", size)

    def __call__(self, stream: Tensor, dense: Tensor) -> Tensor:
        logits = linear(rms_norm(stream, self._router_norm, self._eps), self._router)
        routed = self.mixture(rms_norm(stream, self._norm_before, self._eps), logits)
        return rms_norm(dense, self._dense_norm, self._eps).add_(rms_norm(routed, self._norm_after, self._eps))


class PerLayerInputs:
    """A second, narrow embedding for each layer, mixed with a projection of the main one."""

    def __init__(self, config: Gemma4Config, builder: Builder, prefix: str) -> None:
        self._width = width = config.hidden_size_per_layer_input
        total = config.num_hidden_layers * width
        self._embed = Embedding(builder, f"{prefix}.embed_tokens_per_layer", config.vocab_size, total, width**-0.5)
        self._embed_scale = _rounded(width**0.5, builder.dtype)
        self._projection = builder.weight(replicated(f"{prefix}.per_layer_model_projection", total, config.hidden_size))
        self._norm = builder.norm(f"{prefix}.per_layer_projection_norm", width)
        # The projection is divided by the root of the hidden size, which only the norm's epsilon can notice.
        self._eps = config.rms_norm_eps * config.hidden_size
        self.token_bytes = 3 * total * builder.dtype.itemsize

    def __call__(self, tokens: Tensor, stream: Tensor) -> Tensor:
        """[T, layers, width]"""
        shape = (tokens.shape[0], -1, self._width)
        inputs = rms_norm(linear(stream, self._projection).view(shape), self._norm, self._eps)
        return inputs.add_(self._embed(tokens).view(shape), alpha=self._embed_scale).mul_(2**-0.5)


class Layer:
    """Each block lies between two norms. A layer is given its input's norm, and computes the next layer's."""

    def __init__(self, config: Gemma4Config, builder: Builder, prefix: str, index: int) -> None:
        name, size, self._eps = f"{prefix}.layers.{index}", config.hidden_size, config.rms_norm_eps
        self.kind = kind = config.layer_types[index]
        shares_kv = index >= len(config.writing_layers)
        projects: Literal["qkv", "qk"] = "qk" if config.attention_k_eq_v and kind == GLOBAL else "qkv"
        style = AttentionStyle(eps=self._eps, qk_norm=True, v_norm=True, projects="q" if shares_kv else projects)
        # A layer that shares KV reads that of the last layer of its type that wrote any.
        writers = [layer for layer, one in enumerate(config.writing_layers[: index + 1]) if one == kind]
        group, writer = config.attention(kind), f"{prefix}.layers.{writers[-1]}.self_attn"
        self.attention = Attention(builder, f"{name}.self_attn", size, group, len(writers) - 1, style, writer)
        self._after_attention = builder.norm(f"{name}.post_attention_layernorm", size, dummy_gain=DUMMY_BLOCK_GAIN)

        width = config.intermediate_size * (2 if shares_kv and config.use_double_wide_mlp else 1)
        self._before_mlp = builder.norm(f"{name}.pre_feedforward_layernorm", size)
        self._mlp = Mlp(builder, f"{name}.mlp", size, width, "gelu_tanh")
        self._routed = RoutedBranch(config, builder, name) if config.enable_moe_block else None
        self._after_mlp = builder.norm(f"{name}.post_feedforward_layernorm", size, dummy_gain=DUMMY_BLOCK_GAIN)

        if narrow := config.hidden_size_per_layer_input:
            self._input_gate = builder.weight(replicated(f"{name}.per_layer_input_gate", narrow, size))
            self._input_projection = builder.weight(replicated(f"{name}.per_layer_projection", size, narrow))
            self._after_input = builder.norm(f"{name}.post_per_layer_input_norm", size, dummy_gain=DUMMY_BLOCK_GAIN)
        self._scalar = builder.scalar(f"{name}.layer_scalar", uniform(0.98, 1.02))
        if index + 1 < config.num_hidden_layers:
            self._next_norm = builder.norm(f"{prefix}.layers.{index + 1}.input_layernorm", size)
        else:  # Dummy values of both signs keep the tied head from always repeating the last token.
            self._next_norm = builder.tensor(Stored(f"{prefix}.norm.weight", (size,), builder.dtype, normal(1)))

    def __call__(
        self, x: Tensor, stream: Tensor, own_input: Tensor | None, cos_sin: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        x = self.attention(x, cos_sin, batch)
        x, stream = sandwich_norm(x, stream, self._after_attention, self._before_mlp, self._eps)
        x, last_norm = self._mlp(x), self._after_mlp
        if self._routed:
            x = self._routed(stream, x)
        if own_input is not None:
            x, stream = sandwich_norm(x, stream, self._after_mlp, None, self._eps)
            x = activate_and_multiply(linear(stream, self._input_gate), own_input, "gelu_tanh")
            x, last_norm = linear(x, self._input_projection), self._after_input
        return sandwich_norm(x, stream, last_norm, self._next_norm, self._eps, self._scalar)

    def activation_bytes(self, tokens: int) -> int:
        routed = self._routed.mixture.activation_bytes(tokens) if self._routed else 0
        return max(self.attention.activation_bytes(tokens), self._mlp.activation_bytes(tokens), routed)


class Gemma4(Model):
    def __init__(self, config: Gemma4Config, builder: Builder, prefix: str) -> None:
        size, self._eps, self._cap = config.hidden_size, config.rms_norm_eps, config.final_logit_softcapping
        self._ropes = {
            kind: RopeTable(rope, config.attention(kind).head_dim, builder.device) for kind, rope in config.rope.items()
        }
        self.vocabulary = Vocabulary(builder, prefix, config.vocab_size, size, config.tie_word_embeddings)
        self._embed_scale = _rounded(size**0.5, builder.dtype)
        self._inputs = PerLayerInputs(config, builder, prefix) if config.hidden_size_per_layer_input else None
        self._first_norm = builder.norm(f"{prefix}.layers.0.input_layernorm", size)
        self._layers = [Layer(config, builder, prefix, index) for index in range(config.num_hidden_layers)]
        self._last_writer = len(config.writing_layers) - 1
        self._token_bytes = (
            STREAM_COPIES * size * builder.dtype.itemsize
            + sum(rope.token_bytes for rope in self._ropes.values())
            + (self._inputs.token_bytes if self._inputs else 0)
        )

    def trunk(self, tokens: Tensor, batch: Batch) -> Trunk:
        stream = batch.with_images(self.vocabulary.embed(tokens).mul_(self._embed_scale))
        own_inputs = self._inputs(tokens, stream) if self._inputs else None
        tables = [rope(batch.positions) for rope in self._ropes.values()]
        start = rms_norm(stream, self._first_norm, self._eps), stream, own_inputs, *tables
        return self._run(range(self._last_writer), start, batch)

    def top(self, trunk: Trunk, batch: Batch) -> Tensor:
        return self._run(range(self._last_writer, len(self._layers)), trunk, batch)[0]

    def fill_cache(self, trunk: Trunk, batch: Batch) -> Tensor:
        (x, _, _, *tables), layer = trunk, self._layers[self._last_writer]
        return layer.attention.fill_cache(x, dict(zip(self._ropes, tables, strict=True))[layer.kind], batch)

    def _run(self, layers: range, state: Trunk, batch: Batch) -> Trunk:
        """`state` has the next layer's normed input, the stream, the layers' own inputs, and the rope tables."""
        x, stream, own_inputs, *tables = state
        cos_sin = dict(zip(self._ropes, tables, strict=True))
        for index in layers:
            layer, own_input = self._layers[index], None if own_inputs is None else own_inputs[:, index]
            x, stream = layer(x, stream, own_input, cos_sin[layer.kind], batch)
        return x, stream, own_inputs, *tables

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.vocabulary.logits(hidden)
        return soft_cap(logits, self._cap) if self._cap else logits

    def activation_bytes(self, tokens: int) -> int:
        return tokens * self._token_bytes + max(layer.activation_bytes(tokens) for layer in self._layers)


def _rounded(value: float, dtype: torch.dtype) -> float:
    """The models were trained with their embeddings' scales in the weights' precision."""
    return torch.tensor(value, dtype=dtype).item()
