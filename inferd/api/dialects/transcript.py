"""Puts the parts, blocks or items that a dialect reads together into messages."""

import base64
import itertools
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec import Struct

from inferd.images.sent import SentImage
from inferd.text.conversation import Call, Message, Role, Tool, image_sign
from inferd.text.errors import InputError

TEXT_AND_IMAGES = "inferd takes only text and images"
_PACKED = "inferd.1:"


class Part(NamedTuple):
    text: str
    marked: bool = False
    """The client asks that later prompts can resume at its end."""
    image: SentImage | None = None
    """In place of a text."""


class ImageUrl(Struct):
    url: str


class ContentPart(Struct):
    """A part as OpenAI's dialects write it."""

    type: str | None = None
    text: str | None = None
    refusal: str | None = None
    image_url: str | ImageUrl | None = None
    prompt_cache_breakpoint: dict[str, Any] | None = None
    cache_control: dict[str, Any] | None = None
    """Anthropic's name for the same, which proxies pass on."""


def read_parts(content: str | list[ContentPart], place: str) -> list[Part]:
    if isinstance(content, str):
        return [Part(content)]
    return [_read_part(part, f"{place}[{index}]") for index, part in enumerate(content)]


def _read_part(part: ContentPart, place: str) -> Part:
    marked = part.prompt_cache_breakpoint is not None or part.cache_control is not None
    match part.type or ("text" if part.image_url is None else "image_url"):
        case "text" | "input_text" | "output_text" | "refusal":
            if (text := part.refusal if part.type == "refusal" else part.text) is None:
                raise InputError(place, f"the part has no text, and {TEXT_AND_IMAGES}")
            return Part(text, marked)
        case "image_url" | "input_image" | "image":
            if part.image_url is None:
                raise InputError(f"{place}.image_url", "this field is required, since inferd keeps no files")
            url = part.image_url if isinstance(part.image_url, str) else part.image_url.url
            return Part("", marked, SentImage.of_url(url, place))
        case kind:
            raise InputError(place, f"{TEXT_AND_IMAGES}, and not a part of type {kind[:40]!r}")


@dataclass
class Draft:
    """A message that may still grow."""

    role: Role
    place: str
    """Where it begins in the request."""
    parts: list[Part] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    call_id: str | None = None
    name: str | None = None
    marked: bool = False
    """At its end."""

    def message(self, images: list[SentImage]) -> Message:
        """Adds its images to those before it. A line break stands between two texts, and nothing beside an image."""
        texts, follows_text = [], False
        for part in self.parts:
            if part.image is None:
                texts.append("\n" * follows_text + part.text)
            elif self.role in ("user", "tool"):
                texts.append(image_sign(len(images)))
                images.append(part.image)
            else:
                problem = f"an image may be in a user's message or a tool's result, and this is the {self.role}'s"
                raise InputError(part.image.place, problem)
            follows_text = part.image is None
        content, ends = "".join(texts), itertools.accumulate(map(len, texts))
        marks = {end for end, part in zip(ends, self.parts, strict=True) if part.marked}
        marks |= {len(content)} if self.marked else set()
        reasoning, calls = "\n".join(self.thoughts) if self.thoughts else None, tuple(self.calls)
        return Message(self.role, content, reasoning, calls, self.call_id, self.name, tuple(sorted(marks)))


def finished(drafts: Sequence[Draft]) -> tuple[list[Message], list[str], list[SentImage]]:
    """The messages, their places in the request, and their images."""
    images: list[SentImage] = []
    return [draft.message(images) for draft in drafts], [draft.place for draft in drafts], images


def announce(tools: Iterable[Tool]) -> Part:
    """Tools that become known within a chat are described there. In the prompt's list they would change its start."""
    functions = ({"name": t.name, "description": t.description or "", "parameters": t.parameters or {}} for t in tools)
    listing = "\n".join(json.dumps(function, ensure_ascii=False) for function in functions)
    return Part(f"These tools can be called from now on:\n{listing}" if listing else "No tools were found.")


def pack_reasoning(text: str) -> str:
    """For the opaque fields in which clients send reasoning back, so that the next prompt holds it. It is no secret."""
    return _PACKED + base64.b64encode(text.encode()).decode()


def unpack_reasoning(packed: str | None) -> str:
    """Nothing, for what another server made: a chat may have begun elsewhere."""
    if not packed or not packed.startswith(_PACKED):
        return ""
    try:
        return base64.b64decode(packed.removeprefix(_PACKED)).decode()
    except ValueError:
        return ""
