"""What a checkpoint's small files say about generating text: stop ids and sampling defaults."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from inferd.errors import StartupError
from inferd.weights.files import ModelFiles, read_settings
from inferd.weights.overrides import overridden

# These families end a turn with tokens that their config.json leaves out.
_TURN_ENDS = {
    "qwen3": ("<|im_end|>", "<|endoftext|>"),
    "gemma4": ("<turn|>", "<|tool_response>"),
    "llama": ("<|eot_id|>", "<|eom_id|>"),
}


class GenerationDefaults(msgspec.Struct, frozen=True):
    """The part of generation_config.json that applies where a request is silent."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    max_new_tokens: Annotated[int, msgspec.Meta(ge=0)] | None = None
    skip_special_tokens: bool = True


def read_generation(
    model: str, added_tokens: Mapping[str, int], overrides: dict[str, Any] | None = None
) -> tuple[GenerationDefaults, set[int]]:
    """The model's sampling defaults, and the ids that end its replies."""
    folder = ModelFiles(model).with_settings()
    config = overridden(read_settings(folder, "config.json"), overrides or {})
    generation = read_settings(folder, "generation_config.json")
    stop_ids: set[int] = set()
    try:
        given = {name: value for name, value in generation.items() if value is not None}
        defaults = msgspec.convert(given, GenerationDefaults, strict=False)
        for part in (generation, config, config.get("text_config") or {}):
            ids = msgspec.convert(part.get("eos_token_id"), int | list[int] | None, strict=False)
            stop_ids.update([ids] if isinstance(ids, int) else ids or ())
    except (msgspec.ValidationError, AttributeError) as error:
        what = "generation_config.json, or the eos_token_id of config.json,"
        raise StartupError(f"{what} in {model} is not valid: {error}") from error
    for family, names in _TURN_ENDS.items():
        if str(config.get("model_type")).startswith(family):
            stop_ids.update(added_tokens[name] for name in names if name in added_tokens)
    return defaults, stop_ids
