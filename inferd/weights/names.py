"""What a tensor's name says about it."""

import re
from typing import Literal

_FLAT, _NESTED = "model.", "model.language_model."
_VISION = re.compile(r"(model\.)?(visual|vision_\w+|embed_vision)\.")
# Audio towers, other families' projectors, and the value and reward heads that training for preferences leaves behind.
_OTHER_MODELS = re.compile(r"(model\.)?(audio_\w+|embed_audio|multi_modal_projector|v_head|score)\.")


def canonical(name: str) -> str:
    """One name for a tensor, whether or not its checkpoint nests the text model beside a vision tower."""
    return name.replace(_NESTED, _FLAT, 1)


def spellings(name: str) -> tuple[str, str]:
    """A name as a flat and as a nested checkpoint has it. A config's lists may use either, whatever its own layout."""
    flat = canonical(name)
    return flat, _NESTED + flat.removeprefix(_FLAT) if flat.startswith(_FLAT) else flat


def part_of(name: str) -> Literal["text", "mtp", "vision", "other"]:
    """What is not known to be something else counts as the text model's."""
    if _VISION.match(name):
        return "vision"
    return "mtp" if name.startswith("mtp.") else "other" if _OTHER_MODELS.match(name) else "text"
