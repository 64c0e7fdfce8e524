"""Qwen3.5 and 3.6, dense and with experts: Gated DeltaNet with gated attention every few layers, and an MTP head."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from inferd.models.batch import Batch, Trunk
from inferd.models.builder import Builder, exact, replicated
from inferd.models.cache_groups import AttentionGroup, CacheGroup, StateGroup
from inferd.models.family import Count, FamilyConfig, Model, Size, SizeOrZero
from inferd.models.layers.attention import Attention, AttentionStyle
from inferd.models.layers.delta_net import DeltaNet
from inferd.models.layers.feed_forward import Mlp, SparseMlp
from inferd.models.layers.pre_norm import FeedForward, PreNormStack
from inferd.models.layers.vocabulary import Embedding, Vocabulary
from inferd.models.rope import Rope, RopeTable
from inferd.models.vision.qwen3_5 import Qwen35TowerConfig
from inferd.models.vision.tower import TowerConfig
from inferd_kernels.fused import rms_norm
from inferd_kernels.matmul import linear

NORM_OFFSET = 1.0
"""The norms multiply by 1 + weight, except the one inside Gated DeltaNet."""


class HybridConfig(FamilyConfig, kw_only=True):
    num_key_value_heads: Count
    head_dim: Count = 256
    layer_types: list[str] | None = None
    full_attention_interval: Count = 4
    linear_num_key_heads: Count = 16
    linear_num_value_heads: Count = 32
    linear_key_head_dim: Count = 128
    linear_value_head_dim: Count = 128
    linear_conv_kernel_dim: Count = 4
    hidden_act: str = "silu"
    attn_output_gate: bool = True
    output_gate_type: str | None = None
    rope_theta: Any = 10_000.0
    partial_rotary_factor: Any = 0.25
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    mtp_num_hidden_layers: SizeOrZero = 0
    mtp_use_dedicated_embeddings: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("hidden_act", "silu")
        self.require("attn_output_gate", True)
        self.require("output_gate_type", None, "silu", "swish", "sigmoid")
        self.check_layer_types(self.kinds, "linear_attention", "full_attention")

    def numbers(self) -> dict[str, Any]:
        numbers = super().numbers()
        if self.output_gate_type != "sigmoid":  # The other values are names of SiLU, and stored keys have none.
            del numbers["output_gate_type"]
        return numbers

    @property
    def kinds(self) -> list[str]:
        pattern = ["linear_attention"] * (self.full_attention_interval - 1) + ["full_attention"]
        return self.layer_types or [pattern[index % len(pattern)] for index in range(self.num_hidden_layers)]

    @property
    def rope(self) -> Rope:
        defaults = {"rope_theta": self.rope_theta, "partial_rotary_factor": self.partial_rotary_factor}
        return Rope.parse(self.rope_scaling, self.rope_parameters, self.max_position_embeddings, **defaults)

    @property
    def yarn_base(self) -> int:
        return self.max_position_embeddings

    @property
    def attention(self) -> AttentionGroup:
        layers, size = self.kinds.count("full_attention"), self.head_dim
        return AttentionGroup("attention", layers, self.num_attention_heads, self.num_key_value_heads, size, size**-0.5)

    @property
    def mtp_attention(self) -> AttentionGroup:
        return replace(self.attention, name="mtp", layers=1, drafts=True)

    @property
    def attention_style(self) -> AttentionStyle:
        return AttentionStyle(eps=self.rms_norm_eps, qk_norm=True, norm_offset=NORM_OFFSET, gated=True)

    @property
    def state(self) -> StateGroup:
        return StateGroup(
            "state",
            layers=self.kinds.count("linear_attention"),
            key_heads=self.linear_num_key_heads,
            value_heads=self.linear_num_value_heads,
            key_dim=self.linear_key_head_dim,
            value_dim=self.linear_value_head_dim,
            conv_width=self.linear_conv_kernel_dim,
        )

    def groups(self) -> list[CacheGroup]:
        return [self.attention, self.state, *([self.mtp_attention] if self.mtp_num_hidden_layers else [])]

    def tower(self, settings: dict[str, Any]) -> TowerConfig:
        return Qwen35TowerConfig.parse(settings, self.hidden_size, self.vocab_size)

    def build(self, builder: Builder, prefix: str, drafts: bool) -> Model:
        return Qwen35(self, builder, prefix, drafts)

    def feed_forward(self, builder: Builder, name: str) -> FeedForward:
        raise NotImplementedError


class Qwen35Config(HybridConfig, kw_only=True):
    intermediate_size: Size

    def feed_forward(self, builder: Builder, name: str) -> FeedForward:
        return Mlp(builder, name, self.hidden_size, self.intermediate_size, "silu")


class Qwen35MoeConfig(HybridConfig, kw_only=True):
    num_experts: Count = 256
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Size = 512
    shared_expert_intermediate_size: Size = 512
    mlp_only_layers: list[int] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("mlp_only_layers", None, [])

    def feed_forward(self, builder: Builder, name: str) -> FeedForward:
        sizes = self.hidden_size, self.num_experts, self.num_experts_per_tok, self.moe_intermediate_size
        return SparseMlp(builder, name, *sizes, self.shared_expert_intermediate_size)


class MtpHead:
    """One more attention layer, on fc([norm(embed(token)); norm(hidden state before that token)])."""

    def __init__(self, config: HybridConfig, builder: Builder, embed: Embedding, rope: RopeTable) -> None:
        config.require("mtp_num_hidden_layers", 1)
        config.require("mtp_use_dedicated_embeddings", False)
        size = config.hidden_size
        self._embed, self._rope, self._eps = embed, rope, config.rms_norm_eps
        self._embedding_norm = builder.norm("mtp.pre_fc_norm_embedding", size, NORM_OFFSET)
        self._hidden_norm = builder.norm("mtp.pre_fc_norm_hidden", size, NORM_OFFSET)
        self._fc = builder.weight(exact(replicated("mtp.fc", size, 2 * size)))
        self._attention = Attention(
            builder, "mtp.layers.0.self_attn", size, config.mtp_attention, 0, config.attention_style
        )
        block = self._attention, config.feed_forward(builder, "mtp.layers.0.mlp")
        self._stack = PreNormStack(builder, "mtp", [block], size, self._eps, NORM_OFFSET)

    def forward(self, tokens: Tensor, hidden: Tensor, batch: Batch) -> Tensor:
        return self._stack(self._combine(tokens, hidden, batch), self._rope.of_batch(batch), batch)

    def write_kv(self, tokens: Tensor, hidden: Tensor, batch: Batch) -> None:
        x = self._stack.first_input(self._combine(tokens, hidden, batch))
        self._attention.write_kv(x, self._rope.of_batch(batch), batch)

    def _combine(self, tokens: Tensor, hidden: Tensor, batch: Batch) -> Tensor:
        embedded = rms_norm(batch.with_images(self._embed(tokens)), self._embedding_norm, self._eps, NORM_OFFSET)
        previous = rms_norm(hidden, self._hidden_norm, self._eps, NORM_OFFSET)
        return linear(torch.cat([embedded, previous], dim=1), self._fc)


class Qwen35(Model):
    def __init__(self, config: HybridConfig, builder: Builder, prefix: str, drafts: bool) -> None:
        size, eps, kinds = config.hidden_size, config.rms_norm_eps, config.kinds
        attention, state, style = config.attention, config.state, config.attention_style
        self._rope = RopeTable(config.rope, config.head_dim, builder.device)
        self.vocabulary = Vocabulary(builder, prefix, config.vocab_size, size, config.tie_word_embeddings)
        blocks: list[tuple[Attention | DeltaNet, FeedForward]] = []
        for index, kind in enumerate(kinds):
            name, layer = f"{prefix}.layers.{index}", kinds[:index].count(kind)
            mixer = (
                Attention(builder, f"{name}.self_attn", size, attention, layer, style)
                if kind == "full_attention"
                else DeltaNet(
                    builder, f"{name}.linear_attn", size, state, layer, eps, config.output_gate_type == "sigmoid"
                )
            )
            blocks.append((mixer, config.feed_forward(builder, f"{name}.mlp")))
        self._stack = PreNormStack(builder, prefix, blocks, size, eps, NORM_OFFSET)
        if drafts:
            self.mtp = MtpHead(config, builder, self.vocabulary.embed, self._rope)

    def trunk(self, tokens: Tensor, batch: Batch) -> Trunk:
        return self._stack.trunk(batch.with_images(self.vocabulary.embed(tokens)), self._rope.of_batch(batch), batch)

    def top(self, trunk: Trunk, batch: Batch) -> Tensor:
        return self._stack.top(trunk, batch)

    def fill_cache(self, trunk: Trunk, batch: Batch) -> Tensor:
        return self._stack.fill_cache(trunk, batch)

    def activation_bytes(self, tokens: int) -> int:
        # The MTP head's layer is like one of these, and its input takes fewer copies of the stream.
        return self._stack.activation_bytes(tokens) + tokens * self._rope.token_bytes
