"""What a family provides: a config that declares its cache groups, and a model built from that config."""

from abc import ABC, abstractmethod
from typing import Annotated, Any, Protocol

import msgspec
from torch import Tensor

from inferd.errors import StartupError
from inferd.models.batch import Batch, Trunk
from inferd.models.builder import Builder
from inferd.models.cache_groups import CacheGroup
from inferd.models.layers.vocabulary import Vocabulary
from inferd.models.rope import Rope
from inferd.models.vision.tower import Tower, TowerConfig

Size = Annotated[int, msgspec.Meta(ge=1, le=1 << 24)]
SizeOrZero = Annotated[int, msgspec.Meta(ge=0, le=1 << 24)]
Count = Annotated[int, msgspec.Meta(ge=1, le=4096)]
Positive = Annotated[float, msgspec.Meta(gt=0)]

# These fields change nothing in what the target model caches, or are spellings of the rope.
_NOT_NUMBERS = ("max_position_embeddings", "mtp_", "mlp_only_layers", "rope_", "partial_rotary_factor")


class FamilyConfig(msgspec.Struct, kw_only=True):
    """The fields of config.json that a family reads, under their names and with transformers' defaults."""

    vocab_size: Size
    hidden_size: Size
    num_hidden_layers: Count
    num_attention_heads: Count
    max_position_embeddings: Annotated[int, msgspec.Meta(ge=1, lt=1 << 31)]
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False

    def __post_init__(self) -> None:
        self.require("attention_bias", False)

    def require(self, field: str, *supported: Any) -> None:
        """Refuses a feature that is not implemented."""
        if (value := getattr(self, field)) not in supported:
            raise StartupError(
                f"config.json has {field}={value!r}, which is not supported (only {' or '.join(map(repr, supported))})"
            )

    def check_layer_types(self, layer_types: list[str], *supported: str) -> None:
        if len(layer_types) != self.num_hidden_layers:
            raise StartupError(f"config.json lists {len(layer_types)} layer_types for {self.num_hidden_layers} layers")
        for kind in layer_types:
            if kind not in supported:
                raise StartupError(f"the layer type {kind!r} is not supported (only {' and '.join(supported)})")

    def numbers(self) -> dict[str, Any]:
        """Every setting on which the target model's results depend."""
        fields = msgspec.structs.asdict(self)
        return {name: value for name, value in fields.items() if not name.startswith(_NOT_NUMBERS)} | {
            "rope": self.rope
        }

    @property
    def rope(self) -> Rope | dict[str, Rope]:
        """One for all attention layers, or one for each type."""
        raise NotImplementedError

    @property
    def ropes(self) -> list[Rope]:
        return list(self.rope.values()) if isinstance(self.rope, dict) else [self.rope]

    @property
    def max_positions(self) -> int:
        return max(rope.max_positions(self.max_position_embeddings) for rope in self.ropes)

    @property
    def yarn_base(self) -> int | None:
        """The length from which the family's makers stretch it with YaRN, if they do."""
        return None

    def groups(self) -> list[CacheGroup]:
        """What the model keeps between steps, its MTP head's group included if it has one."""
        raise NotImplementedError

    def tower(self, settings: dict[str, Any]) -> TowerConfig:
        """From the whole of config.json. Raises StartupError with the reason why images cannot be served."""
        raise StartupError("this model takes only text")

    def build(self, builder: Builder, prefix: str, drafts: bool) -> "Model":
        """`prefix` is the checkpoint's name for the text model, and `drafts` asks for the MTP head."""
        raise NotImplementedError


class DraftHead(Protocol):
    """Row i pairs a token with the hidden state of the position before it."""

    def forward(self, tokens: Tensor, hidden: Tensor, batch: Batch) -> Tensor:
        """Hidden states [T, H] whose logits predict the tokens after `tokens`."""

    def write_kv(self, tokens: Tensor, hidden: Tensor, batch: Batch) -> None:
        """Only fills the head's cache, which is all that a prompt needs."""


class Model(ABC):
    vocabulary: Vocabulary
    mtp: DraftHead | None = None
    weights_digest = ""
    tower: Tower | None = None
    """On rank 0 alone."""

    def forward(self, tokens: Tensor, batch: Batch) -> Tensor:
        return self.top(self.trunk(tokens, batch), batch)

    @abstractmethod
    def trunk(self, tokens: Tensor, batch: Batch) -> Trunk:
        """Runs the layers before the last one that writes to the cache, which every token needs."""

    @abstractmethod
    def top(self, trunk: Trunk, batch: Batch) -> Tensor:
        """Runs the other layers, and returns the hidden states [T, H] after the final norm."""

    @abstractmethod
    def fill_cache(self, trunk: Trunk, batch: Batch) -> Tensor:
        """Leaves the cache as `top` does, and skips all that follows the last write to it.

        Returns [T, any], which is not finite for a token whose entries are not.
        """

    @abstractmethod
    def activation_bytes(self, tokens: int) -> int:
        """The most that `forward` or the MTP head holds at once, beside the kernels' own scratch memory."""

    def logits(self, hidden: Tensor) -> Tensor:
        """[N, vocabulary], whole on every rank."""
        return self.vocabulary.logits(hidden)
