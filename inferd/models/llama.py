"""Llama, and Qwen3, which is Llama with a norm on each head's query and key, and may have experts."""

from typing import Any, ClassVar

from torch import Tensor

from inferd.errors import StartupError
from inferd.models.batch import Batch, Trunk
from inferd.models.builder import Builder
from inferd.models.cache_groups import AttentionGroup, CacheGroup
from inferd.models.family import Count, FamilyConfig, Model, Size
from inferd.models.layers.attention import Attention, AttentionStyle
from inferd.models.layers.feed_forward import Mlp, SparseMlp
from inferd.models.layers.pre_norm import FeedForward, PreNormStack
from inferd.models.layers.vocabulary import Vocabulary
from inferd.models.rope import Rope, RopeTable


class LlamaConfig(FamilyConfig, kw_only=True):
    qk_norm: ClassVar[bool] = False

    intermediate_size: Size
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    hidden_act: str = "silu"
    mlp_bias: bool = False
    rope_theta: Any = 10_000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("hidden_act", "silu")
        self.require("mlp_bias", False)

    @property
    def rope(self) -> Rope:
        rope = Rope.parse(
            self.rope_scaling, self.rope_parameters, self.max_position_embeddings, rope_theta=self.rope_theta
        )
        if rope.partial_rotary_factor != 1:
            raise StartupError("config.json has a partial_rotary_factor, which is not supported for this family")
        return rope

    @property
    def attention(self) -> AttentionGroup:
        heads = self.num_attention_heads
        head_dim = self.head_dim or max(1, self.hidden_size // heads)
        kv_heads = self.num_key_value_heads or heads
        return AttentionGroup("attention", self.num_hidden_layers, heads, kv_heads, head_dim, head_dim**-0.5)

    def groups(self) -> list[CacheGroup]:
        return [self.attention]

    def build(self, builder: Builder, prefix: str, drafts: bool) -> Model:
        return Llama(self, builder, prefix)

    def feed_forward(self, builder: Builder, name: str) -> FeedForward:
        return Mlp(builder, name, self.hidden_size, self.intermediate_size, "silu")


class Qwen3Config(LlamaConfig, kw_only=True):
    qk_norm: ClassVar[bool] = True

    head_dim: Count | None = 128
    use_sliding_window: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("use_sliding_window", False)

    @property
    def yarn_base(self) -> int:
        # The first releases were trained on 32,768 tokens, and declare 8,192 more to leave room for a reply.
        return 32_768 if self.max_position_embeddings == 40_960 else self.max_position_embeddings


class Qwen3MoeConfig(Qwen3Config, kw_only=True):
    head_dim: Count | None = None
    num_key_value_heads: Count | None = 4
    intermediate_size: Size = 6144
    num_experts: Count = 128
    num_local_experts: Count | None = None
    """What transformers saves in place of `num_experts`."""
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Size = 768
    norm_topk_prob: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("norm_topk_prob", True)
        self.num_experts, self.num_local_experts = self.num_local_experts or self.num_experts, None

    def feed_forward(self, builder: Builder, name: str) -> FeedForward:
        sizes = self.hidden_size, self.num_experts, self.num_experts_per_tok, self.moe_intermediate_size
        return SparseMlp(builder, name, *sizes)


class Llama(Model):
    def __init__(self, config: LlamaConfig, builder: Builder, prefix: str) -> None:
        size, group = config.hidden_size, config.attention
        style = AttentionStyle(eps=config.rms_norm_eps, qk_norm=config.qk_norm)
        self._rope = RopeTable(config.rope, group.head_dim, builder.device)
        self.vocabulary = Vocabulary(builder, prefix, config.vocab_size, size, config.tie_word_embeddings)
        blocks = [
            (
                Attention(builder, f"{prefix}.layers.{index}.self_attn", size, group, index, style),
                config.feed_forward(builder, f"{prefix}.layers.{index}.mlp"),
            )
            for index in range(config.num_hidden_layers)
        ]
        self._stack = PreNormStack(builder, prefix, blocks, size, config.rms_norm_eps)

    def trunk(self, tokens: Tensor, batch: Batch) -> Trunk:
        return self._stack.trunk(self.vocabulary.embed(tokens), self._rope(batch.positions), batch)

    def top(self, trunk: Trunk, batch: Batch) -> Tensor:
        return self._stack.top(trunk, batch)

    def fill_cache(self, trunk: Trunk, batch: Batch) -> Tensor:
        return self._stack.fill_cache(trunk, batch)

    def activation_bytes(self, tokens: int) -> int:
        return self._stack.activation_bytes(tokens) + tokens * self._rope.token_bytes
