"""Reading a `quantization_config`: typed fields, refusals by name, and lists of modules."""

import re
from collections.abc import Callable, Iterable
from typing import Annotated, Any, TypeVar

import msgspec

from inferd.errors import StartupError
from inferd.weights.names import spellings

Settings = TypeVar("Settings")
BlockSize = Annotated[int, msgspec.Meta(ge=1, le=1 << 24)]
GroupSize = Annotated[int, msgspec.Meta(ge=-1, le=1 << 24)]


def parse(config: Any, kind: type[Settings], source: str = "config.json's quantization_config") -> Settings:
    try:
        return msgspec.convert(config, kind)
    except msgspec.ValidationError as error:
        raise StartupError(f"{source} is not valid: {error}") from error


def require(settings: object, field: str, supported: tuple[object, ...], otherwise: str) -> None:
    """`otherwise` names the feature that any other value asks for."""
    if (value := getattr(settings, field)) not in supported:
        raise StartupError(
            f"{otherwise} is not supported: config.json's quantization_config has {field}={value!r:.200}"
        )


def is_fp8_by_tensor(numbers: dict[str, Any] | None) -> bool:
    """Of a `kv_cache_scheme`: whether its scales suit inferd's FP8 cache."""
    numbers = numbers or {}
    return (numbers.get("type"), numbers.get("num_bits")) == ("float", 8) and numbers.get("strategy") in (
        None,
        "tensor",
    )


def matcher(patterns: Iterable[str]) -> Callable[[str], bool]:
    """Whether a module's name starts with a match of any pattern, with or without the nested model's prefix."""
    patterns = list(patterns)
    try:
        any_of = re.compile("|".join(f"(?:{pattern})" for pattern in patterns) or "(?!)")
    except (re.error, RecursionError, OverflowError) as error:
        raise StartupError(f"config.json's quantization_config has a bad pattern of module names: {error}") from error
    return lambda name: any(map(any_of.match, spellings(name)))


def listed(entries: Iterable[str]) -> Callable[[str], bool]:
    """transformers' rule for `modules_to_not_convert`: an entry is a pattern for a parent module, or a name's end."""
    entries = tuple(entries)
    within = matcher(rf"(?:{entry})(?:(?<=\.)|\.|$)" for entry in entries)
    return lambda name: name.endswith(entries) or within(name)
