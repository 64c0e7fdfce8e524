"""`--hf-overrides`: changes to config.json that are given on the command line."""

from typing import Any

# Beside a text_config these describe the whole checkpoint. All other fields mean something only inside it.
_OUTER_FIELDS = ("architectures", "model_type", "quantization_config", "text_config", "vision_config", "audio_config")
_BOTH_LEVELS = ("tie_word_embeddings", "eos_token_id", "dtype", "torch_dtype")
_ROPE_FIELDS = ("rope_scaling", "rope_parameters")
_KEPT_BY_ANY_ROPE = ("rope_theta", "partial_rotary_factor")


def overridden(settings: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """A field of the text model takes effect whether or not the override nests it in `text_config`."""
    text, nested = settings.get("text_config"), overrides.get("text_config", {})
    if not isinstance(nested, dict):
        return settings | overrides
    outer = {name: value for name, value in overrides.items() if name != "text_config"}
    if not isinstance(text, dict):
        return _with_text_overrides(settings, outer | nested)
    inner = {name: value for name, value in outer.items() if name not in _OUTER_FIELDS} | nested
    outer = {name: outer[name] for name in _OUTER_FIELDS if name in outer}
    outer |= {name: inner[name] for name in _BOTH_LEVELS if name in inner}
    return _merged(settings, outer) | {"text_config": _with_text_overrides(text, inner)}


def _with_text_overrides(text: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """A config and an override may each spell the rope in either way, and the override's must win."""
    result = _merged(text, overrides)
    asked = [overrides[name] for name in _ROPE_FIELDS if name in overrides]
    old: Any = text.get("rope_scaling") or text.get("rope_parameters") or {}
    new: Any = next(filter(None, asked), {})
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return result
    if asked and (not new or new.get("rope_type", new.get("type")) is not None):
        per_layer_type = any(isinstance(value, dict) for value in old.values())
        old = old if per_layer_type and not new else {name: old[name] for name in _KEPT_BY_ANY_ROPE if name in old}
    changes = {name: overrides[name] for name in _KEPT_BY_ANY_ROPE if name in overrides and name in old} | new
    return result | {"rope_scaling": None, "rope_parameters": _merged(old, changes)} if asked or changes else result


def _merged(settings: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    result = dict(settings)
    for name, value in changes.items():
        old = settings.get(name)
        result[name] = _merged(old, value) if isinstance(old, dict) and isinstance(value, dict) else value
    return result
