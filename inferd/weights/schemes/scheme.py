"""Which format each matrix of a model is in."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import msgspec

from inferd.errors import StartupError
from inferd.weights.formats.base import Matrix, WeightFormat
from inferd.weights.formats.dense import DenseFormat


@dataclass(frozen=True)
class Scheme:
    description: str
    declared: Callable[[str], WeightFormat | None]
    """The packed format that the config gives a module, if any."""
    only_format: WeightFormat | None = None
    """If the config knows just one packed format, a module that is stored packed is in it, whatever the lists say."""
    packs_head: bool = False
    has_kv_scales: bool = False
    """The checkpoint has one calibrated scale for each layer's keys and one for its values, for an FP8 cache."""
    is_made_at_load: bool = False
    is_packed: Callable[[str], bool] | None = None
    """What the checkpoint shows, once it is open."""

    @classmethod
    def of(cls, form: WeightFormat, chooses: Callable[[str], bool] = lambda name: True, choice: object = None) -> Self:
        """One format for the chosen modules. `choice` is the settings that `chooses` follows from."""
        only_format = None if form == DenseFormat() else form
        return cls(f"{form!r} {fingerprint(choice)}", lambda name: only_format if chooses(name) else None, only_format)

    @property
    def identity(self) -> str:
        """Everything about the scheme that changes the numbers. It becomes part of the cache keys."""
        return self.description + " with a packed head" * self.packs_head + " with KV scales" * self.has_kv_scales

    def as_stored(self, is_packed: Callable[[str], bool]) -> Self:
        """Configs are loose about gates, heads and MTP layers, so the tensors have the last word on which are dense."""
        return self if self.is_made_at_load else replace(self, is_packed=is_packed)

    def format_of(self, matrix: Matrix) -> WeightFormat:
        """Neighbouring matrices are fused when their formats compare equal."""
        # An expert that is stored otherwise than the first is refused by name when its tensors are read.
        name = matrix.name.replace("{}", "0")
        if self.is_packed is None:
            may_be_packed = matrix.quantizable or (name == "lm_head" and self.packs_head)
            return (self.declared(name) if may_be_packed else None) or DenseFormat()
        if not self.is_packed(name):
            return DenseFormat()
        if form := self.declared(name) or self.only_format:
            return form
        raise StartupError(
            f"{name} is not stored as float32, float16 or bfloat16, and no quantization_config covers it"
        )


def fingerprint(settings: object) -> str:
    return hashlib.sha256(msgspec.json.encode(settings)).hexdigest()[:16]
