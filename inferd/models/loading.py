"""From a model's name to its description, its memory needs and, at last, its weights."""

import logging
import sys
from contextlib import ExitStack
from dataclasses import dataclass, replace

import msgspec
import torch
from tqdm import tqdm

from inferd.config import EngineConfig
from inferd.errors import StartupError
from inferd.images.processing import largest_image_tokens
from inferd.models.builder import Builder
from inferd.models.cache_groups import CacheGroup
from inferd.models.config_file import read_config
from inferd.models.family import Model
from inferd.models.shard import Shard
from inferd.models.vision.tower import Tower, TowerConfig
from inferd.weights.checkpoint import Checkpoint
from inferd.weights.dummy import DummyTensors
from inferd.weights.files import ModelFiles, WeightFiles
from inferd.weights.schemes import select_scheme
from inferd.weights.tensors import Tensors

log = logging.getLogger("inferd")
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


class ModelSource:
    """A model of which only the config has been read. Loading corrects `spec` and the sizes by what is stored."""

    def __init__(self, config: EngineConfig, device_type: str) -> None:
        self._files = ModelFiles.of_model(config)
        self._dummy, self._drafts = config.load_format == "dummy", config.num_speculative_tokens > 0
        file = read_config(self._files.with_settings(), config.hf_overrides)
        family, self._config, self._prefix = file.family, file.text, file.prefix
        self._scheme = select_scheme(file.quantization_config, config.quantization)
        self._scales_kv = self._scheme.has_kv_scales and config.kv_cache_dtype == "fp8"
        if file.unknown_fields:
            log.warning(
                "inferd does not know these fields of config.json, and ignores them: %.500r", file.unknown_fields
            )
        dtype = config.dtype if config.dtype != "auto" else "float32" if device_type == "cpu" else file.dtype
        if dtype not in DTYPES:
            raise StartupError(f"config.json's dtype {dtype!r} is not supported; pass --dtype {'|'.join(DTYPES)}")
        groups = [g for g in self._config.groups() if g.layers and (self._drafts or g.kind != "optional")]
        if self._drafts and all(group.kind != "optional" for group in groups):
            raise StartupError(f"MTP needs a Qwen3.5 or 3.6 model that declares a head, and this {family} has none")
        self.spec = ModelSpec(
            family=family,
            vocab_size=self._config.vocab_size,
            hidden_size=self._config.hidden_size,
            max_positions=self._config.max_positions,
            dtype=DTYPES[dtype],
            groups=tuple(groups),
            identity=self._identity(family, DTYPES[dtype]),
        )
        self._plans: dict[Shard, tuple[Builder, Model]] = {}
        self._plan(Shard())
        self._check_ranks(config.tensor_parallel_size)
        self.image_tokens = config.max_image_tokens or largest_image_tokens(self._files.folder, config) or 0
        """The most in one image."""
        self.tower: TowerConfig | None = None
        self.why_no_images = "the server was started with --language-model-only, or with a limit of 0 images"
        try:
            tower = self._config.tower(file.settings)
            self.tower = None if config.language_model_only else tower
        except StartupError as error:
            self.leave_out_tower(str(error))

    def leave_out_tower(self, why: str) -> None:
        self.tower, self.why_no_images = None, why

    @property
    def parameters(self) -> int:
        """Of the text model, with its MTP head if drafts were asked for."""
        return self._plan(Shard())[0].parameters

    def stretching_flag(self, tokens: int) -> str | None:
        """The flag that lets the model take so many tokens, for the families that are meant to be stretched."""
        if not (base := self._config.yarn_base):
            return None
        rope = {"rope_type": "yarn", "factor": float(-(-tokens // base)), "original_max_position_embeddings": base}
        return f"--hf-overrides '{msgspec.json.encode({'rope_parameters': rope}).decode()}'"

    def weight_bytes(self, rank_count: int) -> int:
        """On one rank."""
        return self._plan(Shard(0, rank_count))[0].size_bytes

    def activation_bytes(self, tokens: int, rank_count: int) -> int:
        """A bound on a forward pass's transient GPU memory on one rank, without logits and the mixers' scratch."""
        builder, model = self._plan(Shard(0, rank_count))
        return model.activation_bytes(tokens) + builder.scratch_bytes(tokens)

    def mean_product_weights(self, rank_count: int) -> float:
        return self._plan(Shard(0, rank_count))[0].mean_product_weights()

    def tower_bytes(self, image_tokens: int) -> tuple[int, int]:
        """The tower's weights, and a bound on its transient memory for an image of so many tokens."""
        assert self.tower is not None
        builder = Builder(self._scheme, Shard(), self.spec.dtype)
        tower = self.tower.build(builder, "model.")
        return builder.size_bytes, tower.activation_bytes(image_tokens)

    def load(self, device: torch.device | str, shard: Shard) -> Model:
        """Every rank calls this at the same time. A tower that cannot be loaded is left out."""
        device = torch.device(device)
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())  # The reading threads have no current device.
        self._check_ranks(shard.size)
        with ExitStack() as stack:
            files = None if self._dummy else self._weight_files(shard)
            tensors: Tensors = self._open_checkpoint(stack, files, device, shard) if files else DummyTensors(device)
            progress = tqdm(
                desc="Loading weights",
                total=self._plan(shard)[0].size_bytes,
                unit="B",
                unit_scale=True,
                disable=shard.rank > 0,
                mininterval=0.2 if sys.stderr.isatty() else 5,
            )
            builder = Builder(
                self._scheme, shard, self.spec.dtype, tensors, stack.enter_context(progress).update, self._scales_kv
            )
            model = self._config.build(builder, self._prefix, self._drafts)
            if isinstance(tensors, Checkpoint):
                tensors.refuse_leftovers(self._drafts)
            if self.tower:
                failure = ""
                try:
                    model.tower = None if shard.rank else self._load_tower(stack, self.tower, files, tensors)
                except StartupError as error:
                    failure = f"the vision tower cannot be loaded: {error}"
                if files and (failure := shard.gather_objects(failure)[0]):
                    self.leave_out_tower(failure)
            model.weights_digest = tensors.digest()
        if device.type == "cuda":
            torch.cuda.empty_cache()
        return model

    def _load_tower(self, stack: ExitStack, config: TowerConfig, files: WeightFiles | None, tensors: Tensors) -> Tower:
        """The keys of text cover the model's own files, so only a tower's further files need a digest."""
        further = self._files.of_tower(files) if files else []
        if files and further:
            tensors = stack.enter_context(Checkpoint(WeightFiles(further, files.identifying), tensors.device, Shard()))
        prefix = "" if tensors.has(config.first_tensor) else "model."
        tower = config.build(Builder(self._scheme, Shard(), self.spec.dtype, tensors), prefix)
        tower.identity = msgspec.json.encode([config, tensors.digest() if further else ""], order="sorted").decode()
        return tower

    def _weight_files(self, shard: Shard) -> WeightFiles:
        if len(commits := set(shard.gather_objects(self._files.commit)) - {None}) > 1:
            raise StartupError(f"the ranks found the commits {sorted(commits)} of the model; name one with --revision")
        return self._files.weights(self._drafts)

    def _open_checkpoint(self, stack: ExitStack, files: WeightFiles, device: torch.device, shard: Shard) -> Checkpoint:
        checkpoint = stack.enter_context(Checkpoint(files, device, shard))
        if self._drafts and not checkpoint.has_module("mtp"):
            raise StartupError(
                "config.json declares an MTP head, but the checkpoint has no mtp.* tensors; "
                "start without --speculative-config"
            )
        if self._config.tie_word_embeddings and checkpoint.has_own_head(f"{self._prefix}.embed_tokens"):
            log.warning("config.json has tie_word_embeddings, but the stored lm_head differs, so that one is used.")
            self._config = msgspec.structs.replace(self._config, tie_word_embeddings=False)
            self.spec = replace(self.spec, identity=self._identity(self.spec.family, self.spec.dtype))
        self._scheme, self._plans = self._scheme.as_stored(checkpoint.is_packed), {}
        return checkpoint

    def _identity(self, family: str, dtype: torch.dtype) -> str:
        identity = [family, self._config.numbers(), str(dtype).removeprefix("torch."), self._scheme.identity]
        return msgspec.json.encode(identity, order="sorted").decode()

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
    """Reads no weights, and raises StartupError for whatever in it or in the flags cannot be served."""
    return ModelSource(config, device_type)
