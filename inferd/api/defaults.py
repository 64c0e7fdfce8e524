"""What applies where a request is silent: the model's generation config, as the operator's flags change it."""

import random
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from inferd.api.core.request import Options
from inferd.errors import StartupError
from inferd.text.checkpoint import GenerationDefaults
from inferd.weights.files import read_json


@dataclass(frozen=True)
class Defaults:
    generation: GenerationDefaults
    max_reply_tokens: int | None = None
    """Unlike the model's own `max_new_tokens`, the operator's also caps what a request asks for."""
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    seeds: random.Random | None = None
    """The source of seeds for the requests that have none. Without it, the engine draws them from the system."""

    def changed(
        self,
        *,
        generation_config: str = "auto",
        overrides: Mapping[str, Any] | None = None,
        template_variables: Mapping[str, Any] | None = None,
        seed: int | None = None,
    ) -> "Defaults":
        """`generation_config` is `auto` for the model's, `vllm` for neutral values, or a folder that holds one."""
        chosen = dict(overrides or {})
        try:
            if generation_config not in ("auto", "vllm"):
                chosen = read_json(Path(generation_config, "generation_config.json"), dict[str, Any]) | chosen
            base = msgspec.structs.asdict(self.generation) if generation_config == "auto" else {}
            generation = checked_generation(base | chosen)
        except ValueError as error:
            raise StartupError(f"bad sampling defaults: {error}") from error
        return Defaults(
            generation,
            generation.max_new_tokens if "max_new_tokens" in chosen else None,
            template_variables or {},
            None if seed is None else random.Random(seed),
        )


def checked_generation(fields: Mapping[str, Any]) -> GenerationDefaults:
    """Holds the values to the ranges that a request has. Null is the neutral value. Raises `ValueError`."""
    generation = msgspec.convert({key: value for key, value in fields.items() if value is not None}, GenerationDefaults)
    msgspec.convert(msgspec.structs.asdict(generation), Options)
    return generation
