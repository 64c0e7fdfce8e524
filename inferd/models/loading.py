"""From a model's name to its description, its memory needs and, at last, its weights."""

import sys
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import msgspec
import torch
from tqdm import tqdm

from inferd.config import EngineConfig
from inferd.errors import StartupError
from inferd.models.builder import Builder
from inferd.models.cache_groups import CacheGroup
from inferd.models.family import FamilyConfig, Model
from inferd.models.gemma4 import Gemma4Config
from inferd.models.llama import LlamaConfig, Qwen3Config
from inferd.models.qwen3_5 import Qwen35Config, Qwen35MoeConfig
from inferd.models.shard import Shard
from inferd.weights.checkpoint import Checkpoint
from inferd.weights.dummy import DummyTensors
from inferd.weights.files import ModelFiles
from inferd.weights.formats import select_scheme
from inferd.weights.tensors import Tensors

FAMILIES: dict[str, type[FamilyConfig]] = {
    "llama": LlamaConfig,
    "qwen3": Qwen3Config,
    "qwen3_5": Qwen35Config,
    "qwen3_5_moe": Qwen35MoeConfig,
    "gemma4": Gemma4Config,
}
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


@dataclass(frozen=True)
class ModelSpec:
    family: str
    vocab_size: int
    hidden_size: int
    max_positions: int
    dtype: torch.dtype
    groups: tuple[CacheGroup, ...]
    identity: str
    """All of the config, dtype and quantisation that affects the numbers. MTP and the number of ranks do not."""


class _Envelope(msgspec.Struct):
    """The fields that may stand at the top of config.json or in its text_config."""

    model_type: str = ""
    architectures: list[str] | None = None
    text_config: dict[str, Any] | None = None
    quantization_config: dict[str, Any] | None = None
    dtype: str | None = None
    torch_dtype: str | None = None


class ModelSource:
    """A model of which only the config has been read."""

    def __init__(self, config: EngineConfig, device_type: str) -> None:
        self._files = ModelFiles(config.model)
        self._dummy, self._drafts = config.load_format == "dummy", config.num_speculative_tokens > 0
        settings = self._files.config()
        outer = _convert(settings, _Envelope)
        text = outer.text_config or settings
        inner = _convert(text, _Envelope)
        family = _family(outer)
        # transformers ties the head by the outer config's word.
        tied = {key: settings[key] for key in ("tie_word_embeddings",) if key in settings}
        self._config = _convert(text | tied, FAMILIES[family])
        self._prefix = "model.language_model" if outer.text_config else "model"
        self._scheme = select_scheme(outer.quantization_config or inner.quantization_config, config.quantization)
        stored_dtype = inner.dtype or inner.torch_dtype or outer.dtype or outer.torch_dtype or "bfloat16"
        dtype = config.dtype if config.dtype != "auto" else "float32" if device_type == "cpu" else stored_dtype
        if dtype not in DTYPES:
            raise StartupError(f"config.json's dtype {dtype!r} is not supported; pass --dtype {'|'.join(DTYPES)}")
        groups = [g for g in self._config.groups() if g.layers and (self._drafts or g.kind != "optional")]
        if self._drafts and all(group.kind != "optional" for group in groups):
            raise StartupError(f"MTP needs a Qwen3.5 or 3.6 model that declares a head, and this {family} has none")
        identity = [family, self._config.numbers(), dtype, self._scheme.identity]
        self.spec = ModelSpec(
            family=family,
            vocab_size=self._config.vocab_size,
            hidden_size=self._config.hidden_size,
            max_positions=self._config.max_position_embeddings,
            dtype=DTYPES[dtype],
            groups=tuple(groups),
            identity=msgspec.json.encode(identity, order="sorted").decode(),
        )
        self._plans: dict[Shard, tuple[Builder, Model]] = {}
        self._plan(Shard())
        self._check_ranks(config.tensor_parallel_size)

    @property
    def parameters(self) -> int:
        """Of the text model, with its MTP head if drafts were asked for."""
        return self._plan(Shard())[0].parameters

    def weight_bytes(self, rank_count: int) -> int:
        """On one rank."""
        return self._plan(Shard(0, rank_count))[0].size_bytes

    def activation_bytes(self, tokens: int, rank_count: int) -> int:
        """A bound on a forward pass's transient GPU memory on one rank, without logits and the mixers' scratch."""
        builder, model = self._plan(Shard(0, rank_count))
        return model.activation_bytes(tokens) + builder.scratch_bytes(tokens)

    def load(self, device: torch.device | str, shard: Shard) -> Model:
        """Every rank calls this at the same time."""
        device = torch.device(device)
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())  # The reading threads have no current device.
        self._check_ranks(shard.size)
        with ExitStack() as stack:
            tensors: Tensors = DummyTensors(device) if self._dummy else self._open_checkpoint(stack, device, shard)
            progress = tqdm(
                desc="Loading weights",
                total=self._plan(shard)[0].size_bytes,
                unit="B",
                unit_scale=True,
                disable=shard.rank > 0,
                mininterval=0.2 if sys.stderr.isatty() else 5,
            )
            builder = Builder(self._scheme, shard, self.spec.dtype, tensors, stack.enter_context(progress).update)
            model = self._config.build(builder, self._prefix, self._drafts)
            if isinstance(tensors, Checkpoint):
                tensors.refuse_leftovers()
            model.weights_digest = tensors.digest()
        if device.type == "cuda":
            torch.cuda.empty_cache()
        return model

    def _open_checkpoint(self, stack: ExitStack, device: torch.device, shard: Shard) -> Checkpoint:
        checkpoint = stack.enter_context(Checkpoint(self._files.weight_paths(), device, shard))
        if self._drafts and not checkpoint.has_module("mtp"):
            raise StartupError(
                "config.json declares an MTP head, but the checkpoint has no mtp.* tensors; "
                "start without --speculative-config"
            )
        return checkpoint

    def _plan(self, shard: Shard) -> tuple[Builder, Model]:
        if shard not in self._plans:
            builder = Builder(self._scheme, shard, self.spec.dtype)
            self._plans[shard] = builder, self._config.build(builder, self._prefix, self._drafts)
        return self._plans[shard]

    def _check_ranks(self, rank_count: int) -> None:
        if obstacle := self._obstacle(rank_count):
            heads = self._config.num_attention_heads
            sizes = [size for size in range(1, heads + 1) if heads % size == 0 and not self._obstacle(size)]
            raise StartupError(
                f"--tensor-parallel-size {rank_count} does not divide this model: {obstacle}. "
                f"The sizes that work are {', '.join(map(str, sizes))}"
            )

    def _obstacle(self, rank_count: int) -> str | None:
        """Why the model cannot be cut for so many ranks. Shares are equal, so two ranks show every misalignment."""
        try:
            for rank in range(min(rank_count, 2)):
                self._plan(Shard(rank, rank_count))
        except StartupError as error:
            return str(error)
        return None if rank_count > 0 else "it needs at least one rank"


def open_model(config: EngineConfig, device_type: str) -> ModelSource:
    """Reads config.json alone, and raises StartupError for whatever in it or in the flags cannot be served."""
    return ModelSource(config, device_type)


def _convert(settings: dict[str, Any], kind: Any) -> Any:
    try:
        return msgspec.convert(settings, kind)
    except msgspec.ValidationError as error:
        raise StartupError(f"config.json is not valid: {error}") from error


def _family(envelope: _Envelope) -> str:
    family, architectures = envelope.model_type.removesuffix("_text"), envelope.architectures or []
    generates = all(name.endswith(("ForCausalLM", "ForConditionalGeneration")) for name in architectures)
    if family not in FAMILIES or not generates:
        raise StartupError(
            f"the architecture {architectures} (model_type {envelope.model_type!r}) is not supported; "
            f"inferd runs language models of the types {', '.join(FAMILIES)}"
        )
    return family
