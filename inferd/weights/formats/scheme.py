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
    identity: str
    """Everything about the scheme that changes the numbers. It becomes part of the cache keys."""
    declared: Callable[[str], WeightFormat]
    """The format that the config gives a module."""
    is_made_at_load: bool = False
    is_packed: Callable[[str], bool] | None = None
    """What the checkpoint shows, once it is open."""

    @classmethod
    def of(cls, form: WeightFormat, chooses: Callable[[str], bool] = lambda name: True, choice: object = None) -> Self:
        """One format for the chosen modules. `choice` is the settings that `chooses` follows from."""
        return cls(f"{form!r} {fingerprint(choice)}", lambda name: form if chooses(name) else DenseFormat())

    def as_stored(self, is_packed: Callable[[str], bool]) -> Self:
        """Configs are loose about gates, heads and MTP layers, so the tensors have the last word on which are dense."""
        return self if self.is_made_at_load else replace(self, is_packed=is_packed)

    def format_of(self, matrix: Matrix) -> WeightFormat:
        """Neighbouring matrices are fused when their formats compare equal."""
        # An expert that is stored otherwise than the first is refused by name when its tensors are read.
        name = matrix.name.replace("{}", "0")
        if not (self.is_packed(name) if self.is_packed else matrix.quantizable):
            return DenseFormat()
        form = self.declared(name)
        if self.is_packed and form == DenseFormat():
            raise StartupError(
                f"{name} is not stored as float32, float16 or bfloat16, and no quantization_config covers it"
            )
        return form


def fingerprint(settings: object) -> str:
    return hashlib.sha256(msgspec.json.encode(settings)).hexdigest()[:16]
