"""Reading a `quantization_config`: typed fields, refusals by name, and lists of modules."""

import hashlib
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec

from inferd.errors import StartupError
from inferd.weights.formats.base import Matrix, WeightFormat
from inferd.weights.formats.dense import DenseFormat
from inferd.weights.tensors import canonical

Settings = TypeVar("Settings")


@dataclass(frozen=True)
class OneFormat:
    """A scheme with one format for the chosen modules. The others stay dense."""

    form: WeightFormat
    chooses: Callable[[str], bool] = lambda name: True
    choice: object = None
    """The settings that `chooses` follows from."""

    @property
    def identity(self) -> str:
        return f"{self.form!r} {hashlib.sha256(msgspec.json.encode(self.choice)).hexdigest()[:16]}"

    def format_of(self, matrix: Matrix) -> WeightFormat:
        # An expert that is stored otherwise than the first is refused by name when its tensors are read.
        chosen = matrix.quantizable and self.chooses(matrix.name.replace("{}", "0"))
        return self.form if chosen else DenseFormat()


def parse(config: dict[str, Any], kind: type[Settings]) -> Settings:
    try:
        return msgspec.convert(config, kind)
    except msgspec.ValidationError as error:
        raise StartupError(f"config.json's quantization_config is not valid: {error}") from error


def require(settings: object, field: str, supported: tuple[object, ...], otherwise: str) -> None:
    """`otherwise` names the feature that any other value asks for."""
    if (value := getattr(settings, field)) not in supported:
        raise StartupError(
            f"{otherwise} is not supported: config.json's quantization_config has {field}={value!r:.200}"
        )


def matcher(patterns: Iterable[str]) -> Callable[[str], bool]:
    """Whether a module's name starts with a match of any pattern, with or without the nested model's prefix."""
    patterns = list(patterns)
    try:
        any_of = re.compile("|".join(f"(?:{pattern})" for pattern in patterns) or "(?!)")
    except (re.error, RecursionError, OverflowError) as error:
        raise StartupError(f"config.json's quantization_config has a bad pattern of module names: {error}") from error
    return lambda name: any_of.match(name) is not None or any_of.match(canonical(name)) is not None


def listed(entries: Iterable[str]) -> Callable[[str], bool]:
    """transformers' rule for `modules_to_not_convert`: an entry is a pattern for a parent module, or a name's end."""
    entries = tuple(entries)
    within = matcher(rf"(?:{entry})(?:(?<=\.)|\.|$)" for entry in entries)
    return lambda name: name.endswith(entries) or within(name)
