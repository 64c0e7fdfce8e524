"""Puts the parts, blocks or items that a dialect reads together into messages."""

import base64
import itertools
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec import Struct

from inferd.api.core.request import TEXT_ONLY
from inferd.text.conversation import Call, Message, Role, Tool
from inferd.text.errors import InputError

_PACKED = "inferd.1:"


class Part(NamedTuple):
    text: str
    marked: bool = False
    """The client asks that later prompts can resume at its end."""


class ContentPart(Struct):
    """A part as OpenAI's dialects write it."""

    type: str = "text"
    text: str | None = None
    refusal: str | None = None
    prompt_cache_breakpoint: dict[str, Any] | None = None
    cache_control: dict[str, Any] | None = None
    """Anthropic's name for the same, which proxies pass on."""


def text_parts(content: str | list[ContentPart], place: str) -> list[Part]:
    if isinstance(content, str):
        return [Part(content)]
    parts = []
    for index, part in enumerate(content):
        if part.type not in ("text", "input_text", "output_text", "refusal"):
            raise InputError(f"{place}[{index}]", f"{TEXT_ONLY}, and cannot take a part of type {part.type[:40]!r}")
        text = part.refusal if part.type == "refusal" else part.text
        if text is None:
            raise InputError(f"{place}[{index}]", f"the part has no text, and {TEXT_ONLY}")
        parts.append(Part(text, part.prompt_cache_breakpoint is not None or part.cache_control is not None))
    return parts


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

    def message(self) -> Message:
        content = "\n".join(part.text for part in self.parts)
        ends = itertools.accumulate(len(part.text) + 1 for part in self.parts)
        marks = {end - 1 for end, part in zip(ends, self.parts, strict=True) if part.marked}
        marks |= {len(content)} if self.marked else set()
        reasoning, calls = "\n".join(self.thoughts) if self.thoughts else None, tuple(self.calls)
        return Message(self.role, content, reasoning, calls, self.call_id, self.name, tuple(sorted(marks)))


def finished(drafts: Sequence[Draft]) -> tuple[list[Message], list[str]]:
    """The messages, and their places in the request."""
    return [draft.message() for draft in drafts], [draft.place for draft in drafts]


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
